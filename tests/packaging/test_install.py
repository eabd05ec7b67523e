"""Installs a copy of the project into fresh environments, and uses it from outside.

To save time these builds leave out the kernels, which the suite's own build has compiled, and share
the binding's object.
"""

import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import setuptools
import torch
from packaging.requirements import Requirement

from buildsys.toolkit import COMPILER_PACKAGES

ROOT = Path(__file__).parents[2]
TORCH_AND_SETUPTOOLS = [Path(module.__file__).parent.parent for module in (torch, setuptools)]

pytestmark = pytest.mark.xdist_group("install")


@pytest.mark.parametrize("version", ["2.11.0a0+eb65b36914.nv26.02", "2.11.0.dev20260101+cu130"])
def test_a_prerelease_of_torch_meets_the_requirement(version):
    requirements = map(Requirement, importlib.metadata.requires("gpuloss"))
    (wanted,) = (each.specifier for each in requirements if each.name == "torch")
    assert version in wanted
    assert "2.10.1" not in wanted


@pytest.fixture(scope="module")
def cached_compiler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compilers")
    command = [
        sys.executable,
        "-S",
        str(ROOT / "tests/support/cached_compiler.py"),
        str(folder),
        "c++",
    ]
    (folder / "c++").write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    (folder / "c++").chmod(0o755)
    return folder / "c++"


def run(*command, cwd):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=inherited, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path, cached_compiler, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O0")
    monkeypatch.setenv("GPULOSS_HOST_ONLY", "1")
    monkeypatch.setenv("CXX", str(cached_compiler))
    for tool in ("pip", "uv"):  # which keep their downloads
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", tool)
        variable = f"{tool.upper()}_CACHE_DIR"
        monkeypatch.setenv(variable, os.environ.get(variable, str(usual)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    made = (".*", "build", "dist", "*.egg-info", "*.so*", "__pycache__", "_build_record.py")
    made += ("libgpuloss.json", "site")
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
    """This front end isolates with an environment of its own."""
    run(sys.executable, "-m", "build", "--wheel", source, cwd=source.parent)
    return list(source.glob("dist/*.whl"))


def beside_torch(folder):
    return environment(folder, *TORCH_AND_SETUPTOOLS)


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
        run("uv", "pip", "install", "--python", python, "--no-deps", ".", cwd=source)
        run(python, "-m", "pip", "uninstall", "--yes", "pip", cwd=tmp_path)
    (record,) = folder.glob("lib/*/site-packages/gpuloss/_build_record.py")
    record.write_text(record.read_text() + "TORCH_VERSION = '2.10.0'\n")

    attempt = "try:\n import gpuloss\nexcept ImportError as error:\n print(error)"
    problem, command = run(python, "-c", attempt, cwd=tmp_path).split("\n\n")[:2]
    assert "built against torch 2.10.0" in problem
    # Without the cache and the objects, only the installed library can spare the core's build.
    for spare in (tmp_path / "cache", source / "build"):
        shutil.rmtree(spare)
    run("sh", "-c", command, cwd=tmp_path)
    assert not (source / "build/for-python").exists()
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


STAND_IN = """
from types import SimpleNamespace as _Names
version = _Names(cuda="13.0")
cuda = _Names(is_available=lambda: False)
"""


def with_torch(folder, version):
    """Enough of one to be found."""
    folder.mkdir()
    if version:
        (folder / "torch").mkdir()
        (folder / "torch/__init__.py").write_text(STAND_IN)
        (folder / f"torch-{version}.dist-info").mkdir()
        metadata = f"Name: torch\nVersion: {version}\n"
        (folder / f"torch-{version}.dist-info/METADATA").write_text(metadata)
    return folder


def linked(folder, *names):
    """Some of this environment's packages, without its torch."""
    folder.mkdir()
    for package in Path(setuptools.__file__).parent.parent.iterdir():
        if package.name.startswith(names):
            (folder / package.name).symlink_to(package)
    return folder


# Stands for the build, and ends it with what the backend found.
REPORT = """
import importlib.metadata, sys
if __name__ == "__main__" and "egg_info" not in sys.argv:
    sys.exit("BUILT WITH " + importlib.metadata.version("torch"))
__import__("setuptools").setup()
"""


def outcome(command, source, folder, **variables):
    (source / "setup.py").write_text(REPORT)
    hidden = ("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX")
    inherited = {name: value for name, value in os.environ.items() if name not in hidden}
    result = subprocess.run(
        [*command, source],
        cwd=folder,
        env=inherited | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    return result.stdout + result.stderr


@pytest.mark.install
@pytest.mark.parametrize(
    "way",
    ["pip", "pip and PYTHONPATH", "uv", "uv and VIRTUAL_ENV", "uv and .venv", "uv add", "build"],
)
def test_an_isolated_build_finds_the_users_torch(way, source, tmp_path):
    user = with_torch(tmp_path / "user", "2.11.0a0+eb65b36914.nv26.02")
    folder = tmp_path / (".venv" if way in ("uv and .venv", "uv add") else "environment")
    python = environment(folder, *([] if "PYTHONPATH" in way else [user]))
    command = [python, "-m", "pip", "install"] if "pip" in way else ["uv", "pip", "install"]
    command += ["--no-deps", *(["--python", python] if way == "uv" else [])]
    if way == "uv add":
        project = "[project]\nname = 'user'\nversion = '1'\nrequires-python = '>=3.10'\n"
        (tmp_path / "pyproject.toml").write_text(project)
        command = ["uv", "add", "--no-workspace"]
    if way == "build":
        tools = linked(tmp_path / "tools", "build", "packaging", "pyproject_hooks")
        command = [environment(tmp_path / "other", user, tools), "-m", "build", "--wheel"]
    variables = {"PYTHONPATH": str(user), "VIRTUAL_ENV": str(folder)}
    variables = {name: value for name, value in variables.items() if name in way}
    found = outcome(command, source, tmp_path, **variables)
    assert "BUILT WITH 2.11.0a0+eb65b36914.nv26.02" in found


@pytest.fixture
def isolated(tmp_path):
    return linked(tmp_path / "isolated", "setuptools", "_distutils_hack")


ASK = "import backend; print(backend.get_requires_for_build_wheel())"


@pytest.mark.install
@pytest.mark.parametrize(
    ("installed", "host_only", "answer"),
    [
        (None, "1", "['torch>=2.11.0.dev0']"),
        (None, "", f"['torch>=2.11.0.dev0', '{COMPILER_PACKAGES}']"),
        ("2.12.1", "1", "[]"),
        ("2.12.1", "", f"['{COMPILER_PACKAGES}==13.0.*']"),
        ("2.10.0", "", "will not replace your torch 2.10.0"),
    ],
)
def test_an_isolated_build_fetches_only_what_is_missing(
    installed, host_only, answer, isolated, source, tmp_path, monkeypatch
):
    monkeypatch.setenv("GPULOSS_HOST_ONLY", host_only)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "no-toolkit"))
    result = subprocess.run(
        [
            environment(tmp_path / "environment", with_torch(tmp_path / "user", installed)),
            "-c",
            ASK,
        ],
        env={**os.environ, "PYTHONPATH": f"{isolated}{os.pathsep}{source / 'buildsys'}"},
        cwd=source,
        capture_output=True,
        text=True,
        check=False,
    )
    assert answer in (result.stdout or result.stderr).splitlines()[-1], result.stderr
    assert ("could not find your torch" in result.stderr) == (installed is None)


@pytest.mark.install
def test_a_front_end_that_hides_the_environment_gets_the_remedy(isolated, source, tmp_path):
    python = environment(tmp_path / "environment", isolated, source / "buildsys")
    found = outcome(["sh", "-c", f"(cd $0 && exec {python} -c '{ASK}'); true"], source, tmp_path)
    assert "could not find your torch" in found
    assert "--no-build-isolation" in found
    assert "torch>=" not in found


@pytest.mark.install
def test_the_compiler_from_pypi_builds_a_library_with_kernels(source, tmp_path, monkeypatch):
    """Of one small folder, since the rest takes minutes and asks nothing more of the toolkit."""
    monkeypatch.setenv("GPULOSS_HOST_ONLY", "")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "no-toolkit"))
    python = environment(tmp_path / "environment", with_torch(tmp_path / "user", "2.12.1"))
    find = "from buildsys.toolkit import *; print(find_nvcc(find_wish()).path)"
    refusal = subprocess.run([python, "-c", find], cwd=source, capture_output=True, text=True)
    (cure,) = re.findall(r"`(pip install .*?)`", refusal.stderr)
    run("sh", "-c", f"{python} -m {cure}", cwd=source)

    nvcc = run(python, "-c", find, cwd=source).strip()
    assert Path(nvcc).is_relative_to(tmp_path)
    settings = [f"NVCC={nvcc}", "ARCHITECTURES=9.0", "BUILD=out"]
    settings += ["OBJECTS=out/objects/cuda/device.o", "LDFLAGS=-Wl,--warn-unresolved-symbols"]
    run("make", "-f", "buildsys/library.mk", "shared", *settings, cwd=source)
    symbols = run("nm", "--defined-only", "out/lib/libgpuloss.so.1", cwd=source)
    assert "save_guess" in symbols
    assert "cudaLaunchKernel" in symbols
