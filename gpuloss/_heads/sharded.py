"""Cross-entropy with a head whose rows are divided among ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo

from gpuloss import _dtypes, _shards
from gpuloss._heads import dispatch, guess, ops
from gpuloss._heads.call import (
    Call,
    by_tensor,
    empty_gradients,
    empty_output,
    evaluate_in_strips,
    evaluate_whole,
)
from gpuloss._table import BY_NAME, CROSS_ENTROPY, NONE, SHARD_SUMS

# Ranks exchange sums once per strip, so the height cannot depend on a shard's width.
_STRIP_ROWS = 2048


class _SharedInput(torch.autograd.Function):
    """Every rank has the input, and its shard gives a part of the gradient."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return input.view_as(input)

    @staticmethod
    def backward(ctx: Any, part: Tensor) -> tuple[Tensor, None]:
        whole = part.contiguous()  # only the loss has made it, so it may be overwritten
        dist.all_reduce(whole, group=ctx.group)
        return whole, None


class _Step(torch.autograd.Function):
    """A reduced loss in three products: the ranks meet between a strip's sums and its gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        wanted: int,
        targets: _shards.Targets,
        code: int,
        divisor: Tensor | None,
        per_term: float | None,
        *tensors: Tensor,
    ) -> Tensor:
        sums, upstream = empty_output(call), empty_output(call)
        terms = torch.zeros_like(targets.counts)
        # A reduction is linear, so this is what it multiplies each kept term by.
        kept = targets.kept.double()
        factor = (targets.reduce(kept, code, divisor) / kept.sum()).nan_to_num(
            0, torch.inf, -torch.inf
        )
        scale = factor if per_term is None else per_term

        def exchange(first: int, count: int) -> None:
            rows = slice(first, first + count)
            terms[rows], slopes = targets.combine(sums[:, rows], rows)
            upstream[:, rows] = slopes * scale

        gradients = empty_gradients(call, wanted, guessed=True)
        evaluate_in_strips(
            call, sums, by_tensor(len(tensors), wanted, gradients), upstream, on_strip=exchange
        )
        ctx.wanted, ctx.count = wanted, len(tensors)
        ctx.save_for_backward(
            factor.new_ones(()) if per_term is None else factor / per_term, *gradients
        )
        ctx.like = [torch.empty_like(tensor, device="meta") for tensor in tensors]
        return targets.reduce(terms, code, divisor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        _shards.refuse_second_derivative()
        remaining, *gradients = ctx.saved_tensors
        ratio = (upstream * remaining).reshape(1)  # without an axis it would be rounded to a half
        scaled = [
            (x.clone() if ops.keeps_graph() else x).mul_(ratio.to(_dtypes.arithmetic(x.dtype)))
            for x in gradients
        ]
        return (*[None] * 6, *ops.like_tensors(by_tensor(ctx.count, ctx.wanted, scaled), ctx.like))


@_disable_dynamo
def evaluate(shard: _shards.Vocabulary, call: Call) -> Tensor:
    """Takes the call of an unsharded cross-entropy."""
    (head,), loss, others = call.heads(), BY_NAME[call.name], call.others()
    product, strip_rows = head.dtype(call.autocast), call.strip_rows or _STRIP_ROWS
    in_strips, per_term = dispatch.can_use_strips(call), None
    steps = in_strips and call.wanted() != 0 and call.reduction != NONE
    steps &= call.divisor is None or not call.divisor.requires_grad
    if product == torch.float16:
        per_term = guess.FLOAT16_CEILING / float(guess.cross_entropy_slope(1.0, call.parameters))
        steps &= loss is CROSS_ENTROPY and len(others) == 1  # or the bound would be another rank's
    choices = (steps, strip_rows, call.wanted() & 1)
    targets = _shards.Targets(
        shard, loss, others, call.parameters, call.mask, len(head.weight), product, choices
    )
    input = _SharedInput.apply(head.input, shard.group)
    of_sums = call._replace(
        name=SHARD_SUMS.name,
        tensors=[input, targets.masses, targets.columns, *call.tensors[call.input_count() :]],
        parameters=list(targets.parameters),
        reduction=NONE,
        mask=None,
        divisor=None,
        dtype=_dtypes.arithmetic(call.dtype, product, *(x.dtype for x in others)),
        strip_rows=strip_rows,
    )
    if steps:
        total: Tensor = _Step.apply(
            of_sums,
            of_sums.wanted(),
            targets,
            call.reduction,
            call.divisor,
            per_term,
            *of_sums.tensors,
        )
        return total.to(call.dtype)
    sums = dispatch.evaluate_with_ops(of_sums) if in_strips else evaluate_whole(of_sums)
    terms = _shards.Terms.apply(sums, targets)
    return targets.reduce(terms, call.reduction, call.divisor).to(call.dtype)
