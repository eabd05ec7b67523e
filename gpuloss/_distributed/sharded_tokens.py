"""Token statistics over classes that are divided among ranks.

Each rank finds the statistics of its own shard. All ranks gather them, and merge them alike.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from gpuloss._distributed import shards
from gpuloss._distributed.ranks import gathered
from gpuloss._distributed.sharded_heads import SharedInput
from gpuloss._runtime import dispatch as of_logits
from gpuloss._runtime import dtypes
from gpuloss._runtime.formulas import at_classes, reject, softplus
from gpuloss._runtime.heads import dispatch
from gpuloss._runtime.heads.call import BAD_ID, Call, Head
from gpuloss._runtime.keywords import Keywords
from gpuloss._runtime.loss import BY_NAME, NONE, Loss

_NOTHING = -1e300  # as a logarithm. Unlike -inf, it has a gradient


def _targets(
    shard: shards.Vocabulary,
    loss: Loss,
    target: Tensor,
    parameters: tuple[float, ...],
    mask: Tensor | None,
    width: int,
    choices: tuple[int, ...] = (),
) -> shards.Targets:
    ignore_index, scale, *softcap = parameters
    options = (ignore_index, 0.0, 0.0, scale, softcap[0] if softcap else 0.0)
    return shards.Targets(shard, loss, [target], options, mask, width, torch.float32, choices)


def _merged(
    own: Tensor,
    largest_at: Callable[[Tensor], Tensor],
    targets: shards.Targets,
    is_ruled_out: Tensor | None,
    owners_of_ids: Tensor | None = None,
) -> Tensor:
    """`own` has this shard's statistics, then any ids' logits. Every rank must have the same
    upstream gradient. A token that `is_ruled_out` of this shard was masked in `own`."""
    own = own.double()
    if is_ruled_out is not None:
        of_no_class = torch.full_like(own[:, :1], -torch.inf)
        of_no_class[1], of_no_class[2], of_no_class[3] = 0, _NOTHING, 0
        own = torch.where(is_ruled_out, of_no_class, own)
    with torch.no_grad():
        largest = largest_at(own[3].long()).double().nan_to_num(torch.inf, torch.inf, -torch.inf)
        every = gathered(torch.cat([own, largest.unsqueeze(0)]), targets.group)
    is_own = torch.arange(len(every), device=own.device) == targets.rank
    live = torch.where(is_own[:, None, None], own, every[:, :-1])
    log_probs, entropies, sums, columns = live[:, :4].unbind(1)
    owners = targets.owners
    rivals = torch.where(owners, _NOTHING, sums).logsumexp(0)
    owner_sum, log_prob = (torch.where(owners, x, 0.0).sum(0) for x in (sums, log_probs))
    log_shares = sums.log_softmax(0)
    in_order = targets.starts.argsort()  # the first of equal logits is the argmax
    winner = in_order[every[in_order, -1].argmax(0)]
    merged = torch.stack(
        [
            log_prob - softplus(rivals - owner_sum),
            (log_shares.exp() * (entropies - log_shares)).sum(0),
            sums.logsumexp(0),
            at_classes(columns.detach().T, winner) + targets.starts[winner],
        ]
    )
    merged = torch.cat([torch.where(sums.amax(0) == _NOTHING, torch.nan, merged[:3]), merged[3:]])
    if owners_of_ids is not None:
        merged = torch.cat([merged, torch.where(owners_of_ids, live[:, 4:], 0.0).sum(0)])
    return torch.where(targets.kept, merged, 0.0)


def _rules_out(logits: Tensor | None, parameters: tuple[float, ...]) -> Tensor | None:
    """Whether each row is all -inf, as a grammar can leave a shard. A cap makes it finite."""
    if logits is None or any(parameters[2:]):
        return None
    return logits.detach().amax(-1).isneginf()


@_disable_dynamo
def of_shard(
    shard: shards.Vocabulary,
    loss: Loss,
    logits: Tensor,
    target: Tensor,
    parameters: tuple[float, ...],
    keywords: Keywords,
) -> Tensor:
    """Takes a flat mask. The result is float64."""
    flat = target.to(logits.device).reshape(-1)
    targets = _targets(shard, loss, flat, parameters, keywords["mask"], logits.shape[-1])
    inputs = (logits, targets.columns.reshape(target.shape))
    own_parameters = (targets.parameters[0], *parameters[1:])
    ruled_out = _rules_out(logits, parameters)
    own_keywords: Keywords = {"out_dtype": keywords["out_dtype"]}
    if ruled_out is not None:
        own_keywords["mask"], ruled_out = ~ruled_out, ruled_out.reshape(-1)
    own = of_logits.run(loss, inputs, own_parameters, NONE, own_keywords)

    def largest_at(columns: Tensor) -> Tensor:
        return at_classes(logits, columns.reshape(target.shape)).reshape(-1)

    return _merged(own.reshape(4, -1), largest_at, targets, ruled_out).reshape(own.shape)


def _logit_at(head: Head, dtype: torch.dtype, columns: Tensor) -> Tensor:
    wide = dtypes.arithmetic(dtype)
    input, rows = (x.to(dtype).to(wide) for x in (head.input, head.weight[columns]))
    logits = (input * rows).sum(-1)
    return logits if head.bias is None else logits + head.bias[columns].to(dtype)


@_disable_dynamo
def of_head(shard: shards.Vocabulary, call: Call) -> list[Tensor]:
    """Takes an unsharded call, and returns what `evaluate_with_first` would, in float64."""
    (head,), (target,), ids = call.heads(), call.others(), call.ids()
    choices = (call.wanted() & 1, 0 if ids is None else ids.shape[1])
    loss, parameters = BY_NAME[call.name], tuple(call.parameters)
    targets = _targets(shard, loss, target, parameters, call.mask, len(head.weight), choices)
    tensors = [SharedInput.apply(head.input, shard.group), targets.columns, *call.tensors[2:]]
    owners = None
    if ids is not None:
        columns = ids.T - targets.starts[:, None, None]
        owners = (columns >= 0) & (columns < targets.widths[:, None, None])
        reject(targets.kept & ~owners.any(0), IndexError, BAD_ID)
        tensors[-1] = torch.where(owners[targets.rank], columns[targets.rank], 0).T
    own_parameters = [targets.parameters[0], *parameters[1:]]
    ruled_out = _rules_out(head.bias, parameters)
    mask = None if ruled_out is None else (~ruled_out).expand(len(target))
    (own,) = dispatch.evaluate(call._replace(tensors=tensors, parameters=own_parameters, mask=mask))
    largest_at = partial(_logit_at, head, head.dtype(call.autocast))
    merged = _merged(own, largest_at, targets, ruled_out, owners)
    return [merged, merged[0].clone()]
