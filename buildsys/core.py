"""Tells library.mk what to build libgpuloss for, from torch's settings and the GPUs at hand."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_MAKEFILE = "buildsys/library.mk"
# Relative, since make cannot take a path with spaces.
_BUILD = "build/for-python"

_FAMILIES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


@dataclass(frozen=True)
class Cuda:
    nvcc: Path
    version: str
    architectures: tuple[str, ...]


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _find_nvcc() -> Path | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    candidates = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    found = next(filter(None, map(shutil.which, candidates)), None)
    return Path(found) if found else None


def _machine_code(architecture: str) -> str:
    return architecture.removesuffix("+PTX").replace(".", "")


def choose_architectures(
    requested: str, visible: Sequence[str], supported: Sequence[str]
) -> tuple[str, ...]:
    """Reads TORCH_CUDA_ARCH_LIST's syntax. `supported` holds nvcc's codes, such as "90"."""
    for family, members in _FAMILIES.items():
        requested = requested.replace(family, members)
    names = [name for name in re.split(r"[;,\s]+", requested) if name and name != "native"]
    chosen = tuple(dict.fromkeys(names or visible))
    for name in chosen:
        well_formed = re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", name)
        if not well_formed or _machine_code(name).rstrip("af") not in supported:
            known = " ".join(f"{code[:-1]}.{code[-1]}" for code in supported)
            raise SystemExit(
                f"gpuloss: nvcc cannot build for the architecture {name!r}. "
                f"Set TORCH_CUDA_ARCH_LIST to some of: {known}"
            )
    if chosen:
        return chosen
    # For a machine that shows no GPU. The PTX serves cards that are newer still.
    (usual,) = re.findall(r"DEFAULT_ARCHITECTURES = (.*)", (ROOT / _MAKEFILE).read_text())
    *older, newest = (name for name in usual.split() if _machine_code(name) in supported)
    return (*older, f"{newest}+PTX")


def find_cuda(visible: Sequence[str]) -> Cuda | None:
    """Returns None if there is no nvcc. `visible` lists the GPUs' architectures."""
    nvcc = _find_nvcc()
    if nvcc is None:
        return None
    version = _output(nvcc, "--version").split("release ")[1].split(",")[0]
    if int(version.split(".")[0]) < 12:
        raise SystemExit(f"gpuloss needs CUDA 12 or later, but {nvcc} is {version}. Set CUDA_HOME.")
    supported = re.findall(r"sm_(\d+)\b", _output(nvcc, "--list-gpu-code"))
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    architectures = choose_architectures(requested, visible, supported)
    return Cuda(nvcc, version, architectures)


def build_library(cuda: Cuda | None) -> Path:
    """Compiles what has changed, MAX_JOBS files at a time, and returns the shared library."""
    architectures = cuda.architectures if cuda else ()
    settings = {
        "BUILD": _BUILD,
        "NVCC": cuda.nvcc if cuda else "",
        "ARCHITECTURES": " ".join(name.removesuffix("+PTX") for name in architectures),
        "PTX": " ".join(name.removesuffix("+PTX") for name in architectures if "+" in name),
    }
    if not shutil.which("make"):
        raise SystemExit("gpuloss needs GNU make to build, and there is none on PATH.")
    jobs = os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0))
    command = ["make", "-f", _MAKEFILE, f"-j{jobs}", "shared"]
    subprocess.run(
        [*command, *(f"{name}={value}" for name, value in settings.items())],
        cwd=ROOT,
        env=os.environ | {"MAKEFLAGS": ""},  # an outer make's settings are not meant for this one
        check=True,
    )
    return (ROOT / _BUILD / "lib/libgpuloss.so").resolve()
