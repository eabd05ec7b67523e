"""A batch that is divided among ranks: each rank's anchors meet all ranks' rows.

Every rank returns the whole batch's loss, and backward gives the gradient of the sum of these. DDP
then averages the parameters' gradients, which leaves those of one process.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuloss._distributed.ranks import check_group, gathered, summed
from gpuloss._runtime import checks, dtypes, pairs
from gpuloss._runtime.loss import NONE, SUM, Loss
from gpuloss._runtime.pairs import Reduction, comparable


class _AllRows(torch.autograd.Function):
    """This rank's rows come first, so that an anchor's own column stays on the diagonal."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, sizes: list[int], group: Any) -> Tensor:
        rank = group.rank()
        ctx.group, ctx.start, ctx.count = group, sum(sizes[:rank]), sizes[rank]
        padding = own.new_zeros((max(sizes) - len(own), *own.shape[1:]))
        every = gathered(torch.cat([own, padding]), group)
        parts = [rows[:size] for rows, size in zip(every, sizes, strict=True)]
        return torch.cat(parts[rank:] + parts[:rank])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        by_rank = upstream.to(dtypes.arithmetic(upstream.dtype)).roll(ctx.start, 0)
        own = summed(by_rank, ctx.group).narrow(0, ctx.start, ctx.count)
        return own.to(upstream.dtype, copy=True), None, None


class Batch:
    """The ranks exchange their sizes on the host, so making one waits for the GPU."""

    def __init__(self, group: Any, inputs: Sequence[Tensor], settings: Sequence[object]) -> None:
        """The first of `inputs` is what `gather` will take. The ranks check that they agree on the
        rest of what decides the loss, and which exchanges follow. Of a tensor among the
        `settings`, the value is not read.
        """
        check_group("batch_group", group)
        if torch._C._are_functorch_transforms_active():
            raise RuntimeError("torch.func cannot transform a loss with batch_group")
        self.group = group
        recording = torch.is_grad_enabled()
        traits = [
            *(None if isinstance(value, Tensor) else str(value) for value in settings),
            *(
                (x.dtype, x.requires_grad and recording, x.shape[1:])
                for x in inputs
                if x.dim() != 1
            ),
            *(x.dtype if x.is_floating_point() else None for x in inputs if x.dim() == 1),
        ]
        digest = zlib.crc32(str(traits).encode())
        own = torch.tensor([len(inputs[0]), digest], device=inputs[0].device)
        self.sizes, digests = gathered(own, group).T.tolist()
        if len(set(digests)) > 1:
            raise ValueError(
                "every rank of batch_group needs the same loss and options, and inputs with the "
                "same width, dtype and requires_grad"
            )

    def gather(self, own: Tensor) -> Tensor:
        every: Tensor = _AllRows.apply(own, self.sizes, self.group)
        return every

    def run(
        self,
        loss: Loss,
        inputs: dict[str, Tensor],
        parameters: tuple[float, ...],
        reduction: Reduction,
        count: Callable[[], Tensor] | None = None,
        gap: str | None = None,
    ) -> Tensor:
        """`inputs` are gathered. `count` gives what each anchor counts in a mean, if not 1."""
        code, mask, divisor, _ = reduction
        if code == NONE:
            return pairs.run(loss, inputs, parameters, reduction, gap)
        if divisor is not None:
            checks.divisor(divisor, code)
        dtype, wide = pairs.result_dtype(loss, inputs, reduction)
        own_sum = pairs.run(loss, inputs, parameters, Reduction(SUM, mask, None, wide), gap)
        anchors = next(iter(inputs.values()))
        counts = anchors.new_ones(len(anchors), dtype=torch.bool) if count is None else count()
        own_count = (counts if mask is None else counts * (mask != 0)).sum()
        return self._reduce(own_sum, own_count, code, divisor).to(dtype)

    def _reduce(
        self, own_sum: Tensor, own_count: Tensor, code: int, divisor: Tensor | float | None
    ) -> Tensor:
        own = torch.stack([own_sum.double(), own_count.double()])
        both = summed(own, self.group)
        total, count = both[0], both[1].detach()
        if code == SUM:
            return total
        denominator = count if divisor is None else divisor + torch.zeros_like(count)
        return total / torch.where(count == 0, 1.0, denominator)


def count_matches(labels: Tensor, gallery_labels: Tensor) -> Tensor:
    """How many of the gallery's labels equal each label, in memory that is linear."""
    labels, gallery_labels = comparable(labels, gallery_labels)
    numbers = gallery_labels == gallery_labels
    if gallery_labels.is_floating_point():  # a search cannot pass a NaN
        gallery_labels = torch.where(numbers, gallery_labels, torch.inf)
    ordered, labels = gallery_labels.sort().values, labels.contiguous()
    end = torch.searchsorted(ordered, labels, right=True).minimum(numbers.sum())
    return (end - torch.searchsorted(ordered, labels)).clamp_min(0) * (labels == labels)
