"""Loads the compiled module, but only into the torch that it was built against."""

import torch

from gpuloss import _rebuild

try:
    from gpuloss import _build_record as build
except ImportError:
    raise ImportError("gpuloss is not built. Run `pip install .` in its source folder.") from None

# The part after "+" names torch's CUDA flavour, on which the extension does not depend.
if build.TORCH_VERSION.split("+")[0] != torch.__version__.split("+")[0]:
    raise ImportError(
        _rebuild.with_command(
            f"gpuloss was built against torch {build.TORCH_VERSION}, "
            f"but this is torch {torch.__version__}."
        )
    )

try:
    import gpuloss._C as core
except ImportError as error:
    problem = f"gpuloss does not load with this Python and this build of torch {torch.__version__}."
    failure = ImportError(_rebuild.with_command(problem))
    failure.__context__ = error  # kept for a debugger, but not printed
    raise failure from None

__all__ = ["build", "core"]
