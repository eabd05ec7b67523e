"""Loads the compiled module, but only into the torch that it was built against."""

import re

import torch

from gpuloss._runtime import rebuild

try:
    from gpuloss import _build_record as build
except ImportError:
    raise ImportError("gpuloss is not built. Run `pip install .` in its source folder.") from None


def _without_flavour(version: str) -> str:
    """The extension does not depend on torch's accelerator, but "+" may also name a commit."""
    return re.sub(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)$", "", version)


if _without_flavour(build.TORCH_VERSION) != _without_flavour(torch.__version__):
    raise ImportError(
        rebuild.with_command(
            f"gpuloss was built against torch {build.TORCH_VERSION}, "
            f"but this is torch {torch.__version__}."
        )
    )

try:
    import gpuloss._C as core
except ImportError as error:
    problem = f"gpuloss does not load with this Python and this build of torch {torch.__version__}."
    failure = ImportError(rebuild.with_command(problem))
    failure.__context__ = error  # kept for a debugger, but not printed
    raise failure from None

__all__ = ["build", "core"]
