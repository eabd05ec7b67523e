"""Cross-entropy with a head whose rows are divided among ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo

from gpuloss._distributed import shards
from gpuloss._runtime import dtypes
from gpuloss._runtime.heads import dispatch, guess
from gpuloss._runtime.heads.call import Call, evaluate_whole
from gpuloss._runtime.loss import BY_NAME, NONE

# Ranks exchange sums once per strip, so the height cannot depend on a shard's width.
_STRIP_ROWS = 2048


class SharedInput(torch.autograd.Function):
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


@_disable_dynamo
def evaluate(shard: shards.Vocabulary, call: Call) -> Tensor:
    """Takes the call of an unsharded cross-entropy."""
    (head,), loss, others = call.heads(), BY_NAME[call.name], call.others()
    product, strip_rows = head.dtype(call.autocast), call.strip_rows or _STRIP_ROWS
    in_strips, per_term = dispatch.can_use_the_core(call), None
    steps = in_strips and shards.steps(call, call.reduction, call.divisor)
    if product == torch.float16:
        per_term = guess.FLOAT16_CEILING / float(guess.softmax_slope(1.0, call.parameters))
        steps &= loss.label_input > 0 and len(others) == 1  # or the bound would be another rank's
    choices = (steps, strip_rows, call.wanted() & 1)
    targets = shards.Targets(
        shard, loss, others, call.parameters, call.mask, len(head.weight), product, choices
    )
    input = SharedInput.apply(head.input, shard.group)
    of_sums = call._replace(
        name=shards.SHARD_SUMS.name,
        tensors=[input, targets.masses, targets.columns, *call.tensors[call.input_count() :]],
        parameters=list(targets.parameters),
        reduction=NONE,
        mask=None,
        divisor=None,
        dtype=dtypes.arithmetic(call.dtype, product, *(x.dtype for x in others)),
        strip_rows=strip_rows,
    )
    if steps:
        return shards.reduced_step(
            of_sums, targets, call.reduction, call.divisor, call.dtype, per_term
        )
    sums = dispatch.evaluate_with_ops(of_sums) if in_strips else evaluate_whole(of_sums)
    terms = shards.terms_of(sums, targets)
    return targets.reduce(terms, call.reduction, call.divisor).to(call.dtype)
