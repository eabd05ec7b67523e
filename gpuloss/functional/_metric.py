"""The losses on labelled embeddings."""

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from gpuloss import _checks, _dtypes, _pairs
from gpuloss._batches import Batch, count_matches
from gpuloss._extension import core
from gpuloss._pairs import Reduction
from gpuloss._public import public
from gpuloss._table import FAST_AP, NT_XENT, SUPCON, Loss
from gpuloss.reference.common import reject

_MAX_BINS = core.MAX_BINS


def _labelled(
    embeddings: Tensor, labels: Tensor, ref_emb: Tensor | None, ref_labels: Tensor | None
) -> dict[str, Tensor]:
    if (ref_emb is None) != (ref_labels is None):
        missing = "ref_emb" if ref_emb is None else "ref_labels"
        raise ValueError(f"ref_emb and ref_labels go together, but {missing} is None")
    gallery = {} if ref_emb is None else {"ref_emb": ref_emb}
    _pairs.check_matrices(embeddings=embeddings, **gallery)
    labels = _pairs.one_per_row("labels", labels, "embeddings", embeddings)
    if ref_emb is not None:
        gallery["ref_labels"] = _pairs.one_per_row("ref_labels", ref_labels, "ref_emb", ref_emb)
    return {"embeddings": embeddings, "labels": labels, **gallery}


@_disable_dynamo
def _run_on_ranks(
    group: object,
    loss: Loss,
    inputs: dict[str, Tensor],
    options: tuple[float, ...],
    reduction: Reduction,
    gap: str | None,
) -> Tensor:
    own, labels = "ref_emb" not in inputs, inputs["labels"]
    rows = inputs.get("ref_emb", inputs["embeddings"])
    batch = Batch(group, (rows, *inputs.values()), (loss.name, *options, *reduction.settings()))
    row_labels = inputs.get("ref_labels", labels)
    all_labels = batch.gather(row_labels if row_labels.is_floating_point() else row_labels.long())
    gathered = {**inputs, "ref_emb": batch.gather(rows), "ref_labels": all_labels}

    def count() -> Tensor:
        matches = count_matches(labels, all_labels)
        positives = (matches - int(own)).clamp_min(0)
        if loss is SUPCON:
            return (positives > 0) & (matches < len(all_labels))
        return positives if loss is NT_XENT else positives > 0

    counts_all = loss is FAST_AP and options[1]
    parameters = (*options, float(own))
    return _pairs.run_on_batch(
        batch, loss, gathered, parameters, reduction, None if counts_all else count, gap
    )


def _run(
    loss: Loss,
    inputs: dict[str, Tensor],
    options: tuple[float, ...],
    reduction: Reduction,
    group: object,
    gap: str | None = None,
) -> Tensor:
    if group is None:
        return _pairs.run(loss, inputs, (*options, 0.0), reduction, gap)
    result: Tensor = _run_on_ranks(group, loss, inputs, options, reduction, gap)
    return result


def _run_at(
    temperature: Tensor | float,
    loss: Loss,
    inputs: dict[str, Tensor],
    reduction: Reduction,
    group: object,
) -> Tensor:
    if not isinstance(temperature, Tensor):
        number = _checks.positive("temperature", temperature)
        if not torch.compiler.is_compiling():
            return _run(loss, inputs, (1 / number,), reduction, group)
        temperature = _pairs.varying(number, inputs["embeddings"])
    else:
        reject(temperature <= 0, ValueError, "temperature must be positive")
    wide = _dtypes.arithmetic(_pairs.result_dtype(loss, inputs, reduction)[1], temperature.dtype)
    inverse = _pairs.learned("temperature", temperature).to(wide).reciprocal()
    return _run(loss, {**inputs, "temperature": inverse}, (1.0,), reduction, group)


@public
def fast_ap_loss(
    embeddings: Tensor,
    labels: Tensor,
    num_bins: int = 10,
    *,
    binning: str = "edges",
    ref_emb: Tensor | None = None,
    ref_labels: Tensor | None = None,
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    batch_group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """1 - average precision for each row of `embeddings` [N, D] as a query against the others.

    This is FastAP (Cakir et al., CVPR 2019), which ranks by soft histograms of the squared
    distances between L2-normalised rows. Rows with equal `labels` [N] are positives. With a
    gallery, `ref_emb` [M, D] and `ref_labels` [M], each query ranks all of that instead.

    binning="edges" is the published loss, averaged over the anchors that have a positive. Prefer it
    to "centers", which can push a close positive pair apart. `mask` drops a row as an anchor; it
    is still ranked by the others. With `batch_group`, this rank's rows meet those of all ranks.
    """
    reducing = Reduction(_checks.reduction(reduction), mask, divisor, out_dtype)
    inputs = _labelled(embeddings, labels, ref_emb, ref_labels)
    if _checks.integer("num_bins", num_bins) < 1:
        raise ValueError(f"num_bins must be at least 1, but is {num_bins}")
    if binning not in ("edges", "centers"):
        raise ValueError(f"binning must be 'edges' or 'centers', not {binning!r}")
    gap = f"num_bins is past the limit of {_MAX_BINS}" if num_bins > _MAX_BINS else None
    options = (float(num_bins), 1.0 if binning == "centers" else 0.0)
    return _run(FAST_AP, inputs, options, reducing, batch_group, gap)


@public
def supcon_loss(
    embeddings: Tensor,
    labels: Tensor,
    temperature: Tensor | float = 0.1,
    *,
    ref_emb: Tensor | None = None,
    ref_labels: Tensor | None = None,
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    batch_group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """The supervised contrastive loss (Khosla et al., 2020) of `embeddings` [N, D].

    Each anchor takes a softmax of cosine / `temperature` over the other rows. Its term is minus the
    mean log-probability of those with its label. "mean" is over the anchors that have a positive
    and a negative. `temperature` may be a learned tensor. The keywords are `fast_ap_loss`'s.
    """
    reducing = Reduction(_checks.reduction(reduction), mask, divisor, out_dtype)
    inputs = _labelled(embeddings, labels, ref_emb, ref_labels)
    return _run_at(temperature, SUPCON, inputs, reducing, batch_group)


@public
def nt_xent_loss(
    embeddings: Tensor,
    labels: Tensor,
    temperature: Tensor | float = 0.07,
    *,
    ref_emb: Tensor | None = None,
    ref_labels: Tensor | None = None,
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    batch_group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """SimCLR's loss (Chen et al., 2020) of `embeddings` [N, D], for any number of positives.

    Each positive pair has the cross-entropy of cosine / `temperature` against its anchor's
    negatives. An anchor's term is the sum over its positives, and "mean" is over the positive
    pairs. `temperature` may be a learned tensor. The keywords are `fast_ap_loss`'s.
    """
    reducing = Reduction(_checks.reduction(reduction), mask, divisor, out_dtype)
    inputs = _labelled(embeddings, labels, ref_emb, ref_labels)
    return _run_at(temperature, NT_XENT, inputs, reducing, batch_group)
