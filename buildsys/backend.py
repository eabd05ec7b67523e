"""setuptools' build backend, made to build against the torch that the user already has.

An isolated build would otherwise fetch the newest torch, and the extension would not load.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403 (every hook that is not replaced below)

_OLDEST_TORCH = (2, 11)
_REQUIREMENT = "torch>={}.{}".format(*_OLDEST_TORCH)

_PROBE = """
import importlib.metadata, importlib.util, os, sys
spec = importlib.util.find_spec("torch")
if spec and spec.origin:
    print(importlib.metadata.version("torch"))
    print(os.pathsep.join(path for path in sys.path if path))
"""


def _users_import_path() -> list[str] | None:
    """Returns the path of the interpreter outside the isolation, if it has torch."""
    # pip isolates a build through these two variables.
    hidden = ("PYTHONPATH", "PYTHONNOUSERSITE")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE],
        env=environment,
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        check=False,
    )
    if probe.returncode != 0 or not probe.stdout.strip():
        return None
    version, path = probe.stdout.splitlines()[-2:]
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST_TORCH:
        sys.exit(f"gpuloss needs {_REQUIREMENT} and will not replace your torch {version}.")
    return path.split(os.pathsep)


_user_path = _users_import_path()
# Appended, so the build's own setuptools still wins.
sys.path += [entry for entry in _user_path or [] if entry not in sys.path]


def get_requires_for_build_wheel(  # type: ignore[no-redef]
    config_settings: Any = None,
) -> list[str]:
    torch = [] if _user_path else [_REQUIREMENT]
    return [*build_meta.get_requires_for_build_wheel(config_settings), *torch]


get_requires_for_build_editable = get_requires_for_build_wheel
