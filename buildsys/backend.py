"""setuptools' build backend, made to build against the torch that the user already has.

An isolated build would otherwise fetch the newest torch, and the extension would not load. No
standard tells a backend of the environment outside, so this reads the front end's own process.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403 (every hook that is not replaced below)

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from buildsys import library, toolkit

_OLDEST_TORCH = (2, 11)
_REQUIREMENT = "torch>={}.{}.0.dev0".format(*_OLDEST_TORCH)
_NOT_FOUND = (
    "gpuloss could not find your torch from inside this isolated build. To build against it, "
    "install 'setuptools>=70.1' and ninja beside it, and turn the isolation off: "
    "--no-build-isolation for pip and uv, or --no-isolation for python -m build."
)

_PROBE = """
import sys
sys.path = [entry for entry in sys.path if entry]
import importlib.metadata, importlib.util, json, os
origin = importlib.util.find_spec("torch").origin
versions = [found.version for found in importlib.metadata.distributions(name="torch")]
path = [os.path.dirname(os.path.dirname(origin)), *map(os.path.abspath, sys.path)]
print(json.dumps([sys.implementation.cache_tag, versions[:1], path]))
"""


class _FrontEnd:
    """The program that runs this build, as the user started it."""

    def __init__(self) -> None:
        try:
            self._read(Path(f"/proc/{os.getppid()}"))
        except OSError:  # it is another user's, or outside this container
            self.command, self.variables, self.folder = [""], dict(os.environ), Path.cwd()

    def _read(self, process: Path) -> None:
        self.command, settings = (
            os.fsdecode((process / name).read_bytes()).split("\0")
            for name in ("cmdline", "environ")
        )
        self.variables = dict(entry.split("=", 1) for entry in settings if "=" in entry)
        self.folder = (process / "cwd").resolve()

    def python_at(self, place: str | Path) -> str | None:
        """Of an environment's folder, or of an interpreter's path or name."""
        path = self.folder / place
        names = (path / "bin/python", path, place)
        return next(
            filter(None, (shutil.which(x, path=self.variables.get("PATH")) for x in names)), None
        )

    def interpreters(self) -> list[str]:
        """Those that the user may be building for, the likeliest first."""
        if os.environ.get("PYTHONPATH") not in (None, "", self.variables.get("PYTHONPATH")):
            return [sys.executable]  # pip isolates the user's own interpreter, through its path
        if Path(self.command[0]).name.startswith("python"):
            found = [self.python_at(self.command[0]), self.environment()]
        else:
            found = [self.named_to_uv() or self.environment()]
        return list(filter(None, found))

    def named_to_uv(self) -> str | None:
        option = re.search(r"\0(?:--python[=\0]|-p\0?)([^\0]+)", "\0".join(self.command))
        named = option[1] if option else self.variables.get("UV_PYTHON")
        if named and (python := self.python_at(named)):
            return python
        is_system = "--system" in self.command or self.variables.get("UV_SYSTEM_PYTHON") in (
            "1",
            "true",
        )
        return self.python_at(sys.base_prefix) or self.python_at("python3") if is_system else None

    def environment(self) -> str | None:
        """In uv's order: its commands for projects pass over an active environment."""
        active = [self.variables.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
        nearby = [folder / ".venv" for folder in (self.folder, *self.folder.parents)]
        project = [self.variables.get("UV_PROJECT_ENVIRONMENT"), *nearby]
        for_project = Path(self.command[0]).name == "uv" and not {"pip", "build"} & set(
            self.command
        )
        places = [*project, *active] if for_project else [*active, *nearby]
        return next(filter(None, map(self.python_at, filter(None, places))), None)

    def path_with_torch(self, python: str) -> list[str] | None:
        probe = subprocess.run(
            [python, "-c", _PROBE],
            env=self.variables,
            cwd=self.folder,
            capture_output=True,
            text=True,
            check=False,
        )
        if probe.returncode != 0:
            return None
        tag, versions, path = json.loads(probe.stdout.splitlines()[-1])
        if tag != sys.implementation.cache_tag:
            return None
        for version in versions:
            if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST_TORCH:
                sys.exit(f"gpuloss needs {_REQUIREMENT} and will not replace your torch {version}.")
        return list(path)


def _adopt_users_torch() -> bool:
    """Makes it importable, and returns whether there is one."""
    front_end = _FrontEnd()
    paths = map(front_end.path_with_torch, [sys.executable, *front_end.interpreters()])
    path = next(filter(None, paths), [])
    # Appended, so the build's own setuptools still wins.
    sys.path += [entry for entry in path if entry not in sys.path]
    return bool(path)


_has_torch = _adopt_users_torch()


def get_requires_for_build_wheel(  # type: ignore[no-redef]
    config_settings: Any = None,
) -> list[str]:
    requirements = build_meta.get_requires_for_build_wheel(config_settings)
    if _has_torch:
        wish = toolkit.find_wish()
        if wish is None or library.find_earlier(wish):
            return requirements
        return [*requirements, *toolkit.requirements(wish)]
    if not _FrontEnd().interpreters():
        sys.exit(_NOT_FOUND)
    print(f"{_NOT_FOUND} This build takes the newest torch.", file=sys.stderr)
    # That torch pins the version of its CUDA packages, and so the compiler's.
    compiler = [] if toolkit.is_host_only() else [toolkit.COMPILER_PACKAGES]
    return [*requirements, _REQUIREMENT, *compiler]


get_requires_for_build_editable = get_requires_for_build_wheel
