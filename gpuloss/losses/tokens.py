"""Statistics of each token's distribution."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.dispatch import run
from gpuloss._runtime.formulas import log_softmax, logsumexp, scaled_for_softmax
from gpuloss._runtime.keywords import Keywords
from gpuloss._runtime.loss import NONE, declare
from gpuloss._runtime.public import public
from gpuloss.losses.classes import ignoring, nll_terms

__all__ = ["TokenStats", "token_stats"]

_MOST_FLOAT32_CLASSES = 2**24  # the core returns the argmax as a floating number


def _token_stats_terms(
    logits: Tensor, classes: Tensor, ignore_index: float, scale: float
) -> Tensor:
    kept = classes.long() != int(ignore_index)
    logits = torch.where(kept.unsqueeze(-1), logits, 0.0)
    log_p = log_softmax(scaled_for_softmax(logits, scale))
    p = log_p.exp()
    stats = (
        -nll_terms(log_p, classes, None, ignore_index)[0],
        -(p * torch.where(p == 0, 0.0, log_p)).sum(-1),
        logsumexp(logits, scale),
        logits.argmax(-1).to(logits.dtype),
    )
    return torch.where(kept, torch.stack(stats), 0.0)


TOKEN_STATS = declare(
    "token_stats",
    _token_stats_terms,
    result_dtype=dtypes.first_at_least_float32,
    floating=(0,),
    bad_data=IndexError,
)


class TokenStats(NamedTuple):
    """What `token_stats` returns. Each has the target's shape."""

    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    argmax: Tensor


def checked_target(
    shape: Sequence[int], target: Tensor, temperature: float, ignore_index: int
) -> tuple[Tensor, tuple[float, ...]]:
    """The target and the parameters as the core takes them, for logits of this shape."""
    if len(shape) == 0 or shape[-1] == 0:
        raise ValueError(f"logits need a last axis of classes, but have shape {list(shape)}")
    if not checks.same_shape(target.shape, shape[:-1]):
        raise ValueError(
            f"target must have shape {list(shape[:-1])} for logits {list(shape)}, "
            f"but has shape {list(target.shape)}"
        )
    target, ignored = ignoring(target, checks.integer("ignore_index", ignore_index))
    return target, checks.parameters(
        TOKEN_STATS, ignore_index=ignored, scale=1 / checks.positive("temperature", temperature)
    )


def result_dtypes(
    logits: torch.dtype, classes: int, out_dtype: torch.dtype | None
) -> tuple[torch.dtype, torch.dtype]:
    """That of the statistics, and that in which the core stacks them."""
    dtype = dtypes.arithmetic(logits) if out_dtype is None else checks.out_dtype(out_dtype)
    wide = classes > _MOST_FLOAT32_CLASSES
    return dtype, torch.float64 if wide else dtypes.arithmetic(dtype, logits)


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
    checks.tensors(TOKEN_STATS, logits, target)
    target, parameters = checked_target(logits.shape, target, temperature, ignore_index)
    dtype, stacked_dtype = result_dtypes(logits.dtype, logits.shape[-1], out_dtype)
    keywords: Keywords = {"mask": mask, "out_dtype": stacked_dtype}
    stacked = run(TOKEN_STATS, (logits, target), parameters, NONE, keywords)
    return unstacked(stacked, dtype)
