"""One line per loss and option set. Every test that takes `case` runs on all of them.

The oracles are torch's own functions, or the documented formula written out. They share no code
with gpuloss's references, which they also check.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pairs
import pytest
import torch
import torch.nn.functional as F

import gpuloss
from gpuloss import functional as G


def normal(shape):
    return torch.randn(shape, dtype=torch.float64)


def positive(shape):
    return torch.rand(shape, dtype=torch.float64) * 2 + 0.05


def signs(shape):
    return torch.randint(2, shape).double() * 2 - 1


def counts(shape):
    # Off the integers, because Stirling's term starts with a step at 1.
    return torch.poisson(torch.full(shape, 2.0)).double() * 1.25


def positive_counts(shape):
    # A finite difference at 0 would leave the domain.
    return counts(shape) + 0.25


def small(shape):
    return normal(shape) / 4


def advantages(shape):
    # Off centre, since a mean that cancels has no relative error to judge.
    return normal(shape) + 0.75


def classes(shape):
    return torch.randint(max(1, shape[0] // 3), shape[:1])


def short_rows(shape):
    return normal(shape) / math.sqrt(max(1, shape[-1]))


def logit_scale(_shape):
    return positive(()) + 4


def logit_bias(_shape):
    return -positive(())


def probabilities(shape):
    return torch.rand(shape, dtype=torch.float64) * 0.96 + 0.02


def log_probabilities(shape):
    return probabilities(shape).log()


def distributions(shape):
    return normal(shape).softmax(-1)


def row_signs(shape):
    return signs(shape[:-1])


def row_classes(shape):
    return torch.randint(max(1, shape[-1]), shape[:-1])


def classes_or_ignored(shape):
    ignored = torch.arange(math.prod(shape[:-1])).reshape(shape[:-1]) % 5 == 1
    return torch.where(ignored, -100, row_classes(shape))


def class_weights(shape):
    return positive(shape[-1:])


def class_lists(shape):
    """One to five classes, repeats included, with more after the -1 that ends them."""
    lists = torch.randint(max(1, shape[-1]), shape)
    ends = torch.randint(1, 6, (*shape[:-1], 1))
    return torch.where(torch.arange(shape[-1]) == ends, -1, lists)


def channels_first(inputs):
    """The same images, with axis 1 for the classes in memory."""
    shape = inputs[0].shape
    return [x.movedim(-1, 1).contiguous().movedim(1, -1) if x.shape == shape else x for x in inputs]


def kept_weights(_input, target, weight=None):
    kept = target != -100
    return kept if weight is None else weight[target * kept] * kept


def own_weights(_input, _target, weight):
    return weight


def nll_loss(input, target, **options):
    """torch's backward fails for channels-last input."""
    return F.nll_loss(input.contiguous(), target, reduction="none", **options)


def multilabel_margin(input, target):
    """On the CPU, since torch's CUDA gradient is wrong in some rows."""
    return F.multilabel_margin_loss(input.cpu(), target.cpu(), reduction="none").to(input.device)


def soft_margin(input, target):
    """torch's has no gradient for the target."""
    return (-input * target).exp().log1p()


def clipped_value(values, returns, old_values=None, clip=None, pessimistic=True, distance="l2"):
    measure = {"l2": F.mse_loss, "l1": F.l1_loss, "smooth_l1": F.smooth_l1_loss}[distance]
    plain = measure(values, returns, reduction="none")
    if clip is None:
        return plain
    moved = old_values + (values - old_values).clamp(-clip, clip)
    clipped = measure(moved, returns, reduction="none")
    return torch.maximum(plain, clipped) if pessimistic else clipped


def ppo_policy(log_probs, old_log_probs, advantages, clip=0.2, clip_high=None, dual_clip=None):
    ratio = (log_probs - old_log_probs).exp()
    clamped = ratio.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    terms = -torch.minimum(ratio * advantages, clamped * advantages)
    if dual_clip is None:
        return terms
    return torch.where(advantages < 0, torch.minimum(terms, -dual_clip * advantages), terms)


def exact_poisson(input, target, exact, **options):
    return F.poisson_nll_loss(input, target, reduction="none", **options) + (target + 1).lgamma()


def negative_binomial(log_mean, target, log_theta, zero_logits=None):
    theta, log_total = log_theta.exp(), torch.logaddexp(log_mean, log_theta)
    ways = (target + theta).lgamma() - theta.lgamma() - (target + 1).lgamma()
    log_chance = ways + theta * (log_theta - log_total) + target * (log_mean - log_total)
    if zero_logits is None:
        return -log_chance
    drawn = F.logsigmoid(-zero_logits)
    of_zero = torch.logaddexp(F.logsigmoid(zero_logits), drawn + theta * (log_theta - log_total))
    return -torch.where(target == 0, of_zero, drawn + log_chance)


def cross_entropy(input, target, softcap=None, logit_scale=1.0, z_loss=0.0, **options):
    logits = input * logit_scale
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    z_terms = z_loss * logits.logsumexp(min(1, input.dim() - 1)).square()
    if not target.is_floating_point():
        z_terms = torch.where(target == -100, 0, z_terms)
    return F.cross_entropy(logits, target, reduction="none", **options) + z_terms


def divergence(p, q, kind, dim=-1, temperature=1.0, beta=0.5, eps=1e-8):
    if kind == "chi_square":
        return chi_square(p, q, eps, dim, temperature)
    log_p, log_q = (p / temperature).log_softmax(dim), (q / temperature).log_softmax(dim)
    p, q = log_p.exp(), log_q.exp()
    if kind == "js":
        log_m = (beta * p + (1 - beta) * q).log()
        return (beta * p * (log_p - log_m) + (1 - beta) * q * (log_q - log_m)).sum(dim)
    shares = {
        "kl": lambda: p * (log_p - log_q),
        "reverse_kl": lambda: q * (log_q - log_p),
        "total_variation": lambda: (p - q).abs() / 2,
        "hellinger": lambda: (p.sqrt() - q.sqrt()).square() / 2,
    }
    return shares[kind]().sum(dim)


def distillation(student, teacher, kind="kl", **options):
    return divergence(teacher, student, kind, **options)


def chi_square(p, q, eps=1e-8, dim=-1, temperature=1.0):
    p, q = (p / temperature).softmax(dim), (q / temperature).softmax(dim)
    return ((p - q).square() / (q + eps)).sum(dim)


def sigmoid_focal(inputs, targets, alpha=0.25, gamma=2.0, reduction=None):
    miss = inputs.sigmoid() * (1 - targets) + (-inputs).sigmoid() * targets
    terms = F.binary_cross_entropy_with_logits(inputs, targets, reduction="none") * miss**gamma
    return terms if alpha == -1 else terms * (alpha * targets + (1 - alpha) * (1 - targets))


def focal(input, target, weight=None, gamma=2.0):
    axis = min(1, input.dim() - 1)
    log_p = input.log_softmax(axis)
    focused = (1 - log_p.exp()) ** gamma * log_p
    if not target.is_floating_point():
        return nll_loss(focused, target, weight=weight)
    terms = -(focused * target).movedim(axis, -1)
    return (terms if weight is None else terms * weight).sum(-1)


def poisson(input, target, full=False, **options):
    """torch's, but for the NaN that its unused Stirling term gives a zero count's gradient."""
    large = target > 1
    stirling = F.poisson_nll_loss(
        input, torch.where(large, target, 2), full=full, reduction="none", **options
    )
    return torch.where(
        large, stirling, F.poisson_nll_loss(input, target, reduction="none", **options)
    )


@dataclass(frozen=True)
class Case:
    """Inputs have their classes last, wherever the loss itself wants them."""

    name: str
    engine: str
    function: Callable
    module: type
    makers: tuple[Callable, ...]  # one per input, from a shape
    options: dict = field(default_factory=dict)
    oracle: Callable | None = None  # the terms, if not from torch's function of the same name
    counted: Callable | None = None  # what each term counts in a mean, if not 1
    named: tuple[str, ...] = ()  # the last inputs, which are passed by keyword
    constant: tuple[int, ...] = ()  # the floating inputs that have no gradient
    # Words that `cases` selects by. The loss "broadcasts", takes "integers", has "checked" data,
    # takes "images" or only a "matrix", is "labelled" or "binned", or is "extended" past torch's.
    traits: str = ""

    @property
    def in_torch(self):
        """Whether torch's function takes the same call."""
        return not self.has("own") and not self.has("extended")

    @property
    def full(self):
        """The inputs that are floating and have a number per element."""
        made = self.inputs((2, 3))
        return [i for i, x in enumerate(made) if x.is_floating_point() and x.shape == (2, 3)]

    def has(self, word):
        if word == "own":
            return not hasattr(F, self.function.__name__)
        return self.in_torch if word == "in_torch" else word in self.traits.split()

    def arguments(self, inputs):
        inputs = [
            x.detach() if i in self.constant and torch.is_tensor(x) else x
            for i, x in enumerate(inputs)
        ]
        if self.has("images") and (rank := inputs[0].dim()) > 2:
            inputs = [x.movedim(-1, 1) if x.dim() == rank else x for x in inputs]
        count = len(inputs) - len(self.named)
        return inputs[:count], {
            **self.options,
            **dict(zip(self.named, inputs[count:], strict=True)),
        }

    def per_step(self, options):
        """Takes out the options that the class's forward gets."""
        taken = inspect.signature(self.module.forward).parameters
        return {name: options.pop(name) for name in self.named if name in taken}

    def call(self, function, inputs, **keywords):
        positional, options = self.arguments(inputs)
        return function(*positional, **(options | keywords))

    def __call__(self, *inputs, **keywords):
        return self.call(self.function, inputs, **keywords)

    def inputs(self, shape=(7, 12), dtype=torch.float32, device="cpu"):
        made = (make(shape) for make in self.makers)
        return [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in made]

    def term_shape(self, shape=(7, 12)):
        return shape if self.engine == "pointwise" else shape[:-1]

    def terms(self, *inputs):
        if self.oracle is not None:
            return self.call(self.oracle, inputs)
        return self.call(getattr(F, self.function.__name__), inputs, reduction="none")

    def expected(self, *inputs, reduction="mean", mask=None, divisor=None):
        terms = self.terms(*inputs)
        counts = None
        if self.counted is not None:
            counts = self.counted(*(x.detach() if self.constant else x for x in inputs))
        if mask is not None:
            mask = (mask != 0).expand(terms.shape)
            terms, counts = torch.where(mask, terms, 0), mask if counts is None else mask * counts
        if reduction != "mean":
            return terms if reduction == "none" else terms.sum()
        if divisor is not None:
            return terms.sum() / divisor
        if counts is None:
            return terms.mean()
        nothing = (mask is not None or self.engine == "strips") & (counts.sum() == 0)
        return terms.sum() / torch.where(nothing, 1, counts.sum())


def lines(engine, function, module, makers, **shared):
    """Makes the lines of one loss. Each may add inputs by keyword, as name=maker."""

    def line(name, options=None, extra=None, traits="", **rest):
        extra = extra or {}
        fields = {"makers": makers, **shared, **rest}
        fields["makers"] = (*fields["makers"], *extra.values())
        fields["traits"] = f"{shared.get('traits', '')} {traits}"
        return Case(
            name, engine, function, module, options=options or {}, named=tuple(extra), **fields
        )

    return line


P, R, TWO = "pointwise", "rowwise", (normal, normal)
value = lines(P, G.value_loss, gpuloss.ValueLoss, TWO, oracle=clipped_value)
policy = lines(
    P, G.ppo_policy_loss, gpuloss.PPOPolicyLoss, (small, small, advantages), oracle=ppo_policy
)
binomial = lines(
    P,
    G.negative_binomial_nll_loss,
    gpuloss.NegativeBinomialNLLLoss,
    (normal, positive_counts, normal),
    oracle=negative_binomial,
)
l1 = lines(P, G.l1_loss, gpuloss.L1Loss, TWO)
mse = lines(P, G.mse_loss, gpuloss.MSELoss, TWO)
smooth_l1 = lines(P, G.smooth_l1_loss, gpuloss.SmoothL1Loss, TWO)
huber = lines(P, G.huber_loss, gpuloss.HuberLoss, TWO)
gaussian = lines(P, G.gaussian_nll_loss, gpuloss.GaussianNLLLoss, (*TWO, positive))
rate = lines(P, G.poisson_nll_loss, gpuloss.PoissonNLLLoss, (normal, counts), oracle=poisson)
bce = lines(P, G.binary_cross_entropy, gpuloss.BCELoss, (probabilities, probabilities))
logits = lines(
    P, G.binary_cross_entropy_with_logits, gpuloss.BCEWithLogitsLoss, (normal, probabilities)
)
margin = lines(P, G.soft_margin_loss, gpuloss.SoftMarginLoss, (normal, signs), oracle=soft_margin)
kl = lines(P, G.kl_div, gpuloss.KLDivLoss, (log_probabilities, positive))
hinge = lines(P, G.hinge_embedding_loss, gpuloss.HingeEmbeddingLoss, (positive, signs))
ranking = lines(P, G.margin_ranking_loss, gpuloss.MarginRankingLoss, (*TWO, signs))

INDEXED = {"makers": (normal, classes_or_ignored), "counted": kept_weights, "traits": "images"}
nll = lines(R, G.nll_loss, gpuloss.NLLLoss, **INDEXED, oracle=nll_loss)
ce = lines(R, G.cross_entropy, gpuloss.CrossEntropyLoss, **INDEXED)
soft = lines(R, G.cross_entropy, gpuloss.CrossEntropyLoss, (normal, distributions), traits="images")
tags = lines(
    R, G.multilabel_soft_margin_loss, gpuloss.MultiLabelSoftMarginLoss, (normal, probabilities)
)
multi = lines(
    R, G.multi_margin_loss, gpuloss.MultiMarginLoss, (normal, row_classes), traits="matrix"
)
listed = lines(
    R,
    G.multilabel_margin_loss,
    gpuloss.MultiLabelMarginLoss,
    (normal, class_lists),
    oracle=multilabel_margin,
    traits="matrix",
)
cosine = lines(
    R, G.cosine_embedding_loss, gpuloss.CosineEmbeddingLoss, (*TWO, row_signs), traits="matrix"
)
triplet = lines(R, G.triplet_margin_loss, gpuloss.TripletMarginLoss, (*TWO, normal))
distance = lines(
    R, G.triplet_margin_with_distance_loss, gpuloss.TripletMarginWithDistanceLoss, (*TWO, normal)
)
chi = lines(R, G.chi_square_divergence, gpuloss.ChiSquareDivergence, TWO, oracle=chi_square)
f = lines(R, G.f_divergence, gpuloss.FDivergence, TWO, oracle=divergence)
distil = lines(R, G.distillation_loss, gpuloss.DistillationLoss, TWO, oracle=distillation)
js = lines(R, G.js_divergence, gpuloss.JSDivergence, TWO, oracle=partial(divergence, kind="js"))
tilted = lines(
    P, G.sigmoid_focal_loss, gpuloss.SigmoidFocalLoss, (normal, probabilities), oracle=sigmoid_focal
)
focused = lines(R, G.focal_loss, gpuloss.FocalLoss, **INDEXED, oracle=focal)

S, PAIRED = "strips", (short_rows, short_rows)
LABELLED = {"makers": (normal, classes), "traits": "labelled"}
ap = lines(S, G.fast_ap_loss, gpuloss.FastAPLoss, **LABELLED, oracle=pairs.fast_ap)
supcon = lines(
    S, G.supcon_loss, gpuloss.SupConLoss, **LABELLED, oracle=pairs.supcon, counted=pairs.has_both
)
nt_xent = lines(
    S,
    G.nt_xent_loss,
    gpuloss.NTXentLoss,
    **LABELLED,
    oracle=pairs.nt_xent,
    counted=pairs.positive_pairs,
)
similarity = lines(
    S,
    G.multi_similarity_loss,
    gpuloss.MultiSimilarityLoss,
    **LABELLED,
    oracle=pairs.multi_similarity,
    counted=pairs.every_anchor,
)
hardest = lines(
    S,
    G.batch_hard_triplet_loss,
    gpuloss.BatchHardTripletLoss,
    **LABELLED,
    oracle=pairs.batch_hard,
    counted=pairs.has_both,
)
nce = lines(S, G.info_nce_loss, gpuloss.InfoNCELoss, PAIRED, oracle=pairs.info_nce)
CLASSIFIED = {"makers": (normal, normal, classes), "traits": "owns_weight"}
arcface = lines(S, G.arcface_loss, gpuloss.ArcFaceLoss, **CLASSIFIED, oracle=pairs.arcface)
cosface = lines(S, G.cosface_loss, gpuloss.CosFaceLoss, **CLASSIFIED, oracle=pairs.cosface)
siglip = lines(
    S, G.siglip_loss, gpuloss.SigLIPLoss, (*PAIRED, logit_scale, logit_bias), oracle=pairs.siglip
)

WEIGHT, CLASS_WEIGHT = {"weight": positive}, {"weight": class_weights}
EXTENDED = {"oracle": cross_entropy, "traits": "extended"}
SOFT = {"makers": (normal, distributions), "counted": None}
OLD = {"old_values": normal}
EXACT = {"oracle": exact_poisson, "traits": "extended"}
SCALED = {"logit_scale": 0.6, "z_loss": 0.01}
CAPPED = {**SCALED, "softcap": 1.5, "label_smoothing": 0.2}

# A "sample" stands for its kind of kernel in the tests that are slow or that no formula affects.
CASES = [
    value("value", traits="sample"),
    value("value_smooth", {"distance": "smooth_l1"}),
    value("value_clipped", {"clip": 0.6}, extra=OLD, traits="ties"),
    value("value_clipped_l1", {"clip": 0.6, "distance": "l1"}, extra=OLD, traits="ties"),
    value("value_moved", {"clip": 0.6, "distance": "smooth_l1", "pessimistic": False}, extra=OLD),
    policy("ppo"),
    policy("ppo_dual", {"clip": 0.15, "clip_high": 0.28, "dual_clip": 1.5}),
    l1("l1", traits="broadcasts integers"),
    l1("l1_weighted", extra=WEIGHT, counted=own_weights),
    l1("l1_fixed_weight", extra=WEIGHT, counted=own_weights, constant=(2,)),
    mse("mse", traits="broadcasts integers"),
    mse("mse_weighted", extra=WEIGHT, counted=own_weights, traits="sample"),
    mse("mse_fixed_weight", extra=WEIGHT, counted=own_weights, constant=(2,)),
    smooth_l1("smooth_l1", {"beta": 0.7}, traits="broadcasts"),
    huber("huber", {"delta": 1.25}, traits="broadcasts"),
    huber("huber_weighted", extra=WEIGHT),
    gaussian("gaussian", {"full": True, "eps": 0.25}, traits="sample checked"),
    rate("poisson", traits="broadcasts integers"),
    rate("poisson_full", {"full": True}, traits="broadcasts integers"),
    rate("poisson_rate", {"log_input": False, "eps": 1e-3}, makers=(positive, counts)),
    rate("poisson_exact", {"exact": True}, makers=(normal, positive_counts), **EXACT),
    rate(
        "poisson_exact_rate",
        {"exact": True, "log_input": False, "eps": 1e-3},
        makers=(positive, positive_counts),
        **EXACT,
    ),
    binomial("negative_binomial"),
    binomial(
        "zero_inflated",
        extra={"zero_logits": normal},
        makers=(normal, counts, normal),
        constant=(1,),
    ),
    bce("bce", traits="checked"),
    bce("bce_weighted", extra=CLASS_WEIGHT, constant=(2,), traits="checked"),
    logits("bce_logits"),
    logits("bce_logits_balanced", extra={"pos_weight": class_weights}, constant=(2,)),
    logits("bce_logits_scaled", extra=WEIGHT, constant=(2,)),
    logits("bce_logits_weighted", extra={"pos_weight": class_weights, **WEIGHT}, constant=(2, 3)),
    margin("soft_margin", traits="integers"),
    kl("kl"),
    kl("kl_log", {"log_target": True}, makers=(log_probabilities, normal), traits="broadcasts"),
    hinge("hinge", {"margin": 1.3}, traits="broadcasts integers"),
    ranking("ranking", {"margin": 0.3}),
    nll("nll"),
    nll("nll_weighted", extra=CLASS_WEIGHT, constant=(2,), traits="sample"),
    ce("ce", traits="sample"),
    ce("ce_smoothed", {"label_smoothing": 0.2}),
    ce("ce_weighted", extra=CLASS_WEIGHT, constant=(2,)),
    ce("ce_both", {"label_smoothing": 0.2}, extra=CLASS_WEIGHT, constant=(2,)),
    ce("ce_scaled", {**SCALED, "label_smoothing": 0.2}, **EXTENDED),
    ce("ce_capped", {"softcap": 2.0}, **EXTENDED),
    ce("ce_capped_both", CAPPED, extra=CLASS_WEIGHT, constant=(2,), **EXTENDED),
    soft("ce_soft"),
    soft("ce_soft_scaled", SCALED, **EXTENDED),
    soft("ce_soft_capped", CAPPED, extra=CLASS_WEIGHT, **EXTENDED),
    soft("ce_soft_capped_alone", {"softcap": 2.0}, **EXTENDED),
    soft("ce_soft_both", {"label_smoothing": 0.2}, extra=CLASS_WEIGHT),
    tilted("sigmoid_focal", {"gamma": 1.5, "reduction": "mean"}),
    focused("focal", {"gamma": 1.5}, extra=CLASS_WEIGHT, constant=(2,)),
    focused("focal_soft", **SOFT),
    focused("focal_soft_weighted", {"gamma": 1.5}, extra=CLASS_WEIGHT, **SOFT),
    tags("multilabel_soft", traits="broadcasts"),
    tags("multilabel_soft_weighted", extra=CLASS_WEIGHT),
    multi("multi_margin"),
    multi("multi_margin_squared", {"p": 2, "margin": 0.5}, extra=CLASS_WEIGHT, constant=(2,)),
    listed("multilabel_margin", traits="sample"),
    cosine("cosine", {"margin": -0.05}, constant=(2,)),
    triplet("triplet", traits="sample"),
    triplet("triplet_p1", {"p": 1, "margin": 9.0}),
    triplet("triplet_p3_swap", {"p": 3, "swap": True}),
    triplet("triplet_p2.5", {"p": 2.5}),
    distance("triplet_distance_swap", {"swap": True}),
    chi("chi_square", traits="sample broadcasts integers"),
    chi("chi_square_warm", {"temperature": 2.5, "eps": 1e-3}),
    js("js"),
    f("js_skewed", {"kind": "js", "beta": 0.9, "temperature": 0.7}),
    f("reverse_kl", {"kind": "reverse_kl"}),
    f("total_variation", {"kind": "total_variation"}),
    f("hellinger", {"kind": "hellinger", "temperature": 2.0}),
    distil("distillation", {"temperature": 2.0}),
    ap("fast_ap", counted=pairs.has_positive, traits="sample binned"),
    ap("fast_ap_centers", {"num_bins": 7, "binning": "centers"}, traits="binned"),
    supcon("supcon"),
    nt_xent("nt_xent", {"temperature": 0.2}),
    similarity("multi_similarity", {"beta": 10.0, "base": 0.2}),
    hardest("batch_hard", {"margin": 0.3}),
    nce("info_nce", makers=(*PAIRED, classes)),
    arcface("arcface", {"scale": 8.0}),
    cosface("cosface", {"margin": 0.2, "scale": 5.0}),
    nce("clip", {"scale": 6.0, "symmetric": True}),
    siglip("siglip", traits="sample"),
]
CASES += [
    lines(P, G.log_cosh_loss, gpuloss.LogCoshLoss, TWO)(
        "log_cosh", oracle=lambda x, y: (x - y).cosh().log()
    )
]
CASES += [
    lines(P, G.quantile_loss, gpuloss.QuantileLoss, TWO)(
        "quantile",
        {"quantile": 0.8},
        oracle=lambda x, y, quantile: torch.maximum(quantile * (y - x), (quantile - 1) * (y - x)),
    )
]
BY_NAME = {case.name: case for case in CASES}


def cases(*engines, only=None, without=None):
    """Parametrises `case` over the table, or over some engines' lines with or without a trait."""
    chosen = [
        case
        for case in CASES
        if (not engines or case.engine in engines)
        and (only is None or case.has(only))
        and not case.has(without)
    ]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)
