"""`make lib`, and C programs that use it with no torch and no Python."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpuloss
from gpuloss._runtime.extension import core

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/c/cross_entropy.c"
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
SANITIZERS = "-g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"

pytestmark = pytest.mark.xdist_group("c_library")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def run(*command, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    result = subprocess.run(
        command, cwd=ROOT, env=inherited | variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def make(*arguments):
    """With a `python` that fails, to show that none is needed."""
    run("make", f"-j{len(os.sched_getaffinity(0))}", *arguments, PYTHONHOME="/nowhere")


def pkg_config(prefix, *options):
    return run("pkg-config", *options, "gpuloss", PKG_CONFIG_PATH=f"{prefix}/lib/pkgconfig").split()


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """The host code, installed, with its build folder gone."""
    folder = tmp_path_factory.mktemp("library")
    make("install", "NVCC=", f"BUILD={folder}/build", f"PREFIX={folder}/prefix")
    shutil.rmtree(folder / "build")
    return folder / "prefix"


@pytest.fixture(scope="module")
def sanitized_objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    make("lib", "NVCC=", f"BUILD={folder}", f"CFLAGS=-O1 {SANITIZERS}", f"LDFLAGS={SANITIZERS}")
    return sorted(folder.glob("objects/*/**/*.o"))


@pytest.mark.parametrize("source", sorted(ROOT.glob("tests/c/*.c")), ids=lambda file: file.stem)
def test_under_the_sanitizers(source, sanitized_objects, tmp_path):
    flags = ["-std=c11", "-O1", "-Icsrc", "-Icsrc/include", *SANITIZERS.split()]
    run("cc", *flags, source, *sanitized_objects, "-lm", "-o", tmp_path / "test")
    assert run(tmp_path / "test") == ""


def assert_exports_the_header(prefix):
    header = (prefix / "include/gpuloss.h").read_text()
    declared = set(re.findall(r"^GPULOSS_API [^(]*\b(gpuloss_\w+)\(", header, re.MULTILINE))
    assert "gpuloss_forward" in declared
    for option, file in [("--dynamic", "libgpuloss.so"), ("--extern-only", "libgpuloss.a")]:
        symbols = run("nm", option, "--defined-only", prefix / "lib" / file)
        assert set(re.findall(r"^\w+ \w (\S+)$", symbols, re.MULTILINE)) == declared


def test_only_the_headers_functions_are_exported(prefix):
    assert_exports_the_header(prefix)


@pytest.mark.parametrize("language", ["cc -xc -std=c11", "c++ -xc++ -std=c++11"])
def test_the_header_and_the_version(language, prefix, tmp_path):
    source = tmp_path / "version"
    source.write_text(
        "#include <gpuloss.h>\nint main(void) { return gpuloss_version() != GPULOSS_VERSION; }\n"
    )
    flags = pkg_config(prefix, "--cflags", "--libs")
    run(*language.split(), *STRICT, source, *flags, "-o", tmp_path / "program")
    run(tmp_path / "program", LD_LIBRARY_PATH=f"{prefix}/lib")
    assert pkg_config(prefix, "--modversion") == [gpuloss.__version__]


def example_results(prefix, linkage, program, *flags):
    """The example's numbers, by where it computed them."""
    if linkage == "static":
        libraries = pkg_config(prefix, "--libs", "--static")
        libraries[libraries.index("-lgpuloss")] = "-l:libgpuloss.a"
    else:
        libraries = [*pkg_config(prefix, "--libs"), f"-Wl,-rpath,{prefix}/lib"]
    run(
        "cc",
        "-std=c11",
        EXAMPLE,
        *pkg_config(prefix, "--cflags"),
        *libraries,
        *flags,
        "-o",
        program,
    )
    assert ("libgpuloss.so" in run("readelf", "--dynamic", program)) == (linkage == "shared")
    lines = (line.split(":") for line in run(program).splitlines())
    return {where: [float(x) for x in re.findall(r"-?\d\.\d+", rest)] for where, rest in lines}


def torchs_results():
    logits = torch.tensor([[2.0, 0, -1], [0, 1, 3]], requires_grad=True)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1]))
    loss.backward()
    return pytest.approx([loss.item(), *logits.grad.flatten().tolist()], abs=1e-4)


@pytest.mark.parametrize("linkage", ["shared", "static"])
def test_the_example(linkage, prefix, tmp_path):
    assert example_results(prefix, linkage, tmp_path / "example") == {"host": torchs_results()}


@pytest.fixture(scope="module")
def library_for_the_gpu():
    """It builds in the usual folder, since the kernels take minutes."""
    make("lib")
    return ROOT / "build/libgpuloss"


@pytest.mark.cuda
@needs_nvcc
def test_the_example_on_a_gpu(library_for_the_gpu, tmp_path):
    prefix = library_for_the_gpu
    assert_exports_the_header(prefix)
    runtime = [flag for flag in pkg_config(prefix, "--libs", "--static") if flag != "-lgpuloss"]
    flags = ["-DWITH_CUDA", f"-I{Path(shutil.which('nvcc')).parent.parent}/include", *runtime]
    for linkage in ("shared", "static"):
        results = example_results(prefix, linkage, tmp_path / linkage, *flags)
        assert results == {"host": torchs_results(), "GPU": torchs_results()}


@pytest.mark.cuda
@needs_nvcc
def test_calls_after_the_device_is_reset(library_for_the_gpu, tmp_path):
    flags = pkg_config(library_for_the_gpu, "--cflags", "--libs")
    run("nvcc", ROOT / "tests/c/gpu_reset.cu", *flags, "-o", tmp_path / "program")
    run(tmp_path / "program", LD_LIBRARY_PATH=f"{library_for_the_gpu}/lib")


def test_columns_transforms_and_group_sums(device, tmp_path):
    """It builds a library of probes, which use more of these than any public loss."""
    files = " ".join(
        [
            "csrc/losses/internal/identity.h",
            "tests/c/probes/shifted.h",
            "tests/c/probes/by_column.h",
        ]
    )
    compiler = ["NVCC="] * (device.type == "cpu")
    make(
        "-f", "buildsys/library.mk", "shared", f"BUILD={tmp_path}", f"LOSS_FILES={files}", *compiler
    )
    shutil.copy(core.__file__, tmp_path / "lib")
    script = ROOT / "tests/c/probes/check.py"
    assert run(sys.executable, script, device.type, PYTHONPATH=f"{tmp_path}/lib") == "right\n"


def test_a_header_rebuilds_only_what_includes_it(tmp_path):
    copy = tmp_path / "two words"
    for folder in ("buildsys", "csrc"):
        shutil.copytree(ROOT / folder, copy / folder)

    def compiled_after_touching(header):
        (copy / "csrc" / header).touch()
        printed = run("make", "-C", copy, "-f", "buildsys/library.mk", "NVCC=", "CFLAGS=-O0")
        return re.findall(r"compiling (\S+)", printed)

    assert len(compiled_after_touching("include/gpuloss.h")) > 80
    assert compiled_after_touching("losses/regression/huber.h") == [
        "float32/regression",
        "float64/regression",
    ]
    assert compiled_after_touching("host/rows/row.h") == ["host/float32.c", "host/float64.c"]


@needs_nvcc
@pytest.mark.parametrize("code", ["75", "80", "120"])
def test_the_code_for_other_architectures_compiles(code, tmp_path):
    """This formula reaches every branch on the architecture. `make wheel` builds all."""
    if f"sm_{code}" not in run("nvcc", "--list-gpu-code"):
        pytest.skip("this nvcc is older")
    kernels = tmp_path / "objects/kernels/margins.o"
    settings = [
        "LOSS_FILES=csrc/losses/margins/cosine_embedding.h",
        f"ARCHITECTURES={code}",
        "PTX=",
    ]
    make("-f", "buildsys/library.mk", kernels, f"BUILD={tmp_path}", *settings)
    assert b"rowwise_resident" in kernels.read_bytes()
