"""The lattice engine in torch ops. It sums logarithms, in float64 so that long inputs keep their
digits."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpuloss._runtime.dispatch import runs_as_it_is
from gpuloss._runtime.formulas import reject, widened
from gpuloss._runtime.loss import NONE

# As the core says them.
BAD_INPUT_LENGTH = "an input length is negative, or past the input's frames"
BAD_TARGET_LENGTH = "a target length is negative, or past its tensor"
BAD_TOTAL_LENGTH = "the target lengths do not add up to the size of targets"


class Transcripts(NamedTuple):
    """Checked, with the blank for padding. A dropped sequence has no frames and no labels."""

    labels: Tensor  # [B, columns], whose last is always padding
    frames: Tensor
    lengths: Tensor

    def has_frames(self, count: int) -> Tensor:
        return torch.arange(count, device=self.frames.device) < self.frames[:, None]

    def columns(self) -> Tensor:
        return torch.arange(self.labels.shape[1], device=self.labels.device)


def transcripts(
    given: Sequence[Tensor],
    kept: Tensor | None,
    sizes: tuple[int, int, int],
    blank: int,
    most_labels: int,
) -> Transcripts:
    """`given` is the targets and both lengths, and `sizes` the frames, columns and classes."""
    targets, frames, lengths = (x.long() for x in given)
    columns = torch.arange(sizes[1], device=targets.device)
    if targets.dim() == 1:
        reject((lengths < 0) | (lengths > most_labels), RuntimeError, BAD_TARGET_LENGTH)
        reject(lengths.sum() != targets.shape[0], RuntimeError, BAD_TOTAL_LENGTH)
        places = (lengths.cumsum(0) - lengths)[:, None] + columns
        targets = pad(targets, (0, 1))[places.clamp(0, targets.shape[0])]
    else:
        targets = pad(targets, (0, sizes[1]))[:, : sizes[1]]
    if kept is not None:
        frames, lengths = torch.where(kept, frames, 0), torch.where(kept, lengths, 0)
    reject((frames < 0) | (frames > sizes[0]), RuntimeError, BAD_INPUT_LENGTH)
    reject((lengths < 0) | (lengths > most_labels), RuntimeError, BAD_TARGET_LENGTH)
    counted = columns < lengths[:, None]
    strays = (targets < 0) | (targets >= sizes[2])
    reject(counted & strays, RuntimeError, "a label in targets is out of bounds")
    reject(counted & (targets == blank), RuntimeError, "a label in targets is the blank")
    return Transcripts(torch.where(counted, targets, blank), frames, lengths)


def _floor(logs: Tensor) -> float:
    """It stands for -inf, which would make NaN of the derivatives. Sums of it stay finite."""
    return -1e200 if logs.dtype == torch.float64 else -1e29


def floored(logs: Tensor) -> Tensor:
    """As in the core, one whose exponent of 2 overflows counts as -inf."""
    (wide,) = widened(logs)
    vanishes = logs < torch.finfo(logs.dtype).min * math.log(2)
    return wide.masked_fill(vanishes, -torch.inf).clamp_min(_floor(wide))


def _either(first: Tensor, second: Tensor) -> Tensor:
    """logaddexp, with a second derivative that stays finite."""
    larger = torch.maximum(first, second).detach()
    return larger + ((first - larger).exp() + (second - larger).exp()).log()


def _from_the_left(states: Tensor) -> Tensor:
    return pad(states[:, :-1], (1, 0), value=_floor(states))


def _start(logs: Tensor, spelt: Transcripts) -> Tensor:
    """It depends on `logs` even if there are no frames."""
    start = (spelt.columns() > 0).to(logs.dtype) * _floor(logs) + logs[:0].sum()
    return start.expand(spelt.labels.shape)


def _at_the_end(states: Tensor, spelt: Transcripts) -> Tensor:
    """A target that has too few columns has too few frames too."""
    last = states.shape[1] - 1
    found = states.gather(1, spelt.lengths.clamp(0, last)[:, None]).squeeze(1)
    return -torch.where(spelt.lengths > last, found + _floor(found), found)


def _differs(spelt: Transcripts) -> Tensor:
    return pad(spelt.labels[:, 1:] != spelt.labels[:, :-1], (1, 0), value=True)


def sum_over_frames(logs: Tensor, spelt: Transcripts) -> Tensor:
    """`logs` is [T, B, 1 + columns], with the blank's first."""
    blank = _start(logs, spelt)
    label, skips = torch.full_like(blank, _floor(logs)), _differs(spelt)
    for frame, own in enumerate(logs.unbind(0)):
        to_blank = _either(blank, _from_the_left(label))
        to_label = _either(label, torch.where(skips, to_blank, blank))
        is_live = (frame < spelt.frames)[:, None]
        blank = torch.where(is_live, to_blank + own[:, :1], blank)
        label = torch.where(is_live, to_label + own[:, 1:], label)
    return _at_the_end(_either(blank, _from_the_left(label)), spelt)


def sum_over_frames_by_torch(logs: Tensor, spelt: Transcripts) -> Tensor:
    """The same by torch's op, which is faster and has no second derivative."""
    classes = torch.where(_differs(spelt), spelt.columns() + 1, 0).cummax(1).values
    terms = torch.ctc_loss(logs, classes, spelt.frames, spelt.lengths, 0, NONE)
    blocked = terms >= -_floor(logs) / 2
    if blocked.any():  # it would make NaN of their gradient, whatever the upstream one
        logs, lengths = torch.where(blocked[:, None], 0, logs), spelt.lengths * ~blocked
        terms = torch.ctc_loss(logs, classes, spelt.frames, lengths, 0, NONE)
        terms = torch.where(blocked, terms - _floor(logs), terms)
    return terms - total_probability(logs)


def total_probability(logs: Tensor) -> Tensor | int:
    """Zero, with the gradient of each sequence's sum over [T, B, C]. torch's CTC adds that."""
    if runs_as_it_is(logs) and not logs.requires_grad:
        return 0
    total = logs.exp().sum((0, 2))
    return (total - total.detach()).nan_to_num()


def sum_over_nodes(logs: Tensor, spelt: Transcripts) -> Tensor:
    """`logs` is a transducer's [B, T, columns, 2], for the blank and the label."""
    count, columns = logs.shape[1], spelt.columns()
    frames = torch.arange(count + logs.shape[2] - 1, device=logs.device)[:, None] - columns
    padded = pad(logs, (0, 0, 0, 0, 0, 1))
    diagonals = padded[:, frames.clamp(0, count), columns]
    exists = (frames >= 0) & (frames < spelt.frames[:, None, None])
    diagonals = torch.where(exists[..., None], diagonals, _floor(logs))
    states = _start(logs, spelt)
    for step, own in enumerate(diagonals.unbind(1)):
        moved = _either(states + own[..., 0], _from_the_left(states + own[..., 1]))
        states = torch.where((step < spelt.frames + spelt.lengths)[:, None], moved, states)
    return _at_the_end(states, spelt)


def with_infinities(terms: Tensor, zero_infinity: bool) -> Tensor:
    """An infinite term's gradient is NaN, unless its upstream gradient is 0."""
    blocked = terms >= -_floor(terms) / 2
    if zero_infinity:
        return torch.where(blocked, 0, terms)
    # This is 0, but on the way back it takes an infinity from itself.
    own, largest = torch.where(blocked, terms, 0), torch.finfo(terms.dtype).max
    return torch.where(blocked, torch.inf, terms) + (own - own) * largest * largest


class ClampsSlopes(torch.autograd.Function):
    """Returns the logits, and zeros to add to the terms, which tell their upstream gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(logits: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        return logits.view_as(logits), logits.new_zeros(logits.shape[0])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Any) -> None:
        ctx.bound = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, upstream: Tensor) -> tuple[Tensor, None]:
        bound = upstream.abs()[:, None, None, None] * min(
            ctx.bound, torch.finfo(upstream.dtype).max
        )
        return gradient.clamp(-bound, bound), None
