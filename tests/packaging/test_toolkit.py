"""Which compiler a build takes, for which architectures, and when it needs none."""

import dataclasses
import sys

import pytest
import torch

from buildsys import library, toolkit
from buildsys.toolkit import COMPILER_PACKAGES, Wish

CODES = {
    "11.5": "",
    "12.4": "75 80 86 89 90",
    "13.0": "75 80 86 89 90 100 120",
}
WITHOUT_A_GPU = Wish("13.0", None, (), ())
ON_HOPPER = Wish("13.0", 13, ("9.0",), ())


def write_nvcc(folder, version):
    (folder / "bin").mkdir(parents=True)
    (folder / "include/cccl").mkdir(parents=True)
    codes = " ".join(f"sm_{code}" for code in CODES[version].split())
    script = f'#!/bin/sh\n[ "$1" = --version ] && echo "release {version}, V" || echo {codes}\n'
    (folder / "bin/nvcc").write_text(script)
    (folder / "bin/nvcc").chmod(0o755)
    return folder / "bin/nvcc"


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    for name in ("CUDA_PATH", "TORCH_CUDA_ARCH_LIST", "GPULOSS_HOST_ONLY", "CFLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    elsewhere = [x for x in sys.path if "site-packages" not in x and str(library.ROOT) not in x]
    monkeypatch.setattr(sys, "path", [str(tmp_path / "packages"), *filter(None, elsewhere)])


@pytest.mark.parametrize(
    ("requested", "visible", "version", "chosen"),
    [
        ("8.0;9.0a 12.0+PTX", ("7.5",), "13.0", ("8.0", "9.0a", "12.0+PTX")),
        ("Hopper", (), "13.0", ("9.0+PTX",)),
        ("", ("9.0", "8.6", "9.0"), "13.0", ("9.0", "8.6")),
        ("", (), "13.0", ("7.5", "8.0", "9.0", "10.0", "12.0+PTX")),
        ("", (), "12.4", ("7.5", "8.0", "9.0+PTX")),
    ],
)
def test_choice_of_architectures(requested, visible, version, chosen, tmp_path):
    write_nvcc(tmp_path / "toolkit", version)
    wish = Wish("13.0", 13, visible, toolkit.parse_architectures(requested))
    assert toolkit.requirements(wish) == []
    assert toolkit.choose_architectures(wish, toolkit.find_nvcc(wish)) == chosen


def test_a_malformed_architecture():
    with pytest.raises(SystemExit, match="'sm_90'"):
        toolkit.parse_architectures("8.0;sm_90")


@pytest.mark.parametrize(
    ("version", "wish", "package"),
    [
        (None, Wish("13.2", 13, ("9.0",), ()), "13.2"),
        (None, WITHOUT_A_GPU, "13.0"),
        (None, Wish("12.8", 13, ("9.0",), ()), "13.0"),
        ("11.5", ON_HOPPER, "13.0"),
        ("12.4", Wish("13.0", 13, ("12.0",), ()), "13.0"),
    ],
)
def test_pypis_compiler_stands_in_for_a_toolkit_that_does_not_fit(version, wish, package, tmp_path):
    if version:
        write_nvcc(tmp_path / "toolkit", version)
    assert toolkit.requirements(wish) == [f"{COMPILER_PACKAGES}=={package}.*"]
    with pytest.raises(SystemExit, match=rf"pip install .*=={package}"):
        toolkit.find_nvcc(wish)
    installed = write_nvcc(tmp_path / "packages/nvidia/cu13", "13.0")
    assert toolkit.find_nvcc(wish).path == installed


@pytest.mark.parametrize(
    ("version", "wish", "cause"),
    [
        (None, Wish("12.6", 12, ("8.0",), ()), "PyPI has no nvcc for torch's CUDA 12.6"),
        (None, Wish("12.6", None, (), ()), "conda-forge's `cuda-nvcc=12.6`"),
        ("13.0", Wish("12.8", 12, ("8.0",), ()), "newer than the driver, which runs CUDA 12"),
        ("13.0", Wish("13.0", 13, (), ("7.0",)), "cannot build for 7.0, only for 7.5 8.0"),
    ],
)
def test_a_build_that_can_have_no_kernels_names_the_cure(version, wish, cause, tmp_path):
    if version:
        write_nvcc(tmp_path / "toolkit", version)
    with pytest.raises(SystemExit, match=rf"(?s){cause}.*GPULOSS_HOST_ONLY=1"):
        library.start(wish, caches=False)


@pytest.mark.parametrize(
    ("cuda", "variables", "has_kernels"),
    [
        ("13.0", {}, True),
        ("13.0", {"GPULOSS_HOST_ONLY": "0"}, True),
        ("13.0", {"GPULOSS_HOST_ONLY": "1"}, False),
        (None, {}, False),
        (None, {"TORCH_CUDA_ARCH_LIST": "9.0"}, True),
    ],
)
def test_which_builds_have_kernels(cuda, variables, has_kernels, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (toolkit.find_wish() is not None) == has_kernels


@pytest.mark.parametrize(
    ("wish", "fits"),
    [
        (ON_HOPPER, True),
        (Wish("13.2", 13, ("8.6", "9.0"), ()), True),
        (Wish("13.0", 13, ("7.5",), ("9.0+PTX",)), True),
        (Wish("13.0", 13, ("7.5", "9.0"), ()), False),
        (Wish("13.0", 13, ("12.0",), ()), False),
        (Wish("13.0", 13, ("8.6",), ("8.6",)), False),
        (Wish("12.8", 12, ("9.0",), ()), False),
        (Wish("12.8", None, (), ("9.0",)), False),
        (WITHOUT_A_GPU, False),
        (None, False),
    ],
)
def test_which_builds_a_library_serves(wish, fits, tmp_path):
    assert library.serves(library.Library(tmp_path, "", "13.0", ("8.0", "9.0+PTX")), wish) == fits


def test_a_library_is_compiled_once_for_its_sources_and_settings(tmp_path, monkeypatch):
    def compile(wish, nvcc):
        (tmp_path / "libgpuloss.so.1").write_text("code")
        return library.Library(tmp_path, library._digest(), nvcc.version, wish.architectures)

    monkeypatch.setattr(library, "_compile", compile)
    nvcc = write_nvcc(tmp_path / "toolkit", "13.0")
    built = library.start(ON_HOPPER, caches=True).result()
    nvcc.unlink()
    cached = library.start(dataclasses.replace(ON_HOPPER, torch_cuda="13.2"), caches=True).result()
    assert cached.folder.is_relative_to(tmp_path / "cache")
    assert (cached.path.read_text(), cached.architectures) == ("code", built.architectures)

    assert library.find_earlier(dataclasses.replace(ON_HOPPER, visible=("8.0",))) is None
    assert library.find_earlier(dataclasses.replace(ON_HOPPER, driver=12)) is None
    monkeypatch.setenv("CFLAGS", "-O1")
    assert library.find_earlier(ON_HOPPER) is None
