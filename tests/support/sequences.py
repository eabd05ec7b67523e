"""The losses of sequences: random batches, and plain float64 versions to judge them by."""

from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, groupby, product

import pytest
import torch
import torch.nn.functional as F

from gpuloss import functional as G

SHAPE = (4, 13, 5, 7)  # sequences, frames, labels and classes
FEATURES = 6


def reduced(terms, reduction, mask=None, divisor=None):
    terms = terms if mask is None else torch.where(mask, terms, 0)
    if reduction != "mean":
        return terms.sum() if reduction == "sum" else terms
    return terms.sum() / (divisor or (len(terms) if mask is None else mask.sum()))


def torchs_ctc(x, *transcripts, from_logits=False, blank=0, reduction="mean", **shared):
    logs = (x.log_softmax(2) if from_logits else x).cpu()
    terms = F.ctc_loss(logs, *(each.cpu() for each in transcripts), blank, "none").to(x.device)
    per_label = terms / transcripts[2].clamp_min(1) if reduction == "mean" else terms
    return reduced(per_label, reduction, **shared)


def one_transducer(logs, labels, blank, fastemit):
    """Column by column, where the frames that a path waits through are a running sum."""
    arrived = torch.full_like(logs[:, 0, 0], -1e4 * len(logs))
    arrived[0] = 0
    for column in range(len(labels) + 1):
        waited = F.pad(logs[:-1, column, blank].cumsum(0), (1, 0))
        reached = (arrived - waited).logcumsumexp(0) + waited
        if column < len(labels):
            label = logs[:, column, labels[column]]
            arrived = reached + label + fastemit * (label - label.detach())
    return -(reached[-1] + logs[-1, -1, blank])


def plain_rnnt(
    x, *transcripts, blank=-1, fused_log_softmax=True, fastemit=0.0, reduction="mean", **shared
):
    logs = (x.log_softmax(3) if fused_log_softmax else x).cpu()
    terms = [
        one_transducer(own[:frames, : length + 1], labels[:length], blank, fastemit)
        for own, labels, frames, length in zip(
            logs, *(t.tolist() for t in transcripts), strict=True
        )
    ]
    return reduced(torch.stack(terms).to(x.device), reduction, **shared)


def plain_joint(encoded, predicted, weight, bias, *transcripts, activation="tanh", **keywords):
    hidden = getattr(torch, activation)(encoded[:, :, None] + predicted[:, None])
    logits = F.linear(hidden, weight, bias)
    wide = torch.promote_types(logits.dtype, torch.float32)
    return plain_rnnt(logits.to(wide), *transcripts, **keywords)


def fused_joint(encoded, predicted, weight, bias, *transcripts, **keywords):
    return G.linear_rnnt_loss(
        encoded, predicted, weight, *transcripts, linear_bias=bias, **keywords
    )


def ctc_by_every_path(logs, labels):
    """`logs` is [T, C], and the blank is 0."""
    frames, classes = logs.shape
    paths = [
        list(path)
        for path in product(range(classes), repeat=frames)
        if [each for each, _ in groupby(path) if each != 0] == labels
    ]
    return -torch.stack([logs[range(frames), path].sum() for path in paths]).logsumexp(0)


def rnnt_by_every_path(logs, labels):
    """`logs` is [T, U + 1, C], and the blank is 0."""
    steps, totals = len(logs) + len(labels), []
    for labelled in combinations(range(steps - 1), len(labels)):
        total = column = 0
        for step in range(steps):
            total += logs[step - column, column, labels[column] if step in labelled else 0]
            column += step in labelled
        totals.append(total)
    return -torch.stack(totals).logsumexp(0)


@dataclass(frozen=True)
class SequenceCase:
    name: str
    function: object
    plain: object
    options: dict = field(default_factory=dict)
    engine = "lattice"

    @property
    def transduces(self):
        return "ctc" not in self.name

    @property
    def has_joint(self):
        return "joint" in self.name

    def __call__(self, *inputs, **keywords):
        return self.function(*inputs, **self.options | keywords)

    def expected(self, *inputs, **keywords):
        return self.plain(*inputs, **self.options | keywords)

    def transcripts(self, shape):
        """The first sequence fills its tensors, and every one has an alignment."""
        count, frames, labels, classes = shape
        targets = torch.randint(classes - 1, (count, labels)) + (not self.transduces)
        lengths = torch.randint(labels + 1, (count,))
        lengths[:1] = labels
        repeats = (targets[:, 1:] == targets[:, :-1]).sum(1)
        needed = 1 if self.transduces else lengths + repeats
        drawn = torch.randint(frames // 2, frames + 1, (count,)).clamp_min(needed)
        drawn[:1] = frames
        assert (drawn <= frames).all()
        assert self.transduces or count == 0 or labels + repeats[0] <= frames
        return [targets, drawn, lengths]

    def inputs(self, shape=SHAPE, dtype=torch.float32, device="cpu", features=FEATURES):
        count, frames, labels, classes = shape
        if self.has_joint:
            sides = [torch.randn(count, size, features) for size in (frames, labels + 1)]
            scores = [
                *sides,
                torch.randn(classes, features) / max(features, 1) ** 0.5,
                torch.randn(classes),
            ]
        else:
            rows = (count, frames, labels + 1) if self.transduces else (frames, count)
            logits = 2 * torch.randn(*rows, classes)
            scores = [logits.log_softmax(-1) if "log_probs" in self.name else logits]
        return [x.to(device) for x in [*(x.to(dtype) for x in scores), *self.transcripts(shape)]]

    def padding(self, inputs):
        """For each input, where it holds nothing that counts."""
        *scores, targets, frames, lengths = inputs

        def past(ends, size):
            return torch.arange(size, device=ends.device) >= ends[:, None]

        if self.has_joint:
            found = [past(frames, scores[0].shape[1]), past(lengths + 1, scores[1].shape[1])]
        elif self.transduces:
            late, long = past(frames, scores[0].shape[1]), past(lengths + 1, scores[0].shape[2])
            found = [late[:, :, None] | long[:, None]]
        else:
            found = [past(frames, len(scores[0])).T]
        found = [x[..., None] for x in found] + [torch.tensor(False)] * (len(scores) - len(found))
        return [*found, past(lengths, targets.shape[1])]


CTC = SequenceCase("ctc", G.ctc_loss, torchs_ctc, {"from_logits": True})
CTC_OF_LOGS = SequenceCase("ctc_of_log_probs", G.ctc_loss, torchs_ctc)
RNNT = SequenceCase("rnnt", G.rnnt_loss, plain_rnnt)
RNNT_OF_LOGS = SequenceCase(
    "rnnt_of_log_probs", G.rnnt_loss, plain_rnnt, {"fused_log_softmax": False, "fastemit": 0.25}
)
JOINT = SequenceCase("joint", fused_joint, plain_joint)
RELU_JOINT = SequenceCase(
    "relu_joint", fused_joint, plain_joint, {"activation": "relu", "fastemit": 0.5}
)
SEQUENCES = [CTC, CTC_OF_LOGS, RNNT, RNNT_OF_LOGS, JOINT, RELU_JOINT]

of_cases = partial(pytest.mark.parametrize, "case", ids=lambda case: case.name)
every_case, each_engine = of_cases(SEQUENCES), of_cases([CTC, RNNT, JOINT])


def end_to_end(targets, lengths):
    return targets[torch.arange(targets.shape[1], device=targets.device) < lengths[:, None]]
