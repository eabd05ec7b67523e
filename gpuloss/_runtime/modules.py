import copy
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from gpuloss._runtime.keywords import Settings, Unpack, spelled_out
from gpuloss._runtime.public import OWN_KEYWORDS, is_unused


class _SpellsKeywords(nn.Module):
    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in ("__init__", "forward"):
            if cls.__module__.startswith("gpuloss.") and name in vars(cls):
                setattr(cls, name, spelled_out(vars(cls)[name]))


class DropIn(_SpellsKeywords):
    """Comes before torch's class among the bases of one that replaces it."""

    out_dtype: torch.dtype | None = None

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript has no keyword-only arguments, so it gets torch's own class."""
        ours: Any = next(base for base in type(self).__mro__ if base.__module__ == "gpuloss")
        if type(self).forward is not ours.forward or not hasattr(nn, ours.__name__):
            return self  # a user's own forward must not be dropped
        twin: nn.Module = object.__new__(getattr(nn, ours.__name__))
        for name, value in vars(self).items():
            if name not in OWN_KEYWORDS or not hasattr(ours, name):
                vars(twin)[name] = value
            elif not is_unused(name, value):
                raise RuntimeError(f"torch.jit.script cannot take a gpuloss module with {name} set")
        return twin


class HoldsGroup(nn.Module):
    """A process group cannot be copied, so a deep copy of the module shares it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "HoldsGroup":
        # A parametrized module refuses __getstate__, to forbid pickling.
        state = vars(self) if is_parametrized(self) else self.__getstate__()
        for name in ("batch_group", "vocab_group"):
            if (group := vars(self).get(name)) is not None:
                memo[id(group)] = group
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin


class OwnLoss(_SpellsKeywords):
    """The base of a loss that torch lacks."""

    def __init__(self, *, reduction: str = "mean", out_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.reduction = reduction
        self.out_dtype = out_dtype

    def settings(self) -> dict[str, Any]:
        """The keywords that it gives its function."""
        return {"reduction": self.reduction, "out_dtype": self.out_dtype}


class PairLoss(OwnLoss, HoldsGroup):
    """The base of a loss on all pairs."""

    def __init__(
        self,
        *,
        batch_group: "torch.distributed.ProcessGroup | None" = None,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(**settings)
        self.batch_group = batch_group

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "batch_group": self.batch_group}
