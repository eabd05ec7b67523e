import torch
from torch import Tensor

from gpuloss import _checks
from gpuloss._dispatch import run
from gpuloss._extension import core
from gpuloss._public import public
from gpuloss._table import FAST_AP

_MAX_BINS = core.MAX_BINS


def _parameters(num_bins: int, binning: str) -> tuple[float, float]:
    if _checks.integer("num_bins", num_bins) < 1:
        raise ValueError(f"num_bins must be at least 1, but is {num_bins}")
    if binning not in ("edges", "centers"):
        raise ValueError(f"binning must be 'edges' or 'centers', not {binning!r}")
    return float(num_bins), 1.0 if binning == "centers" else 0.0


@public
def fast_ap_loss(
    embeddings: Tensor,
    labels: Tensor,
    num_bins: int = 10,
    *,
    binning: str = "edges",
    reduction: str = "mean",
    mask: Tensor | None = None,
    divisor: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """1 - average precision for each row of `embeddings` [N, D] as a query against the others.

    This is FastAP (Cakir et al., CVPR 2019), which ranks by soft histograms of the squared
    distances between L2-normalised rows. Rows with equal `labels` [N] are positives.

    binning="edges" is the published loss, averaged over the anchors that have a positive. Prefer it
    to "centers", which can push a close positive pair apart. `mask` drops a row as an anchor; it
    is still ranked by the others.
    """
    code = _checks.reduction(reduction)
    _checks.tensors(FAST_AP, embeddings, labels)
    parameters = _parameters(num_bins, binning)
    if embeddings.dim() != 2:
        raise ValueError(f"embeddings must be [N, D], but has shape {list(embeddings.shape)}")
    if labels.shape != embeddings.shape[:1]:
        raise ValueError(
            f"labels must have one entry per embedding, but has shape {list(labels.shape)} "
            f"where embeddings has {list(embeddings.shape)}"
        )
    if labels.dtype == torch.uint64:
        labels = labels.view(torch.int64)
    elif labels.requires_grad:
        labels = labels.detach()
    gap = f"num_bins is past the limit of {_MAX_BINS}" if num_bins > _MAX_BINS else None
    inputs = (embeddings, labels)
    return run(FAST_AP, inputs, parameters, code, mask, divisor, out_dtype, gap=gap)
