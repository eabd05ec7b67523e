"""Inputs and peers of CTC and RNN-T.

A shape is sequences, frames, labels, classes and any features. No sequence has padding, which
gpuloss would skip.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor

from gpuloss import functional as G

Shape = tuple[int, ...]


def _transcripts(dtype: torch.dtype) -> tuple[Callable[[Shape], Tensor], ...]:
    """The labels are neither the first class nor the last, so either may be the blank."""
    return (
        lambda shape: torch.randint(1, shape[3] - 1, shape[:3:2], dtype=dtype, device="cuda"),
        lambda shape: torch.full(shape[:1], shape[1], dtype=dtype, device="cuda"),
        lambda shape: torch.full(shape[:1], shape[2], dtype=dtype, device="cuda"),
    )


def _frames(shape: Shape) -> Tensor:
    return torch.randn(shape[1], shape[0], shape[3], device="cuda")


def log_probs(shape: Shape) -> Tensor:
    return _frames(shape).log_softmax(2)


OF_CTC = (_frames, *_transcripts(torch.int64))
OF_RNNT = (
    lambda shape: torch.randn(*shape[:2], shape[2] + 1, shape[3], device="cuda"),
    *_transcripts(torch.int32),
)
OF_JOINT = (
    lambda shape: torch.randn(*shape[:2], shape[4], device="cuda"),
    lambda shape: torch.randn(shape[0], shape[2] + 1, shape[4], device="cuda"),
    lambda shape: torch.randn(shape[3:], device="cuda") / shape[4] ** 0.5,
    lambda shape: torch.randn(shape[3], device="cuda"),
    *_transcripts(torch.int32),
)


def ctc(logits: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
    return F.ctc_loss(logits.log_softmax(2, dtype=torch.float32), targets, frames, lengths)


def rnnt(logits: Tensor, *transcripts: Tensor) -> Tensor:
    """torchaudio has no bfloat16."""
    loss: Tensor = torchaudio.functional.rnnt_loss(logits.float(), *transcripts)
    return loss


def linear_rnnt(
    encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor, *transcripts: Tensor
) -> Tensor:
    return rnnt(
        F.linear((encoded[:, :, None] + predicted[:, None]).tanh(), weight, bias), *transcripts
    )


def fused_linear_rnnt(
    encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor, *transcripts: Tensor
) -> Tensor:
    return G.linear_rnnt_loss(encoded, predicted, weight, *transcripts, linear_bias=bias)
