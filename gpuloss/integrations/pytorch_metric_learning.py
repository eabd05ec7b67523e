"""A FastAP for the reducers, miners, regularizers and trainers of pytorch-metric-learning."""

import importlib
from typing import Any

from pytorch_metric_learning import losses, reducers
from torch import Tensor

from gpuloss import functional
from gpuloss._distributed.batches import count_matches

__all__ = ["FastAPLoss"]

_VERSION_2 = hasattr(losses.FastAPLoss, "zero_losses")
_indexing = importlib.import_module(
    f"pytorch_metric_learning.utils.{'loss_and_miner_utils' if _VERSION_2 else 'indexing'}"
)


def _gallery(
    embeddings: Tensor, labels: Tensor, ref_emb: Tensor | None, ref_labels: Tensor | None
) -> dict[str, Any]:
    """Version 2 passes the batch itself where there is none."""
    if ref_emb is None or (_VERSION_2 and ref_emb is embeddings and ref_labels is labels):
        return {}
    return {"ref_emb": ref_emb, "ref_labels": ref_labels}


class FastAPLoss(losses.FastAPLoss):  # type: ignore[misc]
    """Takes the same arguments as the library's, and also a gallery: `ref_emb` and `ref_labels`.

    As there, a miner's result weights each anchor by how often it appears.
    """

    supports_mat = False  # a matrix of distances is what this does without

    def __init__(self, num_bins: int = 10, **keywords: Any) -> None:
        super().__init__(num_bins, **keywords)
        if self.distance.power != 2:
            raise ValueError(f"distance must have power 2, but has {self.distance.power}")

    def forward(
        self,
        embeddings: Tensor,
        labels: Any = None,
        indices_tuple: tuple[Tensor, ...] | None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
        **keywords: Any,
    ) -> Any:
        """A plain mean skips the reducer. That spares a product, and never waits for the GPU."""
        is_mean = type(self.reducer) is reducers.MeanReducer
        records = getattr(self.reducer, "collect_stats", False)
        adds = indices_tuple is not None or self.embedding_regularizer is not None or keywords
        if adds or records or not is_mean:
            return super().forward(
                embeddings, labels, indices_tuple, ref_emb, ref_labels, **keywords
            )
        gallery = _gallery(embeddings, labels, ref_emb, ref_labels)
        return functional.fast_ap_loss(embeddings, labels, self.num_bins, **gallery)

    def compute_loss(
        self,
        embeddings: Tensor,
        labels: Tensor,
        indices_tuple: tuple[Tensor, ...] | None,
        ref_emb: Tensor | None,
        ref_labels: Tensor | None,
    ) -> Any:
        gallery = _gallery(embeddings, labels, ref_emb, ref_labels)
        if gallery and indices_tuple is not None:
            raise ValueError(
                "indices_tuple must be None with ref_emb: FastAP ranks the whole gallery, and "
                "cannot leave out the pairs that the indices do"
            )
        terms = functional.fast_ap_loss(
            embeddings, labels, self.num_bins, reduction="none", **gallery
        )
        matches = count_matches(labels, gallery.get("ref_labels", labels))
        indices = ((matches > (0 if gallery else 1)) | terms.isnan()).nonzero()[:, 0]
        if _VERSION_2 and len(indices) == 0:
            return self.zero_losses()
        weighted = terms * _indexing.convert_to_weights(indices_tuple, labels, dtype=terms.dtype)
        term = {"losses": weighted[indices], "indices": indices, "reduction_type": "element"}
        return {"loss": term}
