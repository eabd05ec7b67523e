"""Statistics of each token's distribution."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpuloss import _checks, _dtypes
from gpuloss._dispatch import run
from gpuloss._public import public
from gpuloss._table import NONE, TOKEN_STATS
from gpuloss.functional._classes import ignoring

_MOST_FLOAT32_CLASSES = 2**24  # the core returns the argmax as a floating number


class TokenStats(NamedTuple):
    """What `token_stats` returns. Each has the target's shape."""

    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    argmax: Tensor


def checked_target(
    shape: Sequence[int], target: Tensor, temperature: float, ignore_index: int
) -> tuple[Tensor, tuple[float, float]]:
    """The target and the parameters as the core takes them, for logits of this shape."""
    if len(shape) == 0 or shape[-1] == 0:
        raise ValueError(f"logits need a last axis of classes, but have shape {list(shape)}")
    if not _checks.same_shape(target.shape, shape[:-1]):
        raise ValueError(
            f"target must have shape {list(shape[:-1])} for logits {list(shape)}, "
            f"but has shape {list(target.shape)}"
        )
    target, ignored = ignoring(target, _checks.integer("ignore_index", ignore_index))
    return target, (ignored, 1 / _checks.positive("temperature", temperature))


def result_dtypes(
    logits: torch.dtype, classes: int, out_dtype: torch.dtype | None
) -> tuple[torch.dtype, torch.dtype]:
    """That of the statistics, and that in which the core stacks them."""
    dtype = _dtypes.arithmetic(logits) if out_dtype is None else _checks.out_dtype(out_dtype)
    wide = classes > _MOST_FLOAT32_CLASSES
    return dtype, torch.float64 if wide else _dtypes.arithmetic(dtype, logits)


def unstacked(stacked: Tensor, dtype: torch.dtype) -> TokenStats:
    # Unlike views, these may each be changed in place. The stack itself is never used again.
    log_prob, entropy, logsumexp, argmax = (part.squeeze(0) for part in stacked.unsafe_chunk(4))
    return TokenStats(log_prob.to(dtype), entropy.to(dtype), logsumexp.to(dtype), argmax.long())


@public
def token_stats(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    mask: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> TokenStats:
    """Four statistics of softmax(logits / temperature) along the last axis, from one read.

    All but `argmax` are differentiable. An ignored or masked token is not read, and all four are 0.
    """
    _checks.tensors(TOKEN_STATS, logits, target)
    target, parameters = checked_target(logits.shape, target, temperature, ignore_index)
    dtype, stacked_dtype = result_dtypes(logits.dtype, logits.shape[-1], out_dtype)
    stacked = run(TOKEN_STATS, (logits, target), parameters, NONE, mask, None, stacked_dtype)
    return unstacked(stacked, dtype)
