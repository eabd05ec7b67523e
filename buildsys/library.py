"""Provides libgpuloss. It knows no torch, so one from an earlier build serves wherever it fits."""

import contextlib
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from buildsys import toolkit
from buildsys.toolkit import Wish

ROOT = Path(__file__).resolve().parent.parent
# Relative, since make cannot take a path with spaces.
_BUILD = "build/for-python"
_FILE, _RECORD = "libgpuloss.so.1", "libgpuloss.json"
_SETTINGS = ("CC", "CFLAGS", "LDFLAGS", "NVCCFLAGS", "GPULOSS_IMITATE")


@dataclass(frozen=True)
class Library:
    folder: Path
    digest: str  # of its sources and settings
    cuda: str | None
    architectures: tuple[str, ...]

    @property
    def path(self) -> Path:
        return self.folder / _FILE

    def copy_to(self, folder: Path) -> None:
        """By renaming, since a program may have the old file mapped, or a build be reading it."""
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{os.urandom(8).hex()}"
        shutil.copy(self.path, partial)
        partial.replace(folder / _FILE)
        record = {name: value for name, value in asdict(self).items() if name != "folder"}
        partial.write_text(json.dumps(record))
        partial.replace(folder / _RECORD)


def digest_of(files: Iterable[Path], *settings: object) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for file in sorted(files):
        digest.update(bytes(file.relative_to(ROOT)) + file.read_bytes())
    return digest.hexdigest()[:16]


def _digest() -> str:
    sources = set(ROOT.glob("csrc/**/*.*")) - set(ROOT.glob("csrc/torch/*"))
    return digest_of({*sources, toolkit.MAKEFILE}, *(os.environ.get(x, "") for x in _SETTINGS))


def _cache(wish: Wish | None) -> Path:
    """A home folder may be shared among machines."""
    machine = (platform.machine(), platform.libc_ver())
    key = digest_of([], _digest(), machine, wish and (wish.newest_cuda, sorted(wish.architectures)))
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuloss", key)


def _library_in(folder: Path) -> Library | None:
    if not ((folder / _RECORD).exists() and (folder / _FILE).exists()):
        return None
    record = json.loads((folder / _RECORD).read_text())
    if record["digest"] != _digest():
        return None
    return Library(folder, record["digest"], record["cuda"], tuple(record["architectures"]))


def _runs(library: Library, wish: Wish | None) -> bool:
    return not (wish and library.cuda and toolkit.major_of(library.cuda) > wish.newest_cuda)


def serves(library: Library, wish: Wish | None) -> bool:
    if wish is None or library.cuda is None:
        return wish is None and library.cuda is None
    plain = {name.removesuffix("+PTX") for name in library.architectures}

    def runs_on(gpu: str) -> bool:
        """Machine code also runs on the later cards of its major version."""
        major, minor = gpu.split(".")
        return bool(plain & {f"{gpu}a", *(f"{major}.{older}" for older in range(int(minor) + 1))})

    if wish.visible and not wish.requested:
        has_code = all(map(runs_on, wish.visible))
    else:
        wanted = wish.requested or toolkit.default_architectures()
        has_code = set(wanted) <= {*plain, *library.architectures}
    return has_code and _runs(library, wish)


def find_earlier(wish: Wish | None) -> Library | None:
    """Among the packages that this build sees, which may have come as a wheel, or in the cache."""
    installed = filter(None, (_library_in(Path(entry, "gpuloss")) for entry in sys.path))
    return next((x for x in installed if serves(x, wish)), None) or _library_in(_cache(wish))


def _compile(wish: Wish | None, nvcc: toolkit.Nvcc | None) -> Library:
    """Only what has changed, MAX_JOBS files at a time."""
    architectures = toolkit.choose_architectures(wish, nvcc) if wish and nvcc else ()
    settings = {
        "BUILD": _BUILD,
        "NVCC": nvcc.path if nvcc else "",
        "ARCHITECTURES": " ".join(name.removesuffix("+PTX") for name in architectures),
        "PTX": " ".join(name.removesuffix("+PTX") for name in architectures if "+" in name),
    }
    jobs = os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0))
    command = ["make", "-f", str(toolkit.MAKEFILE.relative_to(ROOT)), f"-j{jobs}", "shared"]
    digest = _digest()
    made = subprocess.run(
        [*command, *(f"{name}={value}" for name, value in settings.items())],
        cwd=ROOT,
        env=os.environ | {"MAKEFLAGS": ""},  # an outer make's settings are not meant for this one
        check=False,
    )
    if made.returncode != 0:
        sys.exit("gpuloss: the library did not compile. docs/troubleshooting.md has usual causes.")
    return Library(ROOT / _BUILD / "lib", digest, nvcc.version if nvcc else None, architectures)


def start(wish: Wish | None, caches: bool) -> Future[Library]:
    """The binding compiles meanwhile, unless the user has limited the jobs."""
    earlier = find_earlier(wish)
    nvcc = toolkit.find_nvcc(wish) if wish and not earlier else None
    if not (earlier or shutil.which("make")):
        sys.exit("gpuloss needs GNU make to build, and there is none on PATH.")

    def provide() -> Library:
        if earlier:
            print(f"gpuloss: taking the library from {earlier.folder}")
        library = earlier or _compile(wish, nvcc)
        if caches and _runs(library, wish) and not _library_in(cache := _cache(wish)):
            # A home that cannot be written must not stop a build.
            with contextlib.suppress(OSError):
                library.copy_to(cache)
        return library

    pool = ThreadPoolExecutor(1)
    future = pool.submit(provide)
    pool.shutdown(wait="MAX_JOBS" in os.environ)
    return future
