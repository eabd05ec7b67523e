"""Cross-entropy over classes that are divided among ranks.

Each rank reduces its logits to five numbers per token, "shard_sums" in gpuloss.h. All ranks gather
them, and find the same terms.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo

from gpuloss._distributed.ranks import check_group, gathered
from gpuloss._runtime import checks, dispatch, dtypes, fallback
from gpuloss._runtime.extension import core
from gpuloss._runtime.formulas import at_classes, kept_by, largest_of, product, reject, squashed
from gpuloss._runtime.heads.call import Call
from gpuloss._runtime.heads.dispatch import can_use_the_core
from gpuloss._runtime.keywords import Keywords
from gpuloss._runtime.loss import NONE, Loss, declare

_DROPPED = -1


def _shard_sums_terms(
    logits: Tensor, masses: Tensor, classes: Tensor, ignore_index: float, *options: float
) -> Tensor:
    kept = classes != int(ignore_index)
    logits, unit = squashed(torch.where(kept.unsqueeze(-1), logits, 0.0), *options[-2:])
    masses = torch.where(kept.unsqueeze(-1), masses, 0.0)
    peak = largest_of(logits).clamp_min(torch.finfo(logits.dtype).min)
    gaps = (peak - logits) * unit
    exp_sum = (-gaps).exp().sum(-1)
    empty = exp_sum == 0  # unlike a whole row, a shard may hold nothing but -inf
    sums = (
        at_classes(gaps, torch.where(kept, classes, 0)),
        torch.where(empty, -math.inf, torch.where(empty, 1.0, exp_sum).log()),
        product(masses, gaps).sum(-1),
        masses.expand_as(gaps).sum(-1),
        peak.squeeze(-1),
    )
    return torch.where(kept, torch.stack(sums), 0.0)


SHARD_SUMS = declare("shard_sums", _shard_sums_terms)


class Vocabulary(NamedTuple):
    group: Any
    start: int | None


def vocabulary(group: Any, start: int | None) -> Vocabulary | None:
    if group is None:
        if start is not None:
            raise ValueError(f"vocab_start is {start}, but there is no vocab_group")
        return None
    check_group("vocab_group", group)
    return Vocabulary(group, None if start is None else checks.integer("vocab_start", start))


def _digest(settings: Sequence[float], tokens: Sequence[Tensor]) -> Tensor:
    """A checksum of numbers, and of integers per token."""
    count = len(tokens[0])
    factors = torch.arange(1, 2 * count + 1, 2, device=tokens[0].device)
    sums = [(values * factors).sum() for values in tokens]
    return sum(sums[1:], sums[0]) + hash((count, *settings)) % 2**60


def _bounds(shard: Vocabulary, width: int, digest: Tensor) -> tuple[Tensor, Tensor]:
    """Each rank's first class and width. They stay on the device, and so does their check."""
    numbers = (shard.start or 0, width, int(shard.start is not None))
    own = torch.stack([*(digest.new_full((), number) for number in numbers), digest])
    starts, widths, given, digests = gathered(own, shard.group).unbind(1)
    message = "every rank of vocab_group needs the same targets, mask, options and requires_grad"
    reject(digests != digest, ValueError, message)
    starts = torch.where(given != 0, starts, widths.cumsum(0) - widths)
    in_order, order = starts.sort()
    tiles = (in_order == widths[order].cumsum(0) - widths[order]) & (widths > 0)
    message = "vocab_start must place the shards, none empty, side by side from class 0"
    reject(~tiles, ValueError, message)
    return starts, widths


def _locate(labels: Tensor, kept: Tensor, starts: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
    """For each rank and label: its column in that shard, and whether the shard owns it."""
    columns = labels.long() - starts[:, None]
    owners = (columns >= 0) & (columns < widths[:, None]) & kept
    reject(kept & ~owners.any(0), IndexError, "A class index in target is out of bounds")
    return columns, owners


def own_columns(
    shard: Vocabulary, labels: Tensor, kept: Tensor, width: int, settings: Sequence[float]
) -> Tensor:
    """Each kept label's column in this shard, or -1. The ranks check that they agree."""
    labels = torch.where(kept, labels.long(), _DROPPED)
    columns, owners = _locate(labels, kept, *_bounds(shard, width, _digest(settings, [labels])))
    rank = shard.group.rank()
    return torch.where(owners[rank], columns[rank], _DROPPED)


def _product(factor: Tensor, value: Tensor) -> Tensor:
    """The references' `product`, without the launches that only its derivative needs."""
    return torch.where((factor == 0) & value.isinf(), 0.0, factor * value)


class Targets:
    """What the ranks settle before they look at a logit. Tokens lie along one axis."""

    def __init__(
        self,
        shard: Vocabulary,
        loss: Loss,
        others: Sequence[Tensor],
        parameters: Sequence[float],
        mask: Tensor | None,
        width: int,
        dtype: torch.dtype,
        choices: Sequence[int] = (),
    ) -> None:
        """`others` follow the logits, which have `dtype`, in an unsharded call of `loss`. The ranks
        check that they agree, also on the `choices` that decide which exchanges follow.
        """
        target, weight = others[0], others[1] if len(others) > 1 else None
        smoothing, self.z_loss, scale, softcap = parameters[-4:]
        self.parameters = (float(_DROPPED), *parameters[-4:])
        self.unit, self.group, self.rank = softcap or scale, shard.group, shard.group.rank()
        self.mask = None if mask is None else kept_by(mask)
        self.kept = (
            target.new_ones(len(target), dtype=torch.bool) if self.mask is None else self.mask
        )
        settings = (*parameters, len(others), *choices)
        tokens = [self.kept, target] if loss.label_input else [self.kept]
        starts, widths = _bounds(shard, width, _digest(settings, tokens))
        self.starts, self.widths = starts, widths
        share = smoothing / widths.sum().double()
        self.counts = torch.ones_like(self.kept, dtype=torch.float64)
        if loss.label_input:
            self.kept = self.kept & (target.long() != int(parameters[0]))
            columns = self._place_labels(target, weight, starts, widths)
            self.label_mass, self.spread = self.counts * (1 - smoothing), share
            constant = target.new_full((), float(smoothing != 0), dtype=dtype)
            self.masses = constant
            if weight is not None and smoothing != 0:  # the weights' own sum may overflow
                self.masses = weight.to(dtypes.arithmetic(dtype, weight.dtype)) * share
                self.spread = torch.ones_like(share)
        else:
            self.owners = self.kept.new_zeros((len(starts), len(target)))
            columns = torch.zeros_like(self.kept, dtype=torch.int64)
            self.label_mass, self.spread = torch.zeros_like(self.counts), torch.ones_like(share)
            self.masses = self._masses_of(target, weight, smoothing, share, dtype)
        self.columns = torch.where(self.kept, columns, _DROPPED)

    def _place_labels(
        self, target: Tensor, weight: Tensor | None, starts: Tensor, widths: Tensor
    ) -> Tensor:
        """Returns each label's column in this shard, or 0 if another has it."""
        columns, self.owners = _locate(target, self.kept, starts, widths)
        owned = self.owners[self.rank]
        own_columns = torch.where(owned, columns[self.rank], 0)
        if weight is None:
            self.counts = self.kept.double()
        else:
            self.counts = torch.where(owned, weight[own_columns], 0).double()
            dist.all_reduce(self.counts, group=self.group)
        return own_columns

    def _masses_of(
        self,
        target: Tensor,
        weight: Tensor | None,
        smoothing: float,
        share: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:
        if weight is None and smoothing == 0:
            return target
        masses = target.to(dtypes.arithmetic(dtype, target.dtype)) * (1 - smoothing) + share
        return masses if weight is None else torch.where(self.kept[:, None], masses, 0.0) * weight

    def combine(self, own_sums: Tensor, rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The terms of some rows, and their derivatives by this rank's sums."""
        gaps, log_sums, gap_sums, masses, peaks = gathered(own_sums, self.group).double().unbind(1)
        owners, label_mass, peak = self.owners[:, rows], self.label_mass[rows], peaks.amax(0)
        below = (peak - peaks) * self.unit
        log_sum = (log_sums - below).logsumexp(0)
        rises = below + log_sum  # from each shard's largest logit to logsumexp
        terms = _product(label_mass, torch.where(owners, gaps + rises, 0.0).sum(0))
        terms += self.spread * (gap_sums + _product(masses, rises)).sum(0)
        mass = label_mass + self.spread * masses.sum(0)
        if self.z_loss:
            logsumexp = peak * self.unit + log_sum
            terms += self.z_loss * logsumexp.square()
            mass += 2 * self.z_loss * logsumexp
        slopes = (
            torch.where(owners[self.rank], label_mass, 0.0),
            (log_sums[self.rank] - rises[self.rank]).exp() * mass,
            self.spread.expand_as(mass),
            self.spread * rises[self.rank],
            torch.zeros_like(mass),
        )
        return torch.where(self.kept[rows], terms, 0.0), torch.stack(slopes)

    def reduce(self, terms: Tensor, code: int, divisor: Tensor | float | None) -> Tensor:
        return fallback.reduce(terms, code, self.mask, divisor, self.counts)


def terms_of(sums: Tensor, targets: Targets) -> Tensor:
    """From this rank's sums, differentiably. Every rank must have the same upstream gradient."""
    terms, slopes = targets.combine(sums.detach())
    return core.attach(terms, [sums], [slopes], None, 0)


def step(
    call: Call, targets: Targets, per_term: Tensor | float
) -> tuple[Tensor, list[Tensor | None]]:
    """The terms of a call of SHARD_SUMS, and their gradients if each one's upstream is `per_term`.
    The ranks meet between a strip's sums and its gradient."""
    sums = call.tensors[0].new_empty((SHARD_SUMS.outputs, len(targets.kept)), dtype=call.dtype)
    terms, upstream = torch.zeros_like(targets.counts), torch.empty_like(sums)

    def exchange(first: int, count: int) -> None:
        rows = slice(first, first + count)
        terms[rows], slopes = targets.combine(sums[:, rows], rows)
        upstream[:, rows] = slopes * per_term

    head = (call.autocast, call.strip_rows)
    gradients = core.step_across_ranks(
        call.name,
        call.tensors,
        call.biased,
        call.parameters,
        *head,
        call.wanted(),
        sums,
        upstream,
        exchange,
    )
    return terms, gradients


def steps(call: Call, code: int, divisor: Tensor | float | None) -> bool:
    """Whether `reduced_step` can serve."""
    learned = isinstance(divisor, Tensor) and divisor.requires_grad
    return call.wanted() != 0 and code != NONE and not learned


def reduced_step(
    call: Call,
    targets: Targets,
    code: int,
    divisor: Tensor | float | None,
    dtype: torch.dtype,
    per_term: float | None = None,
) -> Tensor:
    """With `per_term`, the gradients await backward at that scale."""
    # A reduction is linear, so this is what it multiplies each kept term by.
    kept = targets.kept.double()
    factor = (targets.reduce(kept, code, divisor) / kept.sum()).nan_to_num(0, torch.inf, -torch.inf)
    terms, gradients = step(call, targets, factor if per_term is None else per_term)
    guess = None if per_term is None else per_term / factor
    return core.attach(
        targets.reduce(terms, code, divisor).to(dtype), call.tensors, gradients, guess, -1
    )


@_disable_dynamo
def cross_entropy(
    shard: Vocabulary,
    loss: Loss,
    inputs: Sequence[Tensor],
    parameters: Sequence[float],
    code: int,
    keywords: Keywords,
    dim: int,
    inplace: bool,
) -> Tensor:
    """Takes what `dispatch.run` would."""
    logits, target = inputs[0].movedim(dim, -1), inputs[1]
    terms, width = logits.shape[:-1], logits.shape[-1]
    checks.floating(loss, inputs)
    dispatch.screen(loss.input_names, inputs, logits)
    dtype = dispatch.result_dtype(loss, inputs, logits, keywords.get("out_dtype"))
    mask, divisor = checks.flat_mask(keywords.get("mask"), terms, logits), keywords.get("divisor")
    if keywords.get("expect_grad") is not None:
        checks.expect_grad(keywords["expect_grad"], logits)
    if divisor is not None:
        checks.divisor(divisor, code)
    if loss.label_input:
        target = target.to(logits.device).reshape(-1)
    else:
        target = target.movedim(dim, -1).reshape(terms.numel(), width)
    others = (target, *(weight.reshape(-1) for weight in inputs[2:]))
    targets = Targets(shard, loss, others, parameters, mask, width, logits.dtype)
    masses = targets.masses.reshape(logits.shape) if targets.masses.dim() == 2 else targets.masses
    tensors = [inputs[0] if dim == -1 else logits, masses, targets.columns.reshape(terms)]
    wide = dtypes.arithmetic(dtype, *(x.dtype for x in inputs))
    call = Call(
        SHARD_SUMS.name, tensors, [], list(targets.parameters), NONE, None, None, wide, None, 0
    )
    if call.wanted() and not inplace and can_use_the_core(call, on_cpu=False):
        if steps(call, code, divisor):
            return reduced_step(call, targets, code, divisor, dtype)
        own, gradients = step(call, targets, 1.0)
        found = core.attach(own.view(terms), tensors, gradients, None, -1).reshape(-1)
    else:
        sums = dispatch.run(
            SHARD_SUMS,
            tuple(tensors),
            targets.parameters,
            NONE,
            {"out_dtype": wide},
            inplace=inplace,
        )
        found = terms_of(sums.reshape(SHARD_SUMS.outputs, -1), targets)
    result = targets.reduce(found, code, divisor)
    return (result.reshape(terms) if code == NONE else result).to(dtype)
