"""Cross-entropy over classes that are divided among ranks.

Each rank reduces its logits to five numbers per token, "shard_sums" in gpuloss.h. All ranks gather
them, and find the same terms.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo

from gpuloss import _checks, _dispatch, _dtypes, _fallback
from gpuloss._ranks import check_group, gathered
from gpuloss._table import CROSS_ENTROPY, NONE, SHARD_SUMS, Loss
from gpuloss.reference.common import kept_by, reject

_DROPPED = -1


class Vocabulary(NamedTuple):
    group: Any
    start: int | None


def vocabulary(group: Any, start: int | None) -> Vocabulary | None:
    if group is None:
        if start is not None:
            raise ValueError(f"vocab_start is {start}, but there is no vocab_group")
        return None
    check_group("vocab_group", group)
    return Vocabulary(group, None if start is None else _checks.integer("vocab_start", start))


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
        tokens = [self.kept, target] if loss is CROSS_ENTROPY else [self.kept]
        starts, widths = _bounds(shard, width, _digest(settings, tokens))
        share = smoothing / widths.sum().double()
        self.counts = torch.ones_like(self.kept, dtype=torch.float64)
        if loss is CROSS_ENTROPY:
            self.kept = self.kept & (target.long() != int(parameters[0]))
            columns = self._place_labels(target, weight, starts, widths)
            self.label_mass, self.spread = self.counts * (1 - smoothing), share
            constant = target.new_full((), float(smoothing != 0), dtype=dtype)
            self.masses = constant
            if weight is not None and smoothing != 0:  # the weights' own sum may overflow
                self.masses = weight.to(_dtypes.arithmetic(dtype, weight.dtype)) * share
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
        columns = target.long() - starts[:, None]
        self.owners = (columns >= 0) & (columns < widths[:, None]) & self.kept
        reject(
            self.kept & ~self.owners.any(0), IndexError, "A class index in target is out of bounds"
        )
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
        masses = target.to(_dtypes.arithmetic(dtype, target.dtype)) * (1 - smoothing) + share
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
        return _fallback.reduce(terms, code, self.mask, divisor, self.counts)


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "A loss with vocab_group has no second derivative, so create_graph must be False"
        )


class Terms(torch.autograd.Function):
    """From this rank's sums to the terms. Every rank must have the same upstream gradient."""

    @staticmethod
    def forward(ctx: Any, sums: Tensor, targets: Targets) -> Tensor:
        terms, slopes = targets.combine(sums)
        ctx.save_for_backward(slopes)
        return terms

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        return ctx.saved_tensors[0] * upstream, None


@_disable_dynamo
def cross_entropy(
    shard: Vocabulary,
    loss: Loss,
    inputs: Sequence[Tensor],
    parameters: Sequence[float],
    code: int,
    mask: Tensor | None,
    divisor: Tensor | float | None,
    out_dtype: torch.dtype | None,
    dim: int,
    inplace: bool,
) -> Tensor:
    """Takes what `_dispatch.run` would."""
    logits, target = inputs[0].movedim(dim, -1), inputs[1]
    terms, width = logits.shape[:-1], logits.shape[-1]
    _checks.floating(loss, inputs)
    _dispatch.screen(loss.input_names, inputs, logits)
    dtype = _dispatch.result_dtype(loss, inputs, logits, out_dtype)
    mask = _checks.flat_mask(mask, terms, logits)
    if divisor is not None:
        _checks.divisor(divisor, code)
    if loss is CROSS_ENTROPY:
        target = target.to(logits.device).reshape(-1)
    else:
        target = target.movedim(dim, -1).reshape(terms.numel(), width)
    others = (target, *(weight.reshape(-1) for weight in inputs[2:]))
    targets = Targets(shard, loss, others, parameters, mask, width, logits.dtype)
    masses = targets.masses.reshape(logits.shape) if targets.masses.dim() == 2 else targets.masses
    sums = _dispatch.run(
        SHARD_SUMS,
        (inputs[0] if dim == -1 else logits, masses, targets.columns.reshape(terms)),
        targets.parameters,
        NONE,
        None,
        None,
        _dtypes.arithmetic(dtype, *(x.dtype for x in inputs)),
        inplace=inplace,
    )
    result = targets.reduce(
        Terms.apply(sums.reshape(SHARD_SUMS.outputs, -1), targets), code, divisor
    )
    return (result.reshape(terms) if code == NONE else result).to(dtype)
