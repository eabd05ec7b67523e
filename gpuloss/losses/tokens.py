"""Token statistics: what a sampler or an RL loss needs of each token's distribution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpuloss._distributed import sharded_tokens, shards
from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.dispatch import run
from gpuloss._runtime.formulas import (
    at_classes,
    below_largest,
    is_dtensor,
    log_softmax,
    logsumexp,
    squashed,
)
from gpuloss._runtime.keywords import Keywords
from gpuloss._runtime.loss import NONE, Loss, declare
from gpuloss._runtime.public import public
from gpuloss.losses.classes import ignoring, nll_terms

__all__ = ["TokenStats", "token_stats"]

_MOST_FLOAT32_CLASSES = 2**24  # the core returns the argmax as a floating number


def _confident_log_prob(lowered: Tensor, classes: Tensor, is_largest: Tensor) -> Tensor:
    """Where the class has the largest logit, this keeps the digits of a tiny surprise."""
    gaps = lowered - at_classes(lowered, classes).unsqueeze(-1)
    others = gaps.scatter(-1, classes.unsqueeze(-1), -math.inf)
    return -torch.where(is_largest.unsqueeze(-1), others, -math.inf).exp().sum(-1).log1p()


def _token_stats_terms(
    logits: Tensor, classes: Tensor, ignore_index: float, scale: float, softcap: float = 0.0
) -> Tensor:
    kept = classes.long() != int(ignore_index)
    logits, unit = squashed(torch.where(kept.unsqueeze(-1), logits, 0.0), scale, softcap)
    lowered = below_largest(logits) * unit
    log_p = log_softmax(lowered)
    p, log_prob = log_p.exp(), -nll_terms(log_p, classes, None, ignore_index)[0]
    if not is_dtensor(logits):
        classes = torch.where(kept, classes.long(), 0)
        is_largest = at_classes(lowered, classes) == 0
        confident = _confident_log_prob(lowered, classes, is_largest)
        log_prob = torch.where(is_largest, confident, log_prob)
    stats = (
        log_prob,
        -(p * torch.where(p == 0, 0.0, log_p)).sum(-1),
        logsumexp(logits, unit),
        logits.argmax(-1).to(logits.dtype),
    )
    return torch.where(kept, torch.stack(stats), 0.0)


TOKEN_STATS, CAPPED_TOKEN_STATS = (
    declare(
        name,
        _token_stats_terms,
        result_dtype=dtypes.first_at_least_float32,
        floating=(0,),
        bad_data=IndexError,
    )
    for name in ("token_stats", "capped_token_stats")
)


class TokenStats(NamedTuple):
    """What `gpuloss.functional.token_stats` returns. Each has the target's shape.

    `log_prob` is the target's, and `entropy` the softmax's, in nats. `logsumexp` is that of the
    logits after their scale, cap and temperature. `argmax` is the first class with the largest.
    """

    log_prob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    argmax: Tensor


def checked_target(shape: Sequence[int], target: Tensor, ignore_index: int) -> tuple[Tensor, float]:
    """The target and ignore_index as the core takes them, for logits of this shape."""
    if len(shape) == 0 or shape[-1] == 0:
        raise ValueError(f"logits need a last axis of classes, but have shape {list(shape)}")
    if not checks.same_shape(target.shape, shape[:-1]):
        raise ValueError(
            f"target must have shape {list(shape[:-1])} for logits {list(shape)}, "
            f"but has shape {list(target.shape)}"
        )
    return ignoring(target, checks.integer("ignore_index", ignore_index))


def statistics_of(
    ignored: float, temperature: float, logit_scale: float, softcap: float | None
) -> tuple[Loss, tuple[float, ...]]:
    """The loss and its parameters. A temperature after the cap divides both it and the scale."""
    temperature = checks.positive("temperature", temperature)
    scale = checks.positive("logit_scale", logit_scale) / temperature
    loss = TOKEN_STATS if softcap is None else CAPPED_TOKEN_STATS
    cap = 0.0 if softcap is None else checks.positive("softcap", softcap) / temperature
    return loss, checks.parameters(loss, ignore_index=ignored, scale=scale, softcap=cap)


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
    softcap: float | None = None,
    logit_scale: float = 1.0,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
) -> TokenStats:
    """A `gpuloss.TokenStats` of the softmax of `logits` [..., C], from one read.

    `target` [...] holds class indices. The logits are multiplied by `logit_scale`, capped by
    `softcap`, then divided by `temperature`. All but `argmax` are differentiable. An ignored or
    masked token is not read, and all four are 0. See `cross_entropy` for the cap and `vocab_group`.
    """
    checks.tensors(TOKEN_STATS, logits, target)
    target, ignored = checked_target(logits.shape, target, ignore_index)
    loss, parameters = statistics_of(ignored, temperature, logit_scale, softcap)
    dtype, stacked_dtype = result_dtypes(logits.dtype, logits.shape[-1], out_dtype)
    keywords: Keywords = {"mask": mask, "out_dtype": stacked_dtype}
    shard = shards.vocabulary(vocab_group, vocab_start)
    if shard is None:
        return unstacked(run(loss, (logits, target), parameters, NONE, keywords), dtype)
    keywords["mask"] = checks.flat_mask(mask, target.shape, logits)
    stacked = sharded_tokens.of_shard(shard, loss, logits, target, parameters, keywords)
    return unstacked(stacked, dtype)
