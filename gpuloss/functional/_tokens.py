"""Statistics of each token's distribution."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpuloss import _checks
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
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits need a last axis of classes, but have shape {list(logits.shape)}")
    if not _checks.same_shape(target.shape, logits.shape[:-1]):
        raise ValueError(
            f"target must have shape {list(logits.shape[:-1])} for logits {list(logits.shape)}, "
            f"but has shape {list(target.shape)}"
        )
    target, ignored = ignoring(target, _checks.integer("ignore_index", ignore_index))
    parameters = (ignored, 1 / _checks.positive("temperature", temperature))
    dtype = (
        TOKEN_STATS.result_dtype(logits, target)
        if out_dtype is None
        else _checks.out_dtype(out_dtype)
    )
    wide = torch.float64 in (dtype, logits.dtype) or logits.shape[-1] > _MOST_FLOAT32_CLASSES
    stacked = run(
        TOKEN_STATS,
        (logits, target),
        parameters,
        NONE,
        mask,
        None,
        torch.float64 if wide else torch.float32,
    )
    # Unlike views, these may each be changed in place. The stack itself is never used again.
    log_prob, entropy, logsumexp, argmax = (part.squeeze(0) for part in stacked.unsafe_chunk(4))
    return TokenStats(log_prob.to(dtype), entropy.to(dtype), logsumexp.to(dtype), argmax.long())
