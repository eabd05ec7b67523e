"""Chooses the nvcc and the architectures for a build. Run alone, it prints what pip must add."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

MAKEFILE = Path(__file__).resolve().with_name("library.mk")
_OLDEST_CUDA = 12
_OLDEST_CUDA_ON_PYPI = 13  # the packages of CUDA 12 have no nvcc
# The rest is named too, or pip would give nvcc the newest of each, whose code it cannot read.
COMPILER_PACKAGES = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]"
_FAMILIES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


@dataclass(frozen=True)
class Wish:
    """What a build's kernels are for."""

    torch_cuda: str | None  # such as "13.0"
    driver: int | None  # the newest major version of CUDA that it runs
    visible: tuple[str, ...]  # the architectures of the GPUs at hand
    requested: tuple[str, ...]  # those of TORCH_CUDA_ARCH_LIST

    @property
    def architectures(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.requested or self.visible))

    @property
    def newest_cuda(self) -> int:
        """That is sure to run. Without a driver at hand, it is the one that torch needs."""
        return self.driver or major_of(self.torch_cuda or str(_OLDEST_CUDA_ON_PYPI))


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: str
    architectures: tuple[str, ...]  # that it knows


def major_of(version: str) -> int:
    return int(version.split(".")[0])


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _driver() -> int | None:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000 or None


def parse_architectures(text: str) -> tuple[str, ...]:
    """Reads TORCH_CUDA_ARCH_LIST's syntax."""
    for family, members in _FAMILIES.items():
        text = text.replace(family, members)
    names = tuple(name for name in re.split(r"[;,\s]+", text) if name and name != "native")
    for name in names:
        if not re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", name):
            sys.exit(f"gpuloss: TORCH_CUDA_ARCH_LIST has {name!r}, where it takes such as '9.0'.")
    return names


def is_host_only() -> bool:
    return os.environ.get("GPULOSS_HOST_ONLY", "") not in ("", "0")


def find_wish() -> Wish | None:
    """None for a build of the host code alone."""
    if is_host_only():
        return None
    import torch

    requested = parse_architectures(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    if not torch.version.cuda:
        return Wish(None, _driver(), (), requested) if requested else None
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    visible = tuple("{}.{}".format(*torch.cuda.get_device_capability(gpu)) for gpu in gpus)
    return Wish(torch.version.cuda, _driver(), visible, requested)


def default_architectures() -> list[str]:
    (usual,) = re.findall(r"DEFAULT_ARCHITECTURES = (.*)", MAKEFILE.read_text())
    return list(usual.split())


def choose_architectures(wish: Wish, nvcc: Nvcc) -> tuple[str, ...]:
    if wish.architectures:
        return wish.architectures
    # For a machine that shows no GPU. The PTX serves cards that are newer still.
    *older, newest = (name for name in default_architectures() if name in nvcc.architectures)
    return (*older, f"{newest}+PTX")


def _described(paths: Sequence[str | Path]) -> Iterator[Nvcc]:
    for path in dict.fromkeys(filter(None, map(shutil.which, map(str, paths)))):
        version = _output(path, "--version").split("release ")[1].split(",")[0]
        codes = _output(path, "--list-gpu-code") if major_of(version) >= _OLDEST_CUDA else ""
        known = tuple(f"{major}.{minor}" for major, minor in re.findall(r"sm_(\d+)(\d)\b", codes))
        yield Nvcc(Path(path), version, tuple(sorted(known, key=float)))


def _of_toolkits() -> Iterator[Nvcc]:
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    named = [f"{home}/bin/nvcc" for home in homes]
    return _described(named or ["nvcc", "/usr/local/cuda/bin/nvcc"])


def _of_packages() -> Iterator[Nvcc]:
    headers = (found for entry in sys.path for found in Path(entry).glob("nvidia/cu*/include/cccl"))
    return _described([found.parents[1] / "bin/nvcc" for found in headers])


def _flaw(nvcc: Nvcc, wish: Wish) -> str | None:
    if major_of(nvcc.version) < _OLDEST_CUDA:
        return f"is older than CUDA {_OLDEST_CUDA}"
    if wish.driver and major_of(nvcc.version) > wish.driver:
        return f"is newer than the driver, which runs CUDA {wish.driver}"
    for name in wish.architectures:
        if name.removesuffix("+PTX").rstrip("af") not in nvcc.architectures:
            return f"cannot build for {name}, only for {' '.join(nvcc.architectures)}"
    return None


def _package_for(wish: Wish) -> str | None:
    """Of torch's own CUDA, or else of the oldest on PyPI if the driver is known to run that."""
    if wish.torch_cuda and major_of(wish.torch_cuda) >= _OLDEST_CUDA_ON_PYPI:
        return f"{COMPILER_PACKAGES}=={wish.torch_cuda}.*"
    if wish.newest_cuda < _OLDEST_CUDA_ON_PYPI:
        return None
    return f"{COMPILER_PACKAGES}=={_OLDEST_CUDA_ON_PYPI}.0.*"


def requirements(wish: Wish) -> list[str]:
    """NVIDIA's compiler packages, unless a toolkit can do the work."""
    has_toolkit = any(_flaw(nvcc, wish) is None for nvcc in _of_toolkits())
    package = None if has_toolkit else _package_for(wish)
    return [package] if package else []


def find_nvcc(wish: Wish) -> Nvcc:
    """Ends the build with the cure if there is none."""
    flaws = []
    for nvcc in (*_of_toolkits(), *_of_packages()):
        if (flaw := _flaw(nvcc, wish)) is None:
            return nvcc
        flaws.append(f"  {nvcc.path}, of CUDA {nvcc.version}, {flaw}.")
    cure = (
        f"Run `pip install '{package}'`, which an isolated build does by itself."
        if (package := _package_for(wish))
        else f"PyPI has no nvcc for torch's CUDA {wish.torch_cuda}. Install that CUDA toolkit, or "
        f"conda-forge's `cuda-nvcc={wish.torch_cuda}`, or a driver and a torch for CUDA 13."
    )
    lines = [
        "gpuloss cannot build its kernels, since it found no nvcc that fits.",
        *flaws,
        cure,
        "CUDA_HOME names a toolkit, and TORCH_CUDA_ARCH_LIST the architectures.",
        "GPULOSS_HOST_ONLY=1 builds without kernels.",
    ]
    sys.exit("\n".join(lines))


if __name__ == "__main__":
    print(*(requirements(found) if (found := find_wish()) else []))
