"""What vocab_group and batch_group both need of torch.distributed."""

from typing import Any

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
