"""Fused loss functions for PyTorch, with a core in C and CUDA."""

import pkgutil as _pkgutil
from pathlib import Path as _Path

# Run from a source folder after `pip install .`, the compiled files are in the installed copy.
__path__ = _pkgutil.extend_path(__path__, __name__)

from gpuloss import _extension, functional, models
from gpuloss._backend import UnsupportedError, backend
from gpuloss._modules import (
    ChiSquareDivergence,
    FastAPLoss,
    HingeEmbeddingLoss,
    PoissonNLLLoss,
    ValueLoss,
)
from gpuloss._version import __version__

__all__ = [
    "ChiSquareDivergence",
    "FastAPLoss",
    "HingeEmbeddingLoss",
    "PoissonNLLLoss",
    "UnsupportedError",
    "ValueLoss",
    "__version__",
    "backend",
    "functional",
    "get_include",
    "models",
]


def get_include() -> str:
    """Returns the folder that holds gpuloss.h, the C ABI."""
    return str(_Path(_extension.build.__file__).parent / "include")


# Pickles then name a class by its public path, and private modules stay free to move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
