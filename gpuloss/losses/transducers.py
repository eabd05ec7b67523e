"""RNN-T: the transducer loss, of logits or of a joint network."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuloss._runtime import checks, dtypes, fallback, lattices
from gpuloss._runtime.backend import UnsupportedError
from gpuloss._runtime.dispatch import is_exporting, run
from gpuloss._runtime.heads.call import Head, whole_logits
from gpuloss._runtime.heads.dispatch import autocast_dtype, checked_head
from gpuloss._runtime.keywords import Keywords, Step, Unpack
from gpuloss._runtime.loss import declare
from gpuloss._runtime.modules import OwnLoss
from gpuloss._runtime.public import public
from gpuloss._runtime.transcripts import Lengths, fitted

__all__ = ["LinearRNNTLoss", "RNNTLoss", "linear_rnnt_loss", "rnnt_loss"]

_ACTIVATIONS = ("tanh", "relu")
_STEEPEST_FASTEMIT = 1000.0  # float16 must hold the slopes


def _nodes(
    given: Sequence[Tensor], kept: Tensor | None, sizes: tuple[int, int, int], blank: float
) -> tuple[lattices.Transcripts, Tensor]:
    """The transcripts, and which nodes of [B, T, U + 1, 1] are no padding."""
    room = min(given[0].shape[1], sizes[1] - 1)
    spelt = lattices.transcripts(given, kept, sizes, int(blank), room)
    has_column = spelt.columns() <= spelt.lengths[:, None]
    return spelt, (spelt.has_frames(sizes[0])[:, :, None] & has_column[:, None])[..., None]


def _terms(logits: Tensor, spelt: lattices.Transcripts, *parameters: float) -> Tensor:
    blank, clamp, fastemit, from_logits = parameters
    clamps = clamp > 0
    if clamps and is_exporting():
        raise UnsupportedError("torch.export would lose a clamp that runs in torch ops")
    logits, zeros = lattices.ClampsSlopes.apply(logits, clamp) if clamps else (logits, 0)  # type: ignore[no-untyped-call,unused-ignore]
    classes = torch.stack([torch.full_like(spelt.labels, int(blank)), spelt.labels], -1)
    logs = logits.log_softmax(3) if from_logits else logits
    logs = lattices.floored(logs.gather(3, classes[:, None].expand(-1, logs.shape[1], -1, -1)))
    logs = torch.cat([logs[..., :1], logs[..., 1:] + fastemit * (logs - logs.detach())[..., 1:]], 3)
    return lattices.with_infinities(lattices.sum_over_nodes(logs, spelt), False) + zeros


def _of_logits(
    inputs: Sequence[Tensor],
    kept: Tensor | None,
    code: int,
    divisor: Tensor | float | None,
    *parameters: float,
) -> Tensor:
    logits, (_, frames, columns, classes) = inputs[0], inputs[0].shape
    spelt, exists = _nodes(inputs[1:], kept, (frames, columns, classes), parameters[0])
    terms = _terms(torch.where(exists, logits, 0), spelt, *parameters)
    return fallback.reduce(terms, code, kept, divisor)


def _of_joint(
    inputs: Sequence[Tensor],
    kept: Tensor | None,
    code: int,
    divisor: Tensor | float | None,
    *parameters: float,
) -> Tensor:
    encoded, (predicted, weight, *bias) = inputs[0], inputs[4:]
    sizes = (encoded.shape[1], predicted.shape[1], weight.shape[0])
    spelt, exists = _nodes(inputs[1:4], kept, sizes, parameters[0])
    sums = torch.where(exists, encoded[:, :, None] + predicted[:, None], 0)
    hidden = (sums.relu() if parameters[3] else sums.tanh()).to(weight.dtype)
    autocast = weight.dtype if autocast_dtype(encoded) else None
    logits = whole_logits(Head(hidden, weight, None), autocast, None).to(encoded.dtype)
    logits = torch.where(exists, logits + bias[0] if bias else logits, 0)
    return fallback.reduce(_terms(logits, spelt, *parameters[:3], 1.0), code, kept, divisor)


RNNT = declare("rnnt", _of_logits, result_dtype=dtypes.first_at_least_float32, floating=(0,))
LINEAR_RNNT = declare("linear_rnnt", _of_joint, floating=(0, 4))


def _transcripts(
    given: tuple[Tensor, Lengths, Lengths], lead: Tensor, columns: int, keywords: Keywords
) -> tuple[Tensor, ...]:
    targets = checks.require_tensor("targets", given[0])
    if targets.dim() != 2:
        raise RuntimeError(f"targets must be [B, U], but has shape {list(targets.shape)}")
    if targets.is_floating_point():
        raise RuntimeError(f"targets must be integral, not {targets.dtype}")
    if columns == 0:
        raise RuntimeError("a target of U labels needs U + 1 predictions, but there are none")
    sizes = (lead.shape[0], lead.shape[1], min(targets.shape[1], columns - 1))
    return fitted(RNNT.input_names[1:], given, lead, sizes, keywords.get("mask") is not None)


def _parameters(classes: int, blank: int, clamp: float, fastemit: float) -> tuple[float, ...]:
    blank = checks.integer("blank", blank)
    if not -classes <= blank < classes:
        raise RuntimeError(f"blank must be from {-classes} to {classes - 1}, but is {blank}")
    clamp, fastemit = checks.number("clamp", clamp), checks.number("fastemit", fastemit)
    if not 0 <= fastemit <= _STEEPEST_FASTEMIT:
        raise ValueError(f"fastemit must be from 0 to {_STEEPEST_FASTEMIT:g}, but is {fastemit}")
    return (blank + classes if blank < 0 else blank) * 1.0, clamp if clamp > 0 else 0.0, fastemit


@public
def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    *,
    fastemit: float = 0.0,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """torchaudio's transducer loss, of `logits` [B, T, U + 1, C] and `targets` [B, U].

    There is a term per sequence. The lengths are tensors or lists, on the host or on the GPU. A
    negative `blank` counts from the last class. Without `fused_log_softmax`, `logits` holds
    log-probabilities.

    A positive `clamp` bounds each element of a sequence's gradient, before its upstream gradient.
    `fastemit` scales the gradient of the labels' log-probabilities by 1 + fastemit, and leaves the
    value as it is.
    """
    code = checks.reduction(reduction)
    if checks.require_tensor("logits", logits).dim() != 4:
        raise RuntimeError(f"logits must be [B, T, U + 1, C], but has shape {list(logits.shape)}")
    own = _parameters(logits.shape[3], blank, clamp, fastemit)
    rest = _transcripts((targets, logit_lengths, target_lengths), logits, logits.shape[2], keywords)
    parameters = (*own, 1.0 if fused_log_softmax else 0.0)
    return run(RNNT, (logits, *rest), parameters, code, keywords, on_cpu=True)


@public
def linear_rnnt_loss(
    encoded: Tensor,
    predicted: Tensor,
    linear_weight: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    *,
    linear_bias: Tensor | None = None,
    activation: str = "tanh",
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fastemit: float = 0.0,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`rnnt_loss` of linear(activation(encoded[:, :, None] + predicted[:, None]), linear_weight,
    linear_bias), without holding those logits.

    `encoded` is [B, T, H], `predicted` [B, U + 1, H] and `linear_weight` [C, H]. `activation` is
    "tanh" or "relu". The products have the inputs' dtype or autocast's, and the logits at least
    float32.
    """
    code = checks.reduction(reduction)
    names = ("encoded", "linear_weight", "linear_bias")
    head = checked_head(names, encoded, linear_weight, linear_bias)
    first, second = encoded.shape, checks.require_tensor("predicted", predicted).shape
    if not (len(first) == len(second) == 3 and first[0] == second[0] and first[2] == second[2]):
        raise RuntimeError(
            f"encoded and predicted must be [B, T, H] and [B, U + 1, H], but have shapes "
            f"{list(first)} and {list(second)}"
        )
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {_ACTIVATIONS}, not {activation!r}")
    own = _parameters(linear_weight.shape[0], blank, clamp, fastemit)
    rest = _transcripts((targets, logit_lengths, target_lengths), encoded, second[1], keywords)
    widest = encoded if encoded.dtype.itemsize >= predicted.dtype.itemsize else predicted
    dtype = head._replace(input=widest).dtype(autocast_dtype(encoded))
    bias = () if linear_bias is None else (linear_bias.to(dtypes.arithmetic(dtype)),)
    inputs = (encoded, *rest, predicted, linear_weight.to(dtype), *bias)
    parameters = (*own, 1.0 if activation == "relu" else 0.0)
    return run(LINEAR_RNNT, inputs, parameters, code, keywords, on_cpu=True)


class _TransducerLoss(OwnLoss):
    def __init__(
        self,
        blank: int,
        clamp: float,
        reduction: str,
        fastemit: float,
        out_dtype: torch.dtype | None,
    ) -> None:
        super().__init__(reduction=reduction, out_dtype=out_dtype)
        self.blank, self.clamp, self.fastemit = blank, clamp, fastemit

    def settings(self) -> dict[str, Any]:
        own = {"blank": self.blank, "clamp": self.clamp, "fastemit": self.fastemit}
        return {**super().settings(), **own}


class RNNTLoss(_TransducerLoss):
    """torchaudio's class, fused. See `gpuloss.functional.rnnt_loss`."""

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
        *,
        fastemit: float = 0.0,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(blank, clamp, reduction, fastemit, out_dtype)
        self.fused_log_softmax = fused_log_softmax

    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        logit_lengths: Lengths,
        target_lengths: Lengths,
        **step: Unpack[Step],
    ) -> Tensor:
        inputs = (logits, targets, logit_lengths, target_lengths)
        return rnnt_loss(
            *inputs, fused_log_softmax=self.fused_log_softmax, **self.settings(), **step
        )


class LinearRNNTLoss(_TransducerLoss):
    """RNN-T with its joint network. See `gpuloss.functional.linear_rnnt_loss`.

    The linear layer stays the model's, which needs it to decode.
    """

    def __init__(
        self,
        *,
        activation: str = "tanh",
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fastemit: float = 0.0,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(blank, clamp, reduction, fastemit, out_dtype)
        self.activation = activation

    def forward(
        self,
        encoded: Tensor,
        predicted: Tensor,
        linear_weight: Tensor,
        targets: Tensor,
        logit_lengths: Lengths,
        target_lengths: Lengths,
        *,
        linear_bias: Tensor | None = None,
        **step: Unpack[Step],
    ) -> Tensor:
        inputs = (encoded, predicted, linear_weight, targets, logit_lengths, target_lengths)
        return linear_rnnt_loss(
            *inputs, linear_bias=linear_bias, activation=self.activation, **self.settings(), **step
        )
