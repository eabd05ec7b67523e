"""Linear cross-entropy: losses that take in the linear layer before them."""

import functools
import math
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _WeightedLoss

from gpuloss._distributed import sharded_heads, sharded_tokens, shards
from gpuloss._runtime import checks, dtypes
from gpuloss._runtime.dispatch import refuse_if_native, result_dtype
from gpuloss._runtime.heads import dispatch
from gpuloss._runtime.heads.call import Call, Head, whole_logits
from gpuloss._runtime.keywords import Keywords, Step, Unpack
from gpuloss._runtime.loss import NONE
from gpuloss._runtime.modules import DropIn, HoldsGroup
from gpuloss._runtime.public import public
from gpuloss.losses.classes import (
    CROSS_ENTROPY,
    SOFT_CROSS_ENTROPY,
    check_class_weight,
    check_probabilities,
    cross_entropy,
    cross_entropy_options,
    fitted_target,
    ignoring,
)
from gpuloss.losses.tokens import CAPPED_TOKEN_STATS

__all__ = [
    "AdaptiveLogSoftmaxWithLoss",
    "LinearCrossEntropyLoss",
    "LinearCrossEntropyStats",
    "linear_cross_entropy",
]


class LinearCrossEntropyStats(NamedTuple):
    """What `gpuloss.functional.linear_cross_entropy` returns with `return_stats`.

    `accuracy` is the share of the kept tokens whose class has the first largest logit, and
    `entropy` is their mean entropy. Only `loss` has a gradient.
    """

    loss: Tensor
    accuracy: Tensor
    entropy: Tensor


def _strip_rows(options: Any) -> int:
    if options is not None and not hasattr(options, "batch_chunk_size"):
        raise TypeError(f"options must be LinearCrossEntropyOptions, not {type(options).__name__}")
    if options is None or options.batch_chunk_size is None:
        return 0
    rows = checks.integer("options.batch_chunk_size", options.batch_chunk_size)
    if rows < 1:
        raise ValueError(f"options.batch_chunk_size must be positive, but is {rows}")
    return rows


def _class_targets(head: Head, target: Tensor) -> Tensor:
    terms = head.input.shape[:-1]
    if len(terms) < 2:
        return fitted_target([*terms, head.weight.shape[0]], target)
    if not checks.same_shape(target.shape, terms):
        raise ValueError(
            f"target must have shape {list(terms)} for input {list(head.input.shape)}, or "
            f"{[*terms, head.weight.shape[0]]} for probabilities, "
            f"but has shape {list(target.shape)}"
        )
    return target


def _is_usual(head: Head, target: Tensor) -> bool:
    input = head.input
    return (
        input.dim() == 2
        and target.dim() == 1
        and target.shape[0] == input.shape[0]
        and target.device == input.device
    )


def _logits_with_more_axes(
    head: Head, target: Tensor, ignore_index: int, mask: Tensor | None
) -> Tensor:
    """[N, C, d1, ...], for a weight of [C, d1, ..., H]."""
    input, weight, bias = head
    if input.dim() != 2:
        raise RuntimeError(
            f"K-dimensional loss defined by linear_weight shape {tuple(weight.shape)} requires "
            f"batched input, (N, {input.shape[-1]}), got {'unbatched ' * (input.dim() == 1)}input "
            f"with shape {tuple(input.shape)}"
        )
    terms = (input.shape[0], *weight.shape[1:-1])
    kept = input.new_ones(terms, dtype=torch.bool)
    if checks.same_shape(target.shape, terms):
        kept = target.to(input.device).long() != ignore_index
    if mask is not None:
        checks.mask(mask, terms)
        kept = kept & (mask.to(input.device) != 0)
    flat = Head(input, weight.flatten(0, -2), None if bias is None else bias.flatten())
    logits = whole_logits(flat, dispatch.autocast_dtype(input), kept.flatten(1).any(1))
    return logits.view(input.shape[0], *weight.shape[:-1])


def _small_logits(
    head: Head, others: list[Tensor], ignore_index: int, code: int, softcap: float | None
) -> Tensor | None:
    """The host's time decides here, so either this call or cross_entropy's is remembered."""
    in_torch_ops = dispatch.suits_torch_ops(head)
    # A cap would hide an infinite input from the weight's gradient. Single terms must be more exact
    # than one product of halves is.
    if softcap is None and (in_torch_ops or code != NONE):
        logits = dispatch.logits_for_the_core(CROSS_ENTROPY, head, others)
        if logits is not None:
            return logits
    if not in_torch_ops:
        return None
    kept = others[0].long() != ignore_index if head.is_trained() else None
    return whole_logits(head, dispatch.autocast_dtype(head.input), kept)


def _evaluate(
    shard: shards.Vocabulary | None, expect_grad: Tensor | float | None, stats: bool, call: Call
) -> list[Tensor]:
    """The loss, then with `stats` its accuracy and its entropy."""
    statistics: list[Tensor] = []
    if shard is None:
        results = dispatch.evaluate(call, expect_grad, statistics if stats else None)
    else:
        results = [sharded_heads.evaluate(shard, call)]
    if not stats:
        return results
    with torch.no_grad():
        if shard is not None:
            of_tokens = call._replace(
                name=CAPPED_TOKEN_STATS.name,
                tensors=call.tensors[:2] + call.tensors[call.input_count() :],
                parameters=[call.parameters[0], *call.parameters[-2:]],
                reduction=NONE,
                divisor=None,
                dtype=dtypes.arithmetic(call.dtype),
            )
            statistics = sharded_tokens.of_head(shard, of_tokens)
        entropies, argmax, kept = statistics[0][1], statistics[0][3], call.kept()
        assert kept is not None
        totals = ((kept & (argmax.long() == call.tensors[1])).sum(), entropies.sum())
        count, dtype = kept.sum().clamp_min(1), dtypes.arithmetic(call.dtype)
        return results + [total.to(dtype) / count for total in totals]


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
    skip_ignored: bool = False,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    return_stats: Literal[False] = False,
    **keywords: Unpack[Keywords],
) -> Tensor: ...
@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
    skip_ignored: bool = False,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    return_stats: Literal[True],
    **keywords: Unpack[Keywords],
) -> LinearCrossEntropyStats: ...
@public
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
    skip_ignored: bool = False,
    vocab_group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    return_stats: bool = False,
    **keywords: Unpack[Keywords],
) -> Tensor | LinearCrossEntropyStats:
    """`cross_entropy` of linear(input, linear_weight, linear_bias), without holding those logits.

    `input` is [..., H] and `linear_weight` [C, H]. `target` holds class indices [...] or
    probabilities [..., C]. With indices, an `ignore_index` of None means -100. Of torch's
    `options`, only `batch_chunk_size` has an effect: it sets the tokens in a strip.

    On Hopper, ignored and masked tokens cost no product. `skip_ignored` gives other GPUs that too,
    and waits for the device once to count them. With `vocab_group`, this rank has the classes from
    `vocab_start` on. With `return_stats`, which needs class indices, the result is a
    `gpuloss.LinearCrossEntropyStats`.
    """
    code = checks.reduction(reduction)
    head = Head(input, linear_weight, linear_bias)
    dispatch.check_head(dispatch.NAMES, head)
    checks.tensors(CROSS_ENTROPY, input, target, weight)
    strip_rows, shard = _strip_rows(options), shards.vocabulary(vocab_group, vocab_start)
    terms = input.shape[:-1]
    soft = checks.same_shape(target.shape, (*terms, *linear_weight.shape[:-1]))
    if soft and ignore_index is not None:
        raise RuntimeError("ignore_index cannot be specified when target contains probabilities")
    ignore_index = -100 if ignore_index is None else checks.integer("ignore_index", ignore_index)
    if return_stats and (soft or linear_weight.dim() > 2):
        raise ValueError("return_stats needs class indices, and a linear_weight with 2 axes")
    others = [target] if weight is None else [target, weight]
    logits, mask = None, keywords.get("mask")
    if linear_weight.dim() > 2:
        if shard is not None:
            raise ValueError(
                f"vocab_group needs a linear_weight with 2 axes, not {linear_weight.dim()}"
            )
        logits = _logits_with_more_axes(head, target, ignore_index, mask)
    elif (
        shard is None
        and mask is None
        and not (skip_ignored or return_stats)
        and _is_usual(head, target)
        and dispatch.is_small(head, strip_rows)
    ):
        logits = _small_logits(head, others, ignore_index, code, softcap)
    loss = SOFT_CROSS_ENTROPY if soft else CROSS_ENTROPY
    if logits is not None:
        if dispatch.has_halves(head):  # the result has the dtype that rounded logits would give
            rounded = torch.empty(0, dtype=head.dtype(dispatch.autocast_dtype(input)))
            keywords["out_dtype"] = result_dtype(
                loss, (rounded, *others), input, keywords.get("out_dtype")
            )
        return cross_entropy(
            logits,
            target,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=softcap,
            logit_scale=logit_scale,
            z_loss=z_loss,
            **keywords,
        )
    parameters = cross_entropy_options(label_smoothing, z_loss, logit_scale, softcap)
    if weight is not None:
        check_class_weight(weight, linear_weight.shape[0])
    if soft:
        check_probabilities(target)
    else:
        target, ignored = ignoring(_class_targets(head, target), ignore_index)
        others[0], parameters = target, (ignored, *parameters)
        if weight is not None:
            checks.constant("weight", weight)
    call = dispatch.make_call(loss, [head], others, parameters, code, keywords, strip_rows)
    evaluate = functools.partial(_evaluate, shard, keywords.get("expect_grad"), return_stats)
    results = dispatch.run(call, terms, skip_ignored, evaluate)
    return LinearCrossEntropyStats(*results) if return_stats else results[0]


if TYPE_CHECKING or not hasattr(nn, "LinearCrossEntropyLoss"):  # torch has it from 2.13 on
    _Base = _WeightedLoss
else:
    _Base = nn.LinearCrossEntropyLoss


class LinearCrossEntropyLoss(DropIn, HoldsGroup, _Base):
    """torch 2.13's class, fused. See `gpuloss.functional.linear_cross_entropy`.

    It owns the layer, as `linear`. With `vocab_group`, `num_classes` counts this rank's classes.
    """

    softcap: float | None = None
    logit_scale: float = 1.0
    z_loss: float = 0.0
    skip_ignored: bool = False
    vocab_group: "torch.distributed.ProcessGroup | None" = None
    vocab_start: int | None = None
    return_stats: Any = False  # decides forward's type

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: Any = None,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        z_loss: float = 0.0,
        skip_ignored: bool = False,
        vocab_group: "torch.distributed.ProcessGroup | None" = None,
        vocab_start: int | None = None,
        out_dtype: torch.dtype | None = None,
        return_stats: bool = False,
    ) -> None:
        if weight is not None and weight.shape != (num_classes,):
            raise RuntimeError(
                f"expected weight shape to be {(num_classes,)}, got {tuple(weight.shape)}"
            )
        if not 0 <= label_smoothing <= 1:
            raise RuntimeError(
                f"expected label_smoothing to be in range [0, 1], got {label_smoothing}"
            )
        _WeightedLoss.__init__(self, weight, reduction=reduction)  # the same in every torch
        self.num_classes = num_classes
        self.out_features = out_features
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.linear = nn.Linear(
            in_features, num_classes * math.prod(out_features), bias, device, dtype
        )
        self.options = options
        self.softcap = softcap
        self.logit_scale = logit_scale
        self.z_loss = z_loss
        self.skip_ignored = skip_ignored
        self.vocab_group = vocab_group
        self.vocab_start = vocab_start
        self.out_dtype = out_dtype
        self.return_stats = return_stats

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        **step: Unpack[Step],
    ) -> Any:
        linear_weight: Tensor = self.linear.weight
        linear_bias: Tensor | None = self.linear.bias
        if self.out_features:
            classes = (self.num_classes, *self.out_features)
            linear_weight = linear_weight.unflatten(0, classes)
            linear_bias = None if linear_bias is None else linear_bias.unflatten(0, classes)
        return linear_cross_entropy(
            input,
            linear_weight,
            target,
            linear_bias=linear_bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            options=self.options,
            softcap=self.softcap,
            logit_scale=self.logit_scale,
            z_loss=self.z_loss,
            skip_ignored=self.skip_ignored,
            vocab_group=self.vocab_group,
            vocab_start=self.vocab_start,
            out_dtype=self.out_dtype,
            return_stats=self.return_stats,
            **step,
        )

    def extra_repr(self) -> str:
        shown = {
            "in_features": self.linear.in_features,
            "num_classes": self.num_classes,
            "out_features": self.out_features,
            "bias": self.linear.bias is not None,
        }
        for name in ("reduction", "ignore_index", "label_smoothing", "options"):
            shown[name] = getattr(self, name)
        return ", ".join(f"{name}={value}" for name, value in shown.items())


class AdaptiveLogSoftmaxWithLoss(DropIn, nn.AdaptiveLogSoftmaxWithLoss):
    """torch's class, with its arguments and methods. It is not fused.

    `input_` is [N, in_features] and `target_` [N]. The result is torch's named tuple of each
    target's log-probability, `output`, and their negated mean, `loss`.
    """

    def forward(self, input_: Tensor, target_: Tensor) -> Any:
        refuse_if_native("AdaptiveLogSoftmaxWithLoss", "it has no kernel")
        return super().forward(input_, target_)
