"""Installs a copy of the project into fresh environments, and uses it from outside.

These builds hide nvcc to save time; the suite's own build has compiled the kernels.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import setuptools
import torch

from buildsys.core import choose_architectures

ROOT = Path(__file__).parent.parent
NVCC_13 = ["75", "80", "86", "89", "90", "100", "120"]


@pytest.mark.parametrize(
    ("requested", "visible", "supported", "chosen"),
    [
        ("8.0;9.0a 12.0+PTX", ["7.5"], NVCC_13, ("8.0", "9.0a", "12.0+PTX")),
        ("Hopper", [], NVCC_13, ("9.0+PTX",)),
        ("", ["9.0", "8.6", "9.0"], NVCC_13, ("9.0", "8.6")),
        ("", [], NVCC_13, ("7.5", "8.0", "9.0", "10.0", "12.0+PTX")),
        ("", [], NVCC_13[:5], ("7.5", "8.0", "9.0+PTX")),
    ],
)
def test_choice_of_architectures(requested, visible, supported, chosen):
    assert choose_architectures(requested, visible, supported) == chosen


@pytest.mark.parametrize("requested", ["7.0", "sm_90"])
def test_unknown_architecture(requested):
    with pytest.raises(SystemExit, match=rf"'{requested}'.*7\.5 8\.0"):
        choose_architectures(requested, [], NVCC_13)


def run(*command, cwd):
    variables = {**os.environ, "CUDA_HOME": str(cwd / "no-toolkit")}
    variables.pop("PYTHONPATH", None)
    result = subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    made = (".*", "build", "dist", "*.egg-info", "*.so", "__pycache__", "_build_record.py")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(*made))


def environment(folder, *search_path):
    """Returns the python of a new environment that also sees the packages on `search_path`."""
    venv.create(folder, with_pip=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for bundled in packages.glob("setuptools*"):  # before Python 3.12, one too old to build with
        shutil.rmtree(bundled)
    (packages / "outer.pth").write_text("".join(f"{entry}\n" for entry in search_path))
    return folder / "bin/python"


def from_git(source):
    run("git", "init", "-q", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "Test", cwd=source)
    return [f"git+{source.as_uri()}"]


def offline_from_folder(source):
    return ["--no-build-isolation", "--no-deps", "--no-index", source]


def from_sdist(source):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", source, cwd=source.parent)
    return list(source.glob("dist/*.tar.gz"))


def from_wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source, cwd=source.parent)
    return list(source.glob("dist/*.whl"))


def beside_torch(folder):
    return environment(folder, *(Path(m.__file__).parent.parent for m in (torch, setuptools)))


@pytest.mark.install
@pytest.mark.parametrize("arguments_for", [from_git, offline_from_folder, from_sdist, from_wheel])
def test_install_keeps_the_users_torch(arguments_for, source, tmp_path):
    folder = tmp_path / "environment"
    python = beside_torch(folder)
    run(python, "-m", "pip", "install", *arguments_for(source), cwd=tmp_path)
    assert not list(folder.glob("lib/*/site-packages/torch"))

    output = run(python, "-m", "gpuloss", cwd=tmp_path)
    assert f"built against torch {torch.__version__}\n" in output
    assert "host code only" in output
    assert (str(source) in output) == (arguments_for is not from_wheel)
    include = run(python, "-c", "import gpuloss; print(gpuloss.get_include())", cwd=tmp_path)
    package = Path(include.strip()).parent
    assert package.is_relative_to(folder)
    assert all((package / name).exists() for name in ("include/gpuloss.h", "py.typed", "_C.pyi"))


@pytest.mark.install
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_command_in_the_error_mends_a_build_for_another_torch(installer, source, tmp_path):
    folder = tmp_path / "environment"
    python = beside_torch(folder)
    if installer == "pip":
        run(python, "-m", "pip", "install", ".", cwd=source)
    else:
        options = ["--python", python, "--no-build-isolation", "--no-deps"]
        run("uv", "pip", "install", *options, ".", cwd=source)
        run(python, "-m", "pip", "uninstall", "--yes", "pip", cwd=tmp_path)
    (record,) = folder.glob("lib/*/site-packages/gpuloss/_build_record.py")
    record.write_text(record.read_text() + "TORCH_VERSION = '2.10.0'\n")

    attempt = "try:\n import gpuloss\nexcept ImportError as error:\n print(error)"
    problem, command = run(python, "-c", attempt, cwd=tmp_path).split("\n\n")[:2]
    assert "built against torch 2.10.0" in problem
    run("sh", "-c", command, cwd=tmp_path)
    assert "All results are right" in run(python, "-m", "gpuloss", cwd=tmp_path)


def test_a_type_checker_sees_the_real_signatures(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import torch, gpuloss\n"
        "x = torch.ones(2)\n"
        "gpuloss.functional.mse_loss(x, x, maks=x)\n"
        "gpuloss.CrossEntropyLoss(softcap='high')\n"
        "reveal_type(gpuloss.functional.ppo_policy_loss(x, x, x, return_stats=True).approx_kl)\n"
    )
    report, _, _ = pytest.importorskip("mypy.api").run([str(program)])
    assert 'Unexpected keyword argument "maks"' in report
    assert 'Argument "softcap" to "CrossEntropyLoss" has incompatible type "str"' in report
    assert 'Revealed type is "torch._tensor.Tensor"' in report


@pytest.mark.install
@pytest.mark.parametrize(
    ("installed", "answer"),
    [(None, "['torch>=2.11']"), ("2.12.1", "[]"), ("2.10.0", "will not replace your torch 2.10.0")],
)
def test_isolated_build_fetches_torch_only_if_there_is_none(installed, answer, source, tmp_path):
    user, isolated = tmp_path / "user", tmp_path / "isolated"
    if installed:
        (user / "torch").mkdir(parents=True)
        (user / "torch/__init__.py").touch()
        (user / f"torch-{installed}.dist-info").mkdir()
        (user / f"torch-{installed}.dist-info/METADATA").write_text(f"Version: {installed}\n")
    isolated.mkdir()
    for package in Path(setuptools.__file__).parent.parent.iterdir():
        if package.name.startswith(("setuptools", "_distutils_hack")):
            (isolated / package.name).symlink_to(package)
    result = subprocess.run(
        [
            environment(tmp_path / "environment", user),
            "-c",
            "import backend; print(backend.get_requires_for_build_wheel())",
        ],
        env={**os.environ, "PYTHONPATH": f"{isolated}{os.pathsep}{source / 'buildsys'}"},
        cwd=source,
        capture_output=True,
        text=True,
        check=False,
    )
    assert answer in (result.stdout or result.stderr).splitlines()[-1], result.stderr
