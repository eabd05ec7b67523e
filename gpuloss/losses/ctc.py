"""CTC: connectionist temporal classification, whose alignments have one class per frame."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from gpuloss._runtime import checks, dtypes, fallback, lattices
from gpuloss._runtime.dispatch import run, runs_as_it_is
from gpuloss._runtime.keywords import Keywords, Step, Unpack
from gpuloss._runtime.loss import MEAN, NONE, declare
from gpuloss._runtime.modules import DropIn
from gpuloss._runtime.public import public
from gpuloss._runtime.transcripts import Lengths, fitted

__all__ = ["CTCLoss", "ctc_loss"]

# On the CPU, from so many elements on, the threads of torch's op repay the ops around it.
_FEWEST_FOR_TORCH = 2**16


def _reference(
    inputs: Sequence[Tensor],
    kept: Tensor | None,
    code: int,
    divisor: Tensor | float | None,
    *parameters: float,
    longest: int | None = None,
    add_up: Callable[[Tensor, lattices.Transcripts], Tensor] = lattices.sum_over_frames,
) -> Tensor:
    (input, *given), (blank, from_logits, zero_infinity) = inputs, parameters
    frames, room = input.shape[0], given[0].shape[-1]
    columns = 1 + (min(frames, room) if longest is None else longest)
    spelt = lattices.transcripts(given, kept, (frames, columns, input.shape[2]), int(blank), room)
    logs = torch.where(spelt.has_frames(frames).T[..., None], input, 0)
    logs = logs.log_softmax(2) if from_logits else logs
    classes = pad(spelt.labels, (1, 0), value=int(blank)).expand(frames, -1, -1)
    terms = add_up(lattices.floored(logs.gather(2, classes)), spelt)
    total = lattices.total_probability(logs)
    terms = lattices.with_infinities(terms + total, bool(zero_infinity))
    terms = terms / spelt.lengths.clamp_min(1) if code == MEAN else terms
    return fallback.reduce(terms, code, kept, divisor).to(input.dtype)


def _by_torch(
    code: int, parameters: Sequence[float], input: Tensor, *rest: Tensor
) -> Tensor | None:
    """torch's op on the labels' columns alone. On its own, it would read past the classes for a bad
    label, make NaN of a class that is ruled out, and lose the digits of a long input."""
    if not runs_as_it_is(input) or input.numel() == 0 or input.is_mps:
        return None
    inputs = (input.to(dtypes.arithmetic(input.dtype)), *rest)
    longest = min(max(int(rest[2].max()), 0), rest[0].shape[-1])
    add_up = lattices.sum_over_frames_by_torch
    return _reference(inputs, None, code, None, *parameters, longest=longest, add_up=add_up)


CTC = declare(
    "ctc",
    _reference,
    result_dtype=dtypes.first_at_least_float32,
    torch_op=_by_torch,
    floating=(0,),
)


@public
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    from_logits: bool = False,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """torch's connectionist temporal classification loss, fused.

    `log_probs` is [T, B, C], or [T, C] for one sequence. `targets` is [B, S] with padding, or all
    of them end to end. The lengths are tensors or lists, on the host or on the GPU. "mean" first
    divides each term by its target's length. `zero_infinity` makes an infinite term and its
    gradient 0.

    With `from_logits` it takes the log-softmax itself, and never stores that. Otherwise the
    gradient is torch's: each class's probability, minus its posterior.
    """
    code = checks.reduction(reduction)
    checks.tensors(CTC, log_probs, targets)
    if log_probs.dim() not in (2, 3) or targets.dim() not in (1, 2):
        raise RuntimeError(
            f"log_probs must be [T, B, C] or [T, C], and targets [B, S] or a vector, but they have "
            f"shapes {list(log_probs.shape)} and {list(targets.shape)}"
        )
    is_batched = log_probs.dim() == 3
    input = log_probs if is_batched else log_probs.unsqueeze(1)
    frames, count, classes = input.shape
    blank = checks.integer("blank", blank)
    if not 0 <= blank < classes:
        raise RuntimeError(f"blank must be in label range, 0 to {classes - 1}, but is {blank}")
    given, sizes = (targets, input_lengths, target_lengths), (count, frames, targets.shape[-1])
    rest = fitted(CTC.input_names[1:], given, input, sizes, keywords.get("mask") is not None)
    parameters = (blank * 1.0, 1.0 if from_logits else 0.0, 1.0 if zero_infinity else 0.0)
    # Where torch's op cannot serve, the host engine is faster than a loop of torch ops.
    has_more = any(keywords.get(name) is not None for name in ("mask", "divisor", "out_dtype"))
    on_cpu = has_more or not input.is_cpu or not runs_as_it_is(input)
    on_cpu = on_cpu or input.numel() < _FEWEST_FOR_TORCH
    loss = run(CTC, (input, *rest), parameters, code, keywords, on_cpu=on_cpu)
    return loss if is_batched or code != NONE else loss.squeeze(0)


class CTCLoss(DropIn, nn.CTCLoss):
    """torch's class, fused. See `gpuloss.functional.ctc_loss`."""

    from_logits: bool = False

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        from_logits: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(blank, reduction, zero_infinity)
        self.from_logits, self.out_dtype = from_logits, out_dtype

    def forward(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        **step: Unpack[Step],
    ) -> Tensor:
        return ctc_loss(
            log_probs,
            targets,
            input_lengths,
            target_lengths,
            self.blank,
            self.reduction,
            self.zero_infinity,
            from_logits=self.from_logits,
            out_dtype=self.out_dtype,
            **step,
        )
