"""When a DTensor may take torch's own op for a loss.

Several of those ops average the shards' means, or divide the gradient by one shard's size. The
references do neither. But `loss_parallel` looks for the op, where the classes are sharded.
"""

from collections.abc import Sequence
from typing import Any

from gpuloss._runtime.loss import MEAN


def suits_torch_op(inputs: Sequence[Any], _parameters: Sequence[float], reduction: int) -> bool:
    """For a negative log-likelihood of class indices."""
    scores = inputs[0]
    classes = min(1, scores.dim() - 1)
    axes = {place.dim % scores.dim() for place in scores.placements if place.is_shard()}
    return axes <= {classes} or (classes in axes and reduction != MEAN)
