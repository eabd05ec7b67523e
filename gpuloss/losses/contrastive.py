"""Queries and keys: contrastive losses on all their pairs."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo

from gpuloss._distributed.batches import Batch
from gpuloss._runtime import checks, pairs
from gpuloss._runtime.dispatch import as_tensor
from gpuloss._runtime.formulas import reject
from gpuloss._runtime.keywords import PairKeywords, PairStep, Settings, Unpack
from gpuloss._runtime.loss import NONE, Loss
from gpuloss._runtime.modules import PairLoss
from gpuloss._runtime.pairs import Reduction
from gpuloss._runtime.public import public

__all__ = ["InfoNCELoss", "SigLIPLoss", "info_nce_loss", "siglip_loss"]


def _info_nce_terms(
    inputs: Sequence[Tensor], kept: Tensor | None, scale: float, symmetric: float
) -> pairs.Terms:
    queries, keys = pairs.sides(inputs, None if symmetric else kept)
    logits = pairs.logits_of(queries, keys, inputs, scale)
    targets = pairs.with_axes(inputs, 1)
    if not targets:
        terms = -logits.log_softmax(1).diagonal()
        return (terms - logits.log_softmax(0).diagonal()) / 2 if symmetric else terms, None
    target = targets[0].long() if kept is None else torch.where(kept, targets[0].long(), 0)
    outside = (target < 0) | (target >= keys.shape[0])
    reject(outside, IndexError, "An index in target is out of bounds for the keys")
    return -logits.log_softmax(1).gather(1, target[:, None]).squeeze(1), None


def _siglip_terms(
    inputs: Sequence[Tensor], kept: Tensor | None, scale: float, bias: float
) -> pairs.Terms:
    queries, keys = pairs.sides(inputs, kept)
    numbers = pairs.with_axes(inputs, 0)
    logits = pairs.logits_of(queries, keys, inputs, scale) + (
        numbers[1] + bias if numbers[1:] else bias
    )
    return -F.logsigmoid(torch.where(pairs.diagonal(logits), logits, -logits)).sum(1), None


INFO_NCE = pairs.declare("info_nce", _info_nce_terms)
SIGLIP = pairs.declare("siglip", _siglip_terms)


def _require_diagonal(queries: Tensor, keys: Tensor, reason: str) -> None:
    if keys.shape[0] < queries.shape[0]:
        raise ValueError(
            f"{reason}, each query needs its key, but queries has shape {list(queries.shape)} "
            f"and keys has {list(keys.shape)}"
        )


def _add_number(name: str, value: Tensor | float, neutral: float, to: dict[str, Tensor]) -> float:
    """A tensor joins the inputs. Returns the core's parameter."""
    if isinstance(value, Tensor):
        to[name] = pairs.learned(name, value)
    elif torch.compiler.is_compiling():
        to[name] = pairs.varying(checks.number(name, value), to["queries"])
    else:
        return checks.number(name, value)
    return neutral


def _kept_targets(target: Tensor, mask: Tensor | None) -> Tensor:
    kept = checks.flat_mask(mask, target.shape, target)
    return target.long() if kept is None else torch.where(kept != 0, target.long(), 0)


@_disable_dynamo
def _run_on_ranks(
    group: object,
    loss: Loss,
    inputs: dict[str, Tensor],
    parameters: tuple[float, ...],
    reduction: Reduction,
    turns: bool,
) -> Tensor:
    keys, settings = inputs["keys"], (loss.name, turns, *parameters, *reduction.settings())
    batch = Batch(group, (keys, *inputs.values()), settings)
    gathered = {**inputs, "keys": batch.gather(keys)}
    if "target" in inputs:
        outside = _kept_targets(inputs["target"], reduction.mask) >= len(keys)
        reject(outside, IndexError, "An index in target is out of bounds for this rank's keys")
    return batch.run(loss, gathered, parameters, reduction)


def _run(
    loss: Loss,
    inputs: dict[str, Tensor],
    parameters: tuple[float, ...],
    reduction: Reduction,
    group: object,
    turns: bool = False,
) -> Tensor:
    """`turns` says that the other direction follows."""
    if group is None:
        return pairs.run(loss, inputs, parameters, reduction)
    result: Tensor = _run_on_ranks(group, loss, inputs, parameters, reduction, turns)
    return result


def _run_each_way(
    inputs: dict[str, Tensor], scale: float, reduction: Reduction, group: object
) -> Tensor:
    """Two calls, for what the core's symmetric pass does not take."""
    dtype, wide = pairs.result_dtype(INFO_NCE, inputs, reduction)
    unrounded = Reduction(reduction.code, reduction.mask, reduction.divisor, wide)
    if "scale" in inputs and inputs["scale"].is_floating_point():  # its two gradients may cancel
        inputs = {**inputs, "scale": inputs["scale"].to(wide)}
    forth = _run(INFO_NCE, inputs, (scale, 0.0), unrounded, group, turns=True)
    queries, keys = inputs["queries"], inputs["keys"]
    if "target" in inputs:
        answers = keys[_kept_targets(inputs["target"], reduction.mask)]
    else:
        answers = keys[: queries.shape[0]]
    turned = {name: value for name, value in inputs.items() if name != "target"}
    turned["queries"], turned["keys"] = answers, queries
    return ((forth + _run(INFO_NCE, turned, (scale, 0.0), unrounded, group)) / 2).to(dtype)


@public
def info_nce_loss(
    queries: Tensor,
    keys: Tensor,
    target: Tensor | None = None,
    *,
    scale: Tensor | float = 20.0,
    symmetric: bool = False,
    reduction: str = "mean",
    batch_group: "torch.distributed.ProcessGroup | None" = None,
    **keywords: Unpack[PairKeywords],
) -> Tensor:
    """The cross-entropy of scale * queries @ keys.T, without ever holding that matrix.

    `queries` is [N, D] and `keys` [M, D]; neither is normalised. `target` [N] names each query's
    key, by default the one at its own index. `scale` may be a learned tensor.

    With `symmetric`, that key also ranks all queries, and a term is the mean of both directions.
    This is CLIP's loss. With `batch_group`, the other ranks' rows are further negatives, and
    `target` counts this rank's keys.
    """
    reducing = Reduction(checks.reduction(reduction), **keywords)
    pairs.check_matrices(queries=queries, keys=keys)
    inputs = {"queries": queries, "keys": keys}
    if target is None:
        _require_diagonal(queries, keys, "Without a target")
    else:
        inputs["target"] = pairs.indices_per_row("target", target, "queries", queries, "keys")
    factor = _add_number("scale", scale, 1.0, inputs)
    if symmetric and (target is not None or batch_group is not None or reducing.code == NONE):
        return _run_each_way(inputs, factor, reducing, batch_group)
    return _run(INFO_NCE, inputs, (factor, 1.0 if symmetric else 0.0), reducing, batch_group)


@public
def siglip_loss(
    queries: Tensor,
    keys: Tensor,
    scale: Tensor | float,
    bias: Tensor | float,
    *,
    reduction: str = "mean",
    batch_group: "torch.distributed.ProcessGroup | None" = None,
    **keywords: Unpack[PairKeywords],
) -> Tensor:
    """The sigmoid loss (Zhai et al., 2023) of `queries` [N, D] and `keys` [M, D].

    A query's term is -sum(logsigmoid(+-(scale * dot product + bias))) over all keys, with + for the
    key at its own index. Rows are not normalised. `scale` and `bias` may be learned tensors. With
    `batch_group`, the other ranks' keys are further negatives.
    """
    reducing = Reduction(checks.reduction(reduction), **keywords)
    pairs.check_matrices(queries=queries, keys=keys)
    if batch_group is not None:
        _require_diagonal(queries, keys, "With batch_group")
    inputs = {"queries": queries, "keys": keys}
    factor = _add_number("scale", scale, 1.0, inputs)
    if isinstance(bias, Tensor) and "scale" not in inputs:  # the core knows a bias by its place
        inputs["scale"] = as_tensor(1.0, torch.float32, queries.device)
    parameters = (factor, _add_number("bias", bias, 0.0, inputs))
    return _run(SIGLIP, inputs, parameters, reducing, batch_group)


class InfoNCELoss(PairLoss):
    """InfoNCE, or with `symmetric` CLIP's loss. See `gpuloss.functional.info_nce_loss`."""

    def __init__(
        self,
        *,
        scale: Tensor | float = 20.0,
        symmetric: bool = False,
        batch_group: "torch.distributed.ProcessGroup | None" = None,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(batch_group=batch_group, **settings)
        self.scale = scale
        self.symmetric = symmetric

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        target: Tensor | None = None,
        *,
        scale: Tensor | float | None = None,
        **step: Unpack[PairStep],
    ) -> Tensor:
        """A `scale` given here, such as a learned one, replaces the constructor's."""
        return info_nce_loss(
            queries,
            keys,
            target,
            scale=self.scale if scale is None else scale,
            symmetric=self.symmetric,
            **self.settings(),
            **step,
        )


class SigLIPLoss(PairLoss):
    """The sigmoid loss on all pairs. See `gpuloss.functional.siglip_loss`."""

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        scale: Tensor | float,
        bias: Tensor | float,
        **step: Unpack[PairStep],
    ) -> Tensor:
        return siglip_loss(queries, keys, scale, bias, **self.settings(), **step)
