"""The choice between the C core and torch ops."""

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

from gpuloss._runtime import checkpoints

_MODES = ("auto", "native", "torch")


class UnsupportedError(RuntimeError):
    """Raised in `native` mode for a call that the C core does not cover."""


def _checked(mode: str, source: str) -> str:
    if mode not in _MODES:
        raise ValueError(f"{source} must be 'auto', 'native' or 'torch', not {mode!r}")
    return mode


_DEFAULT = _checked(os.environ.get("GPULOSS_BACKEND") or "auto", "GPULOSS_BACKEND")


class _State(threading.local):
    def __init__(self) -> None:
        self.mode = _DEFAULT


state = _State()


@contextlib.contextmanager
def backend(mode: str) -> Iterator[None]:
    """A context manager that overrides GPULOSS_BACKEND for the calling thread.

    "auto" uses the C core where it is faster, "native" always does or raises UnsupportedError,
    and "torch" uses torch ops. A backward pass follows the choice of its forward pass, and so does
    a checkpoint that it recomputes.
    """
    if not torch.compiler.is_dynamo_compiling():
        checkpoints.carry(_SETTING)
    previous = state.mode
    state.mode = _checked(mode, "mode")
    try:
        yield
    finally:
        state.mode = previous


_SETTING = checkpoints.Setting(lambda: state.mode, backend, _DEFAULT)
