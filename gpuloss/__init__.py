"""Fused loss functions for PyTorch, with a core in C and CUDA.

Each loss is a class here, and a function in `gpuloss.functional`, whose docstring has the formula.
A class takes the options in its constructor. Its forward takes the tensors, and `mask`, `divisor`
and `expect_grad`.
"""

import inspect as _inspect
import pkgutil as _pkgutil
from pathlib import Path as _Path
from typing import TYPE_CHECKING

# Run from a source folder after `pip install .`, the compiled files are in the installed copy.
__path__ = _pkgutil.extend_path(__path__, __name__)

from gpuloss import functional as functional
from gpuloss import losses as _losses
from gpuloss import models as models
from gpuloss._patch import patch as patch
from gpuloss._patch import unpatch as unpatch
from gpuloss._runtime import extension as _extension
from gpuloss._runtime import hooks as _hooks  # noqa: F401
from gpuloss._runtime.backend import UnsupportedError as UnsupportedError
from gpuloss._runtime.backend import backend as backend
from gpuloss._version import __version__ as __version__


def get_include() -> str:
    """Returns the folder that holds gpuloss.h, the C ABI."""
    return str(_Path(_extension.build.__file__).parent / "include")


if TYPE_CHECKING:
    from gpuloss.losses import *
else:
    _classes = dict(
        _inspect.getmembers(_losses, _inspect.isclass), UnsupportedError=UnsupportedError
    )
    globals().update(_classes)
    __all__ = ["__version__", "backend", "functional", "get_include", "models", "patch", "unpatch"]
    __all__ += _classes
    # Pickles then name a class by its public path, and the other modules stay free to move.
    for _class in _classes.values():
        _class.__module__ = __name__
