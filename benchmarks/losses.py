"""Each loss's random inputs, and its value by gpuloss, in torch ops and by peers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import ops

from benchmarks import formulas, pairs, peers, sequences
from gpuloss import TokenStats
from gpuloss import functional as G

Function = Callable[..., Any]  # returns the loss, or a tuple that starts with it
Shape = tuple[int, ...]
Maker = Callable[[Shape], Tensor]


@dataclass(frozen=True)
class Loss:
    fused: Function
    plain: Function  # takes `reduction`
    makers: tuple[Maker, ...]
    trained: tuple[int, ...] = (0,)  # the inputs that get a gradient
    unread: tuple[int, ...] = ()  # the inputs of which it needs only a few elements per row
    peers: dict[str, Function] = field(default_factory=dict)
    reads: int = 1  # of each input, in a step


def _normal(shape: Shape) -> Tensor:
    return torch.randn(shape, device="cuda")


def _positive(shape: Shape) -> Tensor:
    return _normal(shape).abs() + 0.1


def _signs(shape: Shape) -> Tensor:
    return _normal(shape).sign()


def _row_signs(shape: Shape) -> Tensor:
    return _signs(shape[:1])


def _counts(shape: Shape) -> Tensor:
    return torch.poisson(_normal(shape).abs() * 3)


def _probabilities(shape: Shape) -> Tensor:
    return _normal(shape).sigmoid()


def _distributions(shape: Shape) -> Tensor:
    return _normal(shape).softmax(1)


def _log_distributions(shape: Shape) -> Tensor:
    return _normal(shape).log_softmax(1)


def _classes(shape: Shape) -> Tensor:
    return torch.randint(shape[1], (shape[0], *shape[2:]), device="cuda")


def _class_weights(shape: Shape) -> Tensor:
    return _positive(shape[1:2])


def _four_classes(shape: Shape) -> Tensor:
    lists = torch.randint(shape[1], shape, device="cuda")
    lists[:, 4:] = -1
    return lists


def _labels(shape: Shape) -> Tensor:
    seeded = torch.Generator("cuda").manual_seed(1)
    return torch.randint(shape[0] // 8, shape[:1], device="cuda", generator=seeded)


def _clusters(shape: Shape) -> Tensor:
    return _normal(shape) + 0.5 * _normal((shape[0] // 8, shape[1]))[_labels(shape)]


def _chi_square(p: Tensor, q: Tensor, reduction: str = "mean") -> Tensor:
    p, q = p.softmax(-1), q.softmax(-1)
    terms = ((p - q) ** 2 / (q + 1e-8)).sum(-1)
    return terms.mean() if reduction == "mean" else terms


def _kl(student: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def _jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    log_p, log_q = first.float().log_softmax(-1), second.float().log_softmax(-1)
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(-1).mean() / 2


def _capped(logits: Tensor, target: Tensor) -> Tensor:
    capped = 30 * (logits.float() / 30).tanh()
    return F.cross_entropy(capped, target) + 1e-4 * capped.logsumexp(-1).square().mean()


def _fused_token_stats(
    *inputs: Tensor, function: Callable[..., TokenStats] = G.token_stats
) -> Tensor:
    stats = function(*inputs)
    return -(stats.log_prob + 0.01 * stats.entropy).mean()


def _token_stats(logits: Tensor, target: Tensor) -> Tensor:
    log_p = logits.float().log_softmax(-1)
    return (0.01 * (log_p.exp() * log_p).sum(-1) - log_p.gather(-1, target[:, None])[:, 0]).mean()


def _drop_in(
    name: str,
    *makers: Maker,
    trained: tuple[int, ...] = (0,),
    unread: tuple[int, ...] = (),
    **options: object,
) -> Loss:
    fused, plain = (partial(getattr(space, name), **options) for space in (G, F))
    return Loss(fused, plain, makers, trained, unread)


def _weight_third(function: Function) -> Function:
    return lambda input, target, weight: function(input, target, weight=weight)


_TWO, _THREE = (_normal,) * 2, (_normal,) * 3

LOSSES = {
    "value": Loss(G.value_loss, F.mse_loss, _TWO),
    "Poisson": _drop_in("poisson_nll_loss", _normal, _counts),
    "hinge": _drop_in("hinge_embedding_loss", _positive, _signs),
    "chi-square": Loss(G.chi_square_divergence, _chi_square, _TWO),
    "L1": _drop_in("l1_loss", *_TWO),
    "MSE": _drop_in("mse_loss", *_TWO),
    "weighted MSE": Loss(_weight_third(G.mse_loss), _weight_third(F.mse_loss), (*_TWO, _positive)),
    "smooth L1": _drop_in("smooth_l1_loss", *_TWO),
    "Huber": _drop_in("huber_loss", *_TWO),
    "Gaussian": _drop_in("gaussian_nll_loss", *_TWO, _positive, trained=(0, 2)),
    "BCE": _drop_in("binary_cross_entropy", _probabilities, _probabilities),
    "BCE with logits": _drop_in("binary_cross_entropy_with_logits", _normal, _probabilities),
    "soft margin": _drop_in("soft_margin_loss", _normal, _signs),
    "KL": _drop_in("kl_div", _log_distributions, _distributions, reduction="batchmean"),
    "margin ranking": _drop_in("margin_ranking_loss", *_TWO, _signs, trained=(0, 1)),
    "multilabel soft margin": _drop_in("multilabel_soft_margin_loss", _normal, _probabilities),
    "NLL": _drop_in("nll_loss", _log_distributions, _classes, unread=(0,)),
    "cross-entropy": _drop_in("cross_entropy", _normal, _classes),
    "smoothed cross-entropy": _drop_in("cross_entropy", _normal, _classes, label_smoothing=0.1),
    "weighted, smoothed cross-entropy": _drop_in(
        "cross_entropy", _normal, _classes, _class_weights, label_smoothing=0.1
    ),
    "soft cross-entropy": _drop_in("cross_entropy", _normal, _distributions),
    "multi-margin": _drop_in("multi_margin_loss", _normal, _classes),
    "multilabel margin": _drop_in("multilabel_margin_loss", _normal, _four_classes, unread=(1,)),
    "cosine": _drop_in("cosine_embedding_loss", *_TWO, _row_signs, trained=(0, 1)),
    "triplet": _drop_in("triplet_margin_loss", *_THREE, trained=(0, 1, 2)),
    "triplet, p=1": _drop_in("triplet_margin_loss", *_THREE, trained=(0, 1, 2), p=1),
    "triplet, p=3": _drop_in("triplet_margin_loss", *_THREE, trained=(0, 1, 2), p=3),
    "triplet with distance": _drop_in(
        "triplet_margin_with_distance_loss", *_THREE, trained=(0, 1, 2)
    ),
}


def _steps(shape: Shape) -> Tensor:
    return _normal(shape) / 8


def _per_gene(shape: Shape) -> Tensor:
    return _normal(shape[1:])


def _clipped_value(values: Tensor, returns: Tensor, old_values: Tensor) -> Tensor:
    return G.value_loss(values, returns, old_values=old_values, clip=0.2)


def _zero_inflated(log_mean: Tensor, target: Tensor, log_theta: Tensor, logits: Tensor) -> Tensor:
    return G.negative_binomial_nll_loss(log_mean, target, log_theta, zero_logits=logits)


_POLICY, _CELLS = (_steps, _steps, _normal), (_normal, _counts, _per_gene)
# In torch ops, each of these is a chain of small ones.
CHAINS = {
    "log-cosh": Loss(G.log_cosh_loss, formulas.log_cosh, _TWO),
    "quantile": Loss(partial(G.quantile_loss, quantile=0.9), formulas.quantile, _TWO),
    "clipped value": Loss(_clipped_value, formulas.clipped_value, (_steps, _normal, _steps)),
    "PPO": Loss(G.ppo_policy_loss, formulas.ppo_policy, _POLICY),
    "PPO with statistics": Loss(
        partial(G.ppo_policy_loss, return_stats=True), formulas.ppo_with_statistics, _POLICY
    ),
    "exact Poisson": Loss(
        partial(G.poisson_nll_loss, exact=True), formulas.exact_poisson, (_normal, _counts)
    ),
    "negative binomial": Loss(
        G.negative_binomial_nll_loss, formulas.negative_binomial, _CELLS, trained=(0, 2)
    ),
    "zero-inflated": Loss(
        _zero_inflated, formulas.zero_inflated, (*_CELLS, _normal), trained=(0, 2, 3)
    ),
}

# Timed only at the sizes of language models.
OF_TOKENS = {
    "token cross-entropy": replace(LOSSES["cross-entropy"], peers=peers.cross_entropy()),
    "capped cross-entropy": Loss(
        partial(G.cross_entropy, softcap=30, z_loss=1e-4),
        _capped,
        (_normal, _classes),
        peers=peers.capped_cross_entropy(30, 1e-4),
    ),
    "token statistics": Loss(_fused_token_stats, _token_stats, (_normal, _classes)),
    "distillation": Loss(G.distillation_loss, _kl, _TWO),
    "Jensen-Shannon": Loss(G.js_divergence, _jensen_shannon, _TWO, peers=peers.jensen_shannon()),
}


def _hidden(shape: Shape) -> Tensor:
    return _normal(shape[:2])


def _head(shape: Shape) -> Tensor:
    return _normal((shape[2], shape[1])) / math.sqrt(shape[1])


def _next_tokens(shape: Shape) -> Tensor:
    return _classes((shape[0], shape[2]))


def _half_ignored(shape: Shape) -> Tensor:
    return torch.where(_normal(shape[:1]) > 0, _next_tokens(shape), -100)


def _linear_cross_entropy(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(input, weight).float(), target)


def _log_probs(input: Tensor, weight: Tensor, target: Tensor, factors: Tensor) -> Tensor:
    terms = F.cross_entropy(F.linear(input, weight).float(), target, reduction="none")
    return -(terms * factors).mean()


def _of_teacher(make: Maker) -> Maker:
    return lambda shape: make((shape[0], shape[3], shape[2]))


_LINEAR = Loss(
    partial(G.linear_cross_entropy, out_dtype=torch.float32),
    _linear_cross_entropy,
    (_hidden, _head, _next_tokens),
    trained=(0, 1),
    peers=peers.linear_cross_entropy(),
)
# Backward learns each token's factor, as in a policy gradient.
_LOG_PROBS = Loss(
    lambda *tensors: (G.linear_log_probs(*tensors[:3]) * tensors[3]).mean(),
    _log_probs,
    (_hidden, _head, _next_tokens, lambda shape: _positive(shape[:1])),
    trained=(0, 1),
    peers=peers.log_probs(),
)
# Their shapes are tokens, features, classes, and any teacher's features.
WITH_HEADS = {
    "linear cross-entropy": _LINEAR,
    "linear cross-entropy, half ignored": replace(_LINEAR, makers=(_hidden, _head, _half_ignored)),
    "log-probabilities": _LOG_PROBS,
    "log-probabilities, frozen head": replace(_LOG_PROBS, trained=(0,)),
    "linear token statistics": replace(
        _LINEAR,
        fused=partial(
            _fused_token_stats, function=partial(G.linear_token_stats, expect_entropy_grad=True)
        ),
        plain=lambda input, weight, target: _token_stats(F.linear(input, weight), target),
        peers={},
    ),
    "linear distillation": Loss(
        G.linear_distillation_loss,
        lambda *tensors: _kl(F.linear(*tensors[:2]), F.linear(*tensors[2:])),
        (_hidden, _head, _of_teacher(_hidden), _of_teacher(_head)),
        trained=(0, 1),
        peers=peers.linear_distillation(),
    ),
}


def _views(shape: Shape) -> Tensor:
    """Unit rows. Each call gives another noisy view of the same items."""
    items = torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(2))
    return F.normalize(items + _normal(shape))


def _number(value: float) -> Maker:
    return lambda _: torch.tensor(value, device="cuda")


def _arcface(embeddings: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        return G.arcface_loss(embeddings, weight, labels)


ON_PAIRS = {
    "FastAP": Loss(G.fast_ap_loss, pairs.fast_ap, (_clusters, _labels), peers=peers.fast_ap()),
    "SupCon": Loss(G.supcon_loss, pairs.supcon, (_clusters, _labels)),
    "NT-Xent": Loss(G.nt_xent_loss, pairs.nt_xent, (_clusters, _labels)),
    "multi-similarity": Loss(G.multi_similarity_loss, pairs.multi_similarity, (_clusters, _labels)),
    "batch-hard triplet": Loss(G.batch_hard_triplet_loss, pairs.batch_hard, (_clusters, _labels)),
    "ArcFace under autocast": Loss(
        _arcface,
        pairs.arcface,
        (_hidden, _head, _next_tokens),
        trained=(0, 1),
    ),
    "InfoNCE": Loss(G.info_nce_loss, pairs.info_nce, (_views, _views), trained=(0, 1)),
    "CLIP": Loss(
        lambda queries, keys, scale: G.info_nce_loss(queries, keys, scale=scale, symmetric=True),
        pairs.clip,
        (_views, _views, _number(16.0)),
        trained=(0, 1, 2),
    ),
    "SigLIP": Loss(
        G.siglip_loss,
        pairs.siglip,
        (_views, _views, _number(8.0), _number(-10.0)),
        trained=(0, 1, 2, 3),
    ),
}


def _anchor_classes(shape: Shape) -> Tensor:
    """One anchor in a hundred is not background."""
    return torch.randint(100 * shape[-1], shape[:-1], device="cuda").clamp_max(shape[-1])


def _one_hot(classes: Tensor, like: Tensor) -> Tensor:
    return (classes[..., None] == torch.arange(like.shape[-1], device="cuda")).to(like.dtype)


def _anchor_targets(shape: Shape) -> Tensor:
    return _one_hot(_anchor_classes(shape), _normal(shape[-1:]))


def _boxes(shape: Shape) -> Tensor:
    low = _normal((shape[0], 2))
    return torch.cat([low, low + _positive(tuple(low.shape))], 1)


def _from_torchvision(name: str, *makers: Maker) -> Loss:
    fused, plain = (partial(getattr(space, name), reduction="mean") for space in (G, ops))
    return Loss(fused, plain, makers)


_FOCAL = _from_torchvision("sigmoid_focal_loss", _normal, _anchor_targets)
OF_DETECTORS = {
    "sigmoid focal": _FOCAL,
    "sigmoid focal of classes": replace(
        _FOCAL,
        plain=lambda logits, classes: _FOCAL.plain(logits, _one_hot(classes, logits)),
        makers=(_normal, _anchor_classes),
    ),
    "CIoU": _from_torchvision("complete_box_iou_loss", _boxes, _boxes),
}
OF_SEGMENTS = {
    "Dice + CE": Loss(
        G.dice_cross_entropy,
        formulas.dice_cross_entropy,
        (_normal, _classes),
        peers=peers.dice_cross_entropy(),
        reads=2,
    )
}
OF_SEQUENCES = {
    "CTC from logits": Loss(
        partial(G.ctc_loss, from_logits=True), sequences.ctc, sequences.OF_CTC, reads=2
    ),
    "CTC": Loss(G.ctc_loss, F.ctc_loss, (sequences.log_probs, *sequences.OF_CTC[1:])),
    "RNN-T": Loss(G.rnnt_loss, sequences.rnnt, sequences.OF_RNNT, reads=2),
    "linear RNN-T": Loss(
        sequences.fused_linear_rnnt, sequences.linear_rnnt, sequences.OF_JOINT, trained=(0, 1, 2, 3)
    ),
}
WITH_OWN_SHAPES = OF_TOKENS | WITH_HEADS | ON_PAIRS | OF_DETECTORS | OF_SEGMENTS | OF_SEQUENCES
LOSSES |= CHAINS | WITH_OWN_SHAPES
