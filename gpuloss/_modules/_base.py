from typing import Any

import torch
from torch import nn


class DropIn(nn.Module):
    """Comes before torch's class among the bases of one that replaces it."""

    out_dtype: torch.dtype | None = None

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript has no keyword-only arguments, so it gets torch's own class."""
        ours: Any = next(base for base in type(self).__mro__ if base.__module__ == "gpuloss")
        if type(self).forward is not ours.forward:
            return self  # a user's own forward must not be dropped
        if self.out_dtype is not None:
            raise RuntimeError("torch.jit.script cannot take a gpuloss module with an out_dtype")
        twin: nn.Module = object.__new__(getattr(nn, ours.__name__))
        vars(twin).update(vars(self))
        vars(twin).pop("out_dtype", None)
        return twin
