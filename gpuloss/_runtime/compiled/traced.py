"""The formulas that Inductor fuses with their neighbours: those of csrc/losses, in torch ops.

The references would do too much arithmetic, and overflow where the core does not. Here a term's
last product and the sums are float64, and the rest is float32. Gradients are written out, so that
they stay float32 and meet the upstream gradient before they can overflow.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpuloss._runtime.compiled.sums import any_by_part
from gpuloss._runtime.formulas import (
    COSINE_EPS,
    HALF_LOG_TWO_PI,
    at_classes,
    check_classes,
    has_slope,
    reject,
)

Gradients = Sequence[Tensor | None]
_LOG2_E = math.log2(math.e)
_SHRINK = 2.0**-80  # after which 2^31 products of float32 numbers cannot overflow their sum


class Traced(NamedTuple):
    terms: Tensor
    # From the terms' upstream gradient, the first inputs' gradients. A row's arrives in float64.
    gradients: Callable[[Tensor], Gradients]
    counts: Tensor | None = None  # what each term counts in a mean, if not 1


Formula = Callable[..., Traced]  # from a reference's arguments


def _unless_cancelled(value: Tensor, factor: Tensor) -> Tensor:
    """What to multiply by `factor`, so that a zero cancels an infinity but not a NaN."""
    return torch.where((factor == 0) & (value == value), 0.0, value)


def _product(factor: Tensor, value: Tensor) -> Tensor:
    return factor * _unless_cancelled(value, factor)


def _wide_product(factor: Tensor, value: Tensor) -> Tensor:
    return factor.double() * _unless_cancelled(value, factor).double()


def _half_difference(first: Tensor, second: Tensor) -> Tensor:
    """Unlike the whole, it cannot overflow."""
    return first * 0.5 - second * 0.5


def _log1p_of_ratio(small: Tensor, large: Tensor | float) -> Tensor:
    """log(1 + small / large) for a ratio in [0, 1]. In float32, the series of 2 atanh takes half
    the instructions of log1p, which pays for the float64 sums."""
    if small.dtype == torch.float64:
        return (small / large).log1p()
    root = small / (small + 2 * large)
    square = root * root
    series = square * (2 / 13) + 2 / 11
    for power in (9, 7, 5, 3, 1):
        series = series * square + 2 / power
    return root * series


def _opposites(gradient: Tensor) -> Gradients:
    return gradient, -gradient


def _l1(input: Tensor, target: Tensor) -> Traced:
    half = _half_difference(input, target)
    return Traced(half.abs().double() * 2, lambda upstream: _opposites(upstream * half.sign()))


def _mse(input: Tensor, target: Tensor) -> Traced:
    error = input - target
    return Traced(error.double().square(), lambda upstream: _opposites(2 * upstream * error))


def _huber(input: Tensor, target: Tensor, delta: float) -> Traced:
    half = _half_difference(input, target)
    slope = (2 * half).clamp(-delta, delta)
    terms = (2 * slope).double() * (half - slope * 0.25).double()
    return Traced(terms, lambda upstream: _opposites(upstream * slope))


def _smooth_l1(input: Tensor, target: Tensor, beta: float) -> Traced:
    half = _half_difference(input, target)
    slope = (half * (2 / beta)).clamp(-1, 1)
    terms = (slope * (half - slope * (beta / 4))).double() * 2
    return Traced(terms, lambda upstream: _opposites(upstream * slope))


def _gaussian_nll(mean: Tensor, target: Tensor, var: Tensor, full: float, eps: float) -> Traced:
    reject(any_by_part(var < 0), ValueError, "var has negative entry/entries")
    half, var = _half_difference(mean, target), var.clamp_min(eps)
    inverse_deviation = var.rsqrt()
    half_score = half * inverse_deviation
    terms = 2 * half_score.double().square() + (0.5 * var.log() + full * HALF_LOG_TWO_PI).double()

    def gradients(upstream: Tensor) -> Gradients:
        by_mean = 2 * upstream * inverse_deviation * half_score
        by_var = 0.5 * upstream * inverse_deviation - by_mean * half_score
        return by_mean, -by_mean, by_var * inverse_deviation

    return Traced(terms, gradients)


def _poisson_nll(
    input: Tensor, count: Tensor, log_input: float, _full: float, eps: float
) -> Traced:
    if log_input:
        root = (input * 0.5).exp()
        return Traced(
            root.double().square() - _wide_product(count, input),
            lambda upstream: (upstream * root * root - upstream * count, -upstream * input),
        )
    rate = input + eps
    log_rate = rate.log()

    def gradients(upstream: Tensor) -> Gradients:
        safe_rate = torch.where((count == 0) & (rate == 0), 1.0, rate)
        return upstream - upstream * count / safe_rate, -upstream * log_rate

    partial = count.double() * torch.where(count == 0, 0.0, log_rate).double()
    return Traced(input.double() - partial, gradients)


def _bce(probability: Tensor, target: Tensor) -> Traced:
    complement = 1 - probability
    is_low = probability < 0.5
    small = torch.where(is_low, probability, complement)  # which is exact
    is_valid = (small >= 0) & (target >= 0) & (target <= 1)
    reject(
        any_by_part(~is_valid),
        RuntimeError,
        "all elements of input and target should be between 0 and 1",
    )
    unlikely = torch.where(is_low, target, 1 - target)
    likely = torch.where(is_low, 1 - target, target)
    # The floors are torch's.
    terms = likely * _log1p_of_ratio(small, 1 - small) - unlikely * small.log().clamp_min(-100)

    def gradients(upstream: Tensor) -> Gradients:
        slope = (probability - target) / (complement * probability).clamp_min(1e-12)
        return upstream * slope, upstream * ((-probability).log1p() - probability.log())

    return Traced(terms, gradients)


def _logistic_parts(logit: Tensor, no: Tensor, yes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The loss is (no + yes) times the first, plus the second times |logit|. Then its slope."""
    odds, is_positive = (-logit.abs()).exp(), logit > 0
    slope = torch.where(is_positive, no - yes * odds, no * odds - yes) / (1 + odds)
    return _log1p_of_ratio(odds, 1.0), torch.where(is_positive, no, yes), slope


def _bce_with_logits(logit: Tensor, target: Tensor) -> Traced:
    tail, wrong, slope = _logistic_parts(logit, 1 - target, target)
    terms = tail.double() + _wide_product(wrong, logit.abs())
    return Traced(terms, lambda upstream: (upstream * slope, -upstream * logit))


def _balanced_bce_with_logits(logit: Tensor, target: Tensor, pos_weight: Tensor) -> Traced:
    no, yes = 1 - target, _product(target, pos_weight)
    tail, wrong, slope = _logistic_parts(logit, no, yes)

    def gradients(upstream: Tensor) -> Gradients:
        by_yes, by_no = tail + (-logit).clamp_min(0), tail + logit.clamp_min(0)
        return upstream * slope, _product(upstream * pos_weight, by_yes) - upstream * by_no

    return Traced(((no + yes) * tail).double() + _wide_product(wrong, logit.abs()), gradients)


def _soft_margin(logit: Tensor, sign: Tensor) -> Traced:
    margin = logit * sign
    odds, is_wrong = (-margin.abs()).exp(), margin < 0
    linear = torch.where(is_wrong, logit.double() * sign.double(), 0.0)

    def gradients(upstream: Tensor) -> Gradients:
        slope = -upstream * torch.where(is_wrong, 1.0, odds) / (1 + odds)
        return slope * sign, _product(slope, logit)

    return Traced(_log1p_of_ratio(odds, 1.0).double() - linear, gradients)


def _multilabel_soft_margin(
    logits: Tensor, target: Tensor, weight: Tensor | None, factor: float
) -> Traced:
    if weight is not None:
        logits, target, weight = torch.broadcast_tensors(logits, target, weight)
    tail, wrong, slope = _logistic_parts(logits, 1 - target, target)
    share = factor / slope.shape[-1]
    shares = share if weight is None else weight * share
    parts = tail + _product(wrong, logits.abs())

    def gradients(upstream: Tensor) -> Gradients:
        of_row = upstream.to(logits.dtype).unsqueeze(-1)
        return of_row * shares * slope, -of_row * shares * logits, of_row * share * parts

    return Traced((parts * shares).sum(-1), gradients)


def _kl_div(log_q: Tensor, target: Tensor, log_target: float) -> Traced:
    log_p = target if log_target else target.log()
    is_ruled_out = (log_p == -torch.inf) & (log_q == log_q)
    log_ratio = log_p - log_q
    counted = torch.where(is_ruled_out, 0.0, log_ratio).double()
    if log_target:
        root = (target * 0.5).exp()

        def by_logarithms(upstream: Tensor) -> Gradients:
            mass = upstream * root * root
            return -mass, mass * (log_ratio + 1)

        return Traced(root.double().square() * counted, by_logarithms)

    def gradients(upstream: Tensor) -> Gradients:
        # By a target of zero it is NaN, as in torch.
        return -upstream * target, upstream * torch.where(target == 0, torch.nan, log_ratio + 1)

    return Traced(target.double() * counted, gradients)


def _hinge_embedding(distance: Tensor, label: Tensor, margin: float) -> Traced:
    shortfall, pushes, pulls = margin - distance, label != 1, label != -1
    terms = torch.where(pushes, shortfall.clamp_min(0), 0.0) + torch.where(pulls, distance, 0.0)

    def gradients(upstream: Tensor) -> Gradients:
        slope = pulls.to(distance.dtype) - (pushes & has_slope(shortfall)).to(distance.dtype)
        return upstream * slope, torch.zeros_like(upstream)

    return Traced(torch.where(label == label, terms, label), gradients)


def _margin_ranking(first: Tensor, second: Tensor, sign: Tensor, margin: float) -> Traced:
    half_gap = _half_difference(first, second)
    half_shortfall = margin / 2 - sign * half_gap
    wide = margin - sign.double() * half_gap.double() * 2

    def gradients(upstream: Tensor) -> Gradients:
        is_sloped = has_slope(half_shortfall)
        by_second = upstream * torch.where(is_sloped | (sign != sign), sign, 0.0)
        by_sign = -2 * upstream * torch.where(is_sloped | (half_gap != half_gap), half_gap, 0.0)
        return -by_second, by_second, by_sign

    return Traced(torch.where(half_shortfall <= 0, 0.0, wide), gradients)


def _wide_dots(first: Tensor, second: Tensor) -> Tensor:
    """Of rows, in float64. A second sum serves those that overflow, so no element is widened."""
    plain, shrunk = (first * second).sum(-1), ((first * _SHRINK) * (second * _SHRINK)).sum(-1)
    return torch.where(plain.isfinite(), plain.double(), shrunk.double() / _SHRINK / _SHRINK)


def _cosine_embedding(first: Tensor, second: Tensor, label: Tensor, margin: float) -> Traced:
    real = first.dtype
    inverse_norms = [(_wide_dots(x, x) + COSINE_EPS).rsqrt() for x in (first, second)]
    cosine = (_wide_dots(first, second) * inverse_norms[0] * inverse_norms[1]).to(real)
    pushes = (label == -1) & has_slope(cosine - margin)
    terms = torch.where(label == 1, 1 - cosine, torch.where(pushes, cosine - margin, 0.0))
    scales = [x.to(real).unsqueeze(-1) for x in inverse_norms]

    def gradients(upstream: Tensor) -> Gradients:
        slope = (upstream.to(real) * torch.where(label == 1, -1.0, pushes.to(real))).unsqueeze(-1)
        units, along = (first * scales[0], second * scales[1]), cosine.unsqueeze(-1)
        return [slope * (scales[i] * (units[1 - i] - along * units[i])) for i in (0, 1)]

    return Traced(torch.where((cosine + label).isnan(), torch.nan, terms), gradients)


def _distances(
    pairs: Sequence[tuple[Tensor, Tensor]], p: int, eps: float
) -> list[tuple[Tensor, Tensor]]:
    """For each pair, the p-norm of each row's difference, and its slope by the first."""
    differences = [first - second + eps for first, second in pairs]
    sums = [x.abs().double().pow(p).sum(-1) for x in differences]
    # Unless they are stacked, every thread of a row's sum goes on to take its root.
    norms = torch.stack(torch.broadcast_tensors(*sums)).pow(1 / p)
    inverses = torch.where(norms == 0, 0.0, norms.reciprocal()).to(differences[0].dtype)

    def slope(difference: Tensor, inverse: Tensor) -> Tensor:
        if p == 1:
            return difference.sign()
        # An infinite difference may be inactive.
        unit = torch.where(inverse == 0, 0.0, difference * inverse)
        return unit if p == 2 else unit * unit.abs().pow(p - 2)

    return [(norms[i], slope(x, inverses[i].unsqueeze(-1))) for i, x in enumerate(differences)]


def _triplet_margin(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float,
    p: float,
    eps: float,
    swap: float,
) -> Traced:
    pairs = [(anchor, positive), (anchor, negative), (positive, negative)]
    found = _distances(pairs if swap else pairs[:2], int(p), eps)
    (near, near_slope), (far, far_slope), (other, other_slope) = found[0], found[1], found[-1]
    real = anchor.dtype
    shortfall = (margin + (near - torch.minimum(far, other))).to(real)

    def gradients(upstream: Tensor) -> Gradients:
        slope = torch.where(has_slope(shortfall), upstream.to(real), 0.0).unsqueeze(-1)
        pull, push = slope * near_slope, slope * far_slope
        if not swap:
            return pull - push, -pull, push
        # torch's minimum gives each side of a tie half the gradient.
        share = ((other - far).sign().to(real).unsqueeze(-1) + 1) / 2
        push, swapped = push * share, slope * (1 - share) * other_slope
        return pull - push, -pull - swapped, push + swapped

    return Traced(shortfall.clamp_min(0), gradients)


class _Labels(NamedTuple):
    kept: Tensor
    classes: Tensor  # in range, also where the row is ignored or bad
    counts: Tensor  # the class's weight, or 0 where the row is ignored

    def is_own(self, scores: Tensor) -> Tensor:
        return torch.arange(scores.shape[-1], device=scores.device) == self.classes.unsqueeze(-1)


def _labels(target: Tensor, width: int, weight: Tensor | None, ignore_index: float) -> _Labels:
    kept = target.long() != int(ignore_index)
    classes = torch.where(kept, target.long(), 0)
    check_classes(classes, width, IndexError)
    classes = classes.clamp(0, width - 1)
    counts = kept if weight is None else torch.where(kept, weight.flatten().take(classes), 0.0)
    return _Labels(kept, classes, counts)


def _nll(log_p: Tensor, target: Tensor, weight: Tensor | None, ignore_index: float) -> Traced:
    labels = _labels(target, log_p.shape[-1], weight, ignore_index)
    terms = _wide_product(labels.counts, -at_classes(log_p, labels.classes))

    def gradients(upstream: Tensor) -> Gradients:
        weighted = upstream if weight is None else upstream * labels.counts
        slope = torch.where(labels.kept, -weighted.to(log_p.dtype), 0.0)
        slopes = torch.where(labels.is_own(log_p), slope.unsqueeze(-1), 0.0)
        return (torch.empty_like(log_p).copy_(slopes),)  # or an image's would be channels-last

    return Traced(torch.where(labels.kept, terms, 0.0), gradients, labels.counts)


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Its logarithm, and itself. With exp, Inductor would take an online softmax, which costs more
    than a second read."""
    lowered = logits - logits.amax(-1, keepdim=True)
    log_p = lowered - (lowered * _LOG2_E).exp2().sum(-1, keepdim=True).log()
    return log_p, (log_p * _LOG2_E).exp2()


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: float,
    smoothing: float,
    *_unused: float,
) -> Traced:
    real, width = logits.dtype, logits.shape[-1]
    labels, (log_p, p) = _labels(target, width, weight, ignore_index), _softmax(logits)
    own_mass = (1 - smoothing) * labels.counts.double()
    terms = _product(own_mass, -at_classes(log_p, labels.classes).double())
    if smoothing:
        spread = log_p * (smoothing / width)
        terms = terms - (spread if weight is None else _product(weight, spread)).sum(-1)

    def gradients(upstream: Tensor) -> Gradients:
        own = (upstream * own_mass).to(real).unsqueeze(-1)
        mass = torch.where(labels.is_own(logits), own, 0.0)
        if smoothing:
            each = (upstream * (smoothing / width)).unsqueeze(-1)
            mass = mass + (each if weight is None else each * weight).to(real)
        # The sum is known, but with one Inductor finds a row's numbers once and not per class.
        slopes = mass.sum(-1, keepdim=True) * p - mass
        return (torch.where(labels.kept.unsqueeze(-1), slopes, 0.0),)

    return Traced(torch.where(labels.kept, terms, 0.0), gradients, labels.counts)


def _soft_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, *_unused: float
) -> Traced:
    if smoothing:
        target = target * (1 - smoothing) + smoothing / logits.shape[-1]
    mass, (log_p, p) = target if weight is None else _product(target, weight), _softmax(logits)
    total = mass.sum(-1, keepdim=True)

    def gradients(upstream: Tensor) -> Gradients:
        of_row = upstream.to(logits.dtype).unsqueeze(-1)
        weighted = log_p if weight is None else _product(weight, log_p)
        by_logits = of_row * (total * p - mass)
        return by_logits, of_row * (smoothing - 1) * weighted, -of_row * _product(target, log_p)

    return Traced(-_product(mass, log_p).sum(-1), gradients)


def _always(*_parameters: float) -> bool:
    return True


def _has_only_torchs_options(*parameters: float) -> bool:
    z_loss, scale, softcap = parameters[-3:]
    return z_loss == 0 and scale == 1 and softcap == 0


# Each with the parameters that it serves. Other calls keep the core, which is ahead of Inductor
# even behind a producer, or has a promise that would cost as much to keep here.
_FORMULAS: dict[str, tuple[Formula, Callable[..., bool]]] = {
    "l1": (_l1, _always),
    "mse": (_mse, _always),
    "value": (_mse, _always),
    "huber": (_huber, _always),
    "smooth_l1": (_smooth_l1, _always),
    "gaussian_nll": (_gaussian_nll, lambda _full, eps: eps > 0),
    "poisson_nll": (_poisson_nll, lambda _log_input, full, _eps: not full),
    "bce": (_bce, _always),
    "bce_with_logits": (_bce_with_logits, _always),
    "balanced_bce_with_logits": (_balanced_bce_with_logits, _always),
    "soft_margin": (_soft_margin, _always),
    "multilabel_soft_margin": (_multilabel_soft_margin, _always),
    "kl_div": (_kl_div, _always),
    "hinge_embedding": (_hinge_embedding, _always),
    "margin_ranking": (_margin_ranking, _always),
    "cosine_embedding": (_cosine_embedding, _always),
    "triplet_margin": (_triplet_margin, lambda _margin, p, *_rest: p in (1, 2, 3, 4)),
    "nll": (_nll, _always),
    "cross_entropy": (_cross_entropy, _has_only_torchs_options),
    "soft_cross_entropy": (_soft_cross_entropy, _has_only_torchs_options),
}
SOFTMAXES = ("cross_entropy", "soft_cross_entropy")


def formula_for(name: str, parameters: Sequence[float]) -> Formula | None:
    formula, serves = _FORMULAS.get(name, (None, _always))
    fit_float32 = all(number == 0 or 1e-18 <= abs(number) <= 1e18 for number in parameters)
    return formula if fit_float32 and serves(*parameters) else None
