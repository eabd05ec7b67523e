"""What vocab_group and batch_group both need of torch.distributed."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def check_group(name: str, group: Any) -> None:
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"{name} must be a ProcessGroup that holds this rank, not {group!r}")


def gathered(own: Tensor, group: Any) -> Tensor:
    """Every rank's, along a new first axis."""
    every = own.new_empty((group.size(), *own.shape))
    dist.all_gather(list(every.unbind()), own.contiguous(), group)
    return every


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = own.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(upstream, ctx.group), None


def summed(own: Tensor, batch_group: Any) -> Tensor:
    """Over the ranks, and so is its gradient."""
    check_group("batch_group", batch_group)
    total: Tensor = _SumOverRanks.apply(own, batch_group)
    return total
