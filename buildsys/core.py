"""Compiles the C core and the CUDA kernels, which know nothing of torch."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).resolve().parent.parent / "csrc"

_SHARED = {
    name: value.split()
    for name, value in re.findall(
        r"^(\w+) = (.*)$", Path(__file__).with_name("flags.mk").read_text(), re.MULTILINE
    )
}

_FAMILIES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}
_INCLUDES = [f"-I{SOURCES}", f"-I{SOURCES / 'include'}"]


@dataclass(frozen=True)
class Cuda:
    nvcc: Path
    version: str
    architectures: tuple[str, ...]
    runtime: Path


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _find_nvcc() -> Path | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    candidates = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    found = next(filter(None, map(shutil.which, candidates)), None)
    return Path(found) if found else None


def _find_runtime(nvcc: Path) -> Path:
    # A dry run names the toolkit's library folders, even where nvcc is only a wrapper script.
    dry_run = subprocess.run(
        [nvcc, "--dryrun", "unused.o"], capture_output=True, text=True, check=False
    )
    folders = [Path(folder) for folder in re.findall(r'-L"?([^"\s]+)', dry_run.stderr)]
    root = nvcc.resolve().parent.parent
    folders += [root / "lib64", root / "lib", *root.glob("lib/*-linux-gnu")]
    for folder in folders:
        if (folder / "libcudart_static.a").exists():
            return (folder / "libcudart_static.a").resolve()
    raise SystemExit(f"gpuloss: the toolkit of {nvcc} has no libcudart_static.a.")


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
    usual = _SHARED["DEFAULT_ARCHITECTURES"]
    *older, newest = (name for name in usual if _machine_code(name) in supported)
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
    return Cuda(nvcc, version, architectures, _find_runtime(nvcc))


def _flags(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable, default))


def _c_command(cuda: Cuda | None) -> list[str]:
    defines = [f"-DGL_WITH_CUDA={int(cuda is not None)}"]
    return [*_flags("CC", "cc"), *_SHARED["CORE_CFLAGS"], *defines, *_flags("CFLAGS")]


def _cuda_command(cuda: Cuda) -> list[str]:
    command = [str(cuda.nvcc), *_SHARED["CORE_NVCCFLAGS"]]
    # An older card's instructions and plans, as machine code for the card at hand.
    if imitated := _machine_code(os.environ.get("GPULOSS_IMITATE", "")):
        command.append(f"-DGL_IMITATED={imitated}")
    for architecture in cuda.architectures:
        code = _machine_code(architecture)
        virtual = f"compute_{imitated or code}"
        command.append(f"-gencode=arch={virtual},code=sm_{code}")
        if architecture.endswith("+PTX"):
            command.append(f"-gencode=arch={virtual},code={virtual}")
    return [*command, *_flags("NVCCFLAGS")]


def _units(cuda: Cuda | None) -> list[tuple[str, list[str], Path]]:
    """Each object's name, command and source, with the slowest first."""
    units = []
    if cuda:
        instance = SOURCES / "cuda/instance.cu"
        formulas = re.findall(r"\bX\((\w+), \d", (SOURCES / "losses/table.h").read_text())
        for name in reversed(formulas):
            units.append((name, [*_cuda_command(cuda), f"-DGL_FORMULA={name}"], instance))
        for file in sorted(set(SOURCES.glob("*/*.cu")) - {instance}):
            units.append((file.stem, _cuda_command(cuda), file))
    return units + [(file.stem, _c_command(cuda), file) for file in sorted(SOURCES.glob("*/*.c"))]


def _digest(settings: str, rule: Path) -> str:
    """Of an object's settings, and of the files that the compiler's rule for make says it read."""
    words = re.findall(r"(?:\\ |\S)+", rule.read_text())
    files = (Path(re.sub(r"[\\$](.)", r"\1", word)) for word in words)
    contents = (
        file.read_bytes() for file in files if file.is_relative_to(SOURCES) and file.exists()
    )
    return hashlib.sha256(settings.encode() + b"".join(contents)).hexdigest()


def compile_core(folder: Path, cuda: Cuda | None, open_bounds: bool) -> list[Path]:
    """Compiles into `folder` what has changed, MAX_JOBS files at a time, and lists the objects."""
    folder.mkdir(parents=True, exist_ok=True)

    def compile_one(name: str, command: list[str], source: Path) -> Path:
        command = [*command, f"-DGL_OPEN_BOUNDS={int(open_bounds)}", *_INCLUDES, "-c", str(source)]
        target = folder / f"{source.parent.name}_{name}.o"
        stamp, rule = target.with_suffix(".sha256"), target.with_suffix(".d")
        settings = f"{command}{cuda}"
        built = all(file.exists() for file in (target, stamp, rule))
        if not (built and stamp.read_text() == _digest(settings, rule)):
            stamp.unlink(missing_ok=True)
            print(f"compiling {source.parent.name}/{name}", flush=True)
            subprocess.run([*command, "-MMD", "-MF", rule, "-o", target], check=True)
            stamp.write_text(_digest(settings, rule))
        return target

    workers = int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(lambda unit: compile_one(*unit), _units(cuda)))
