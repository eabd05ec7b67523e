"""What the Python side knows about each loss of the C core."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gpuloss import _dtypes, _torch_ops
from gpuloss.reference import counts, divergences, pointwise, ppo, rowwise, strips

# As in gpuloss.h.
NONE, MEAN, SUM = range(3)
POINTWISE, ROWWISE, STRIPS = range(3)
# Where autocast makes torch's result float32.
NOWHERE, OFF_THE_CPU, EVERYWHERE = range(3)


@dataclass(frozen=True)
class Loss:
    name: str  # in the C core
    engine: int
    input_names: tuple[str, ...]  # a last one named "weight" is optional
    # The unreduced loss in torch ops, from the inputs and then the parameters. A pointwise one
    # leaves the weight to the caller, and a rowwise one has its classes last. It may return a pair:
    # the terms, and what each counts in a mean.
    reference: Callable[..., Any]
    result_dtype: _dtypes.Rule = _dtypes.at_least_float32
    torch_op: _torch_ops.TorchOp | None = None
    autocast: int = EVERYWHERE
    floating: tuple[int, ...] = ()  # the inputs that torch refuses as integers
    label_input: int = 0  # as in gpuloss_loss_info
    outputs: int = 1  # likewise
    mean_by_weights: bool = False
    bad_data: type[Exception] = RuntimeError
    # From the reference's arguments, the terms of each statistic.
    statistics: Callable[..., list[Tensor]] | None = None

    def leading(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The inputs that broadcast together."""
        return inputs[: self.label_input] if self.label_input else inputs


def _in_torch(
    name: str, engine: int, input_names: str, result_dtype: _dtypes.Rule, **rest: Any
) -> Loss:
    reference = rest.pop("reference", None) or getattr(
        pointwise if engine == POINTWISE else rowwise, name
    )
    torch_op = getattr(_torch_ops, name, None)
    return Loss(name, engine, tuple(input_names.split()), reference, result_dtype, torch_op, **rest)


def _of_counts(
    name: str, input_names: str, result_dtype: _dtypes.Rule = _dtypes.at_least_float32
) -> Loss:
    names = tuple(input_names.split())
    return Loss(name, POINTWISE, names, getattr(counts, name), result_dtype, bad_data=ValueError)


def _divergence(name: str) -> Loss:
    return Loss(name, ROWWISE, ("p_logits", "q_logits"), getattr(divergences, name))


def _on_pairs(name: str) -> Loss:
    """Each call names its own inputs, of which the first alone gives the terms' shape."""
    reference = getattr(strips, name)
    return Loss(
        name, STRIPS, (), reference, _dtypes.of_matrices, label_input=1, bad_data=IndexError
    )


_PAIR, _WEIGHTED = "input target", "input target weight"

L1 = _in_torch("l1", POINTWISE, _WEIGHTED, _dtypes.widest, mean_by_weights=True)
MSE = _in_torch("mse", POINTWISE, _WEIGHTED, _dtypes.widest, mean_by_weights=True)
SMOOTH_L1 = _in_torch("smooth_l1", POINTWISE, _PAIR, _dtypes.widest)
HUBER = _in_torch("huber", POINTWISE, _WEIGHTED, _dtypes.first_and_weight, floating=(0,))
GAUSSIAN_NLL = _in_torch(
    "gaussian_nll",
    POINTWISE,
    "input target var",
    _dtypes.promoted,
    autocast=OFF_THE_CPU,
    floating=(2,),
    bad_data=ValueError,
)
POISSON_NLL = _in_torch(
    "poisson_nll", POINTWISE, _PAIR, _dtypes.rate_and_count, reference=counts.poisson_nll
)
BCE = _in_torch("bce", POINTWISE, _WEIGHTED, _dtypes.first_two, floating=(0, 1))
BCE_WITH_LOGITS = _in_torch(
    "bce_with_logits", POINTWISE, _WEIGHTED, _dtypes.second, floating=(0, 1)
)
BALANCED_BCE_WITH_LOGITS = _in_torch(
    "balanced_bce_with_logits",
    POINTWISE,
    "input target pos_weight weight",
    _dtypes.second,
    floating=(0, 1),
)
SOFT_MARGIN = _in_torch("soft_margin", POINTWISE, _PAIR, _dtypes.first, floating=(0,))
KL_DIV = _in_torch("kl_div", POINTWISE, _PAIR, _dtypes.promoted, floating=(0, 1))
HINGE_EMBEDDING = _in_torch("hinge_embedding", POINTWISE, _PAIR, _dtypes.first)
MARGIN_RANKING = _in_torch("margin_ranking", POINTWISE, "input1 input2 target", _dtypes.promoted)

_CLASSES: dict[str, Any] = {"result_dtype": _dtypes.first, "floating": (0,), "label_input": 1}
NLL = _in_torch("nll", ROWWISE, _WEIGHTED, **_CLASSES, bad_data=IndexError)
CROSS_ENTROPY = _in_torch("cross_entropy", ROWWISE, _WEIGHTED, **_CLASSES, bad_data=IndexError)
MULTI_MARGIN = _in_torch("multi_margin", ROWWISE, _WEIGHTED, **_CLASSES)
MULTILABEL_MARGIN = _in_torch("multilabel_margin", ROWWISE, _PAIR, **_CLASSES)
SOFT_CROSS_ENTROPY = _in_torch(
    "soft_cross_entropy", ROWWISE, _WEIGHTED, _dtypes.widest, floating=(0,)
)
MULTILABEL_SOFT_MARGIN = _in_torch(
    "multilabel_soft_margin",
    ROWWISE,
    _WEIGHTED,
    _dtypes.promoted,
    autocast=OFF_THE_CPU,
    floating=(0,),
)
COSINE_EMBEDDING = _in_torch(
    "cosine_embedding", ROWWISE, "input1 input2 target", _dtypes.first_two, label_input=2
)
TRIPLET_MARGIN = _in_torch("triplet_margin", ROWWISE, "anchor positive negative", _dtypes.promoted)

VALUE = Loss("value", POINTWISE, ("values", "returns"), pointwise.mse)
CLIPPED_VALUE = Loss(
    "clipped_value",
    POINTWISE,
    ("values", "returns", "old_values"),
    ppo.clipped_value,
    statistics=ppo.value_statistics,
)
PPO_POLICY = Loss(
    "ppo_policy",
    POINTWISE,
    ("log_probs", "old_log_probs", "advantages"),
    ppo.policy,
    statistics=ppo.policy_statistics,
)
EXACT_POISSON_NLL = _of_counts("exact_poisson_nll", "input target", _dtypes.rate_and_count)
_BINOMIAL = "log_mean target log_inverse_dispersion"
NEGATIVE_BINOMIAL_NLL = _of_counts("negative_binomial_nll", _BINOMIAL)
ZERO_INFLATED_NLL = _of_counts("zero_inflated_nll", f"{_BINOMIAL} zero_logits")
CHI_SQUARE = _divergence("chi_square")
KL_DIVERGENCE = _divergence("kl_divergence")
JS_DIVERGENCE = _divergence("js_divergence")
TOTAL_VARIATION = _divergence("total_variation")
HELLINGER = _divergence("hellinger")
TOKEN_STATS = Loss(
    "token_stats",
    ROWWISE,
    ("logits", "target"),
    rowwise.token_stats,
    _dtypes.first_at_least_float32,
    floating=(0,),
    label_input=1,
    outputs=4,
    bad_data=IndexError,
)
SHARD_SUMS = Loss(
    "shard_sums",
    ROWWISE,
    ("input", "target", "target"),
    rowwise.shard_sums,
    label_input=2,
    outputs=5,
)
FAST_AP = _on_pairs("fast_ap")
SUPCON = _on_pairs("supcon")
NT_XENT = _on_pairs("nt_xent")
INFO_NCE = _on_pairs("info_nce")
SIGLIP = _on_pairs("siglip")

BY_NAME = {loss.name: loss for loss in tuple(globals().values()) if isinstance(loss, Loss)}

VALUE_L1 = replace(VALUE, name=L1.name)
VALUE_SMOOTH_L1 = replace(VALUE, name=SMOOTH_L1.name)

# torch computes these from several ops, of which autocast widens fewer.
WEIGHTED_MSE = replace(MSE, autocast=OFF_THE_CPU)
WEIGHTED_L1 = replace(L1, autocast=OFF_THE_CPU)
WEIGHTED_L1_TERMS = replace(L1, autocast=NOWHERE)
TRIPLET_WITH_DISTANCE = replace(
    TRIPLET_MARGIN, autocast=OFF_THE_CPU, torch_op=_torch_ops.triplet_with_distance
)
