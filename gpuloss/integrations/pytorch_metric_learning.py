"""A FastAP for pytorch-metric-learning's reducers, miners, regularizers and trainers."""

from typing import Any

from pytorch_metric_learning import losses, reducers
from pytorch_metric_learning.utils import common_functions, loss_and_miner_utils
from torch import Tensor

from gpuloss import functional
from gpuloss._batches import count_matches

__all__ = ["FastAPLoss"]


class FastAPLoss(losses.FastAPLoss):  # type: ignore[misc]
    """Takes the same arguments as the library's, and also a gallery: `ref_emb` and `ref_labels`.

    As there, a miner's result weights each anchor by how often it appears.
    """

    def __init__(self, num_bins: int = 10, **keywords: Any) -> None:
        super().__init__(num_bins, **keywords)
        if self.distance.power != 2:
            raise ValueError(f"distance must have power 2, but has {self.distance.power}")

    def compute_loss(
        self,
        embeddings: Tensor,
        labels: Tensor,
        indices_tuple: tuple[Tensor, ...] | None,
        ref_emb: Tensor,
        ref_labels: Tensor,
    ) -> dict[str, dict[str, Any]]:
        common_functions.labels_required(labels)
        # The library passes the batch itself where there is no gallery.
        own = ref_emb is embeddings and ref_labels is labels
        if not own and indices_tuple is not None:
            raise ValueError(
                "indices_tuple must be None with ref_emb: FastAP ranks the whole gallery, and "
                "cannot leave out the pairs that the indices do"
            )
        gallery: dict[str, Any] = {} if own else {"ref_emb": ref_emb, "ref_labels": ref_labels}
        plain_mean = type(self.reducer) is reducers.MeanReducer and not self.reducer.collect_stats
        if plain_mean and indices_tuple is None:  # it spares a product, and never waits for the GPU
            mean = functional.fast_ap_loss(embeddings, labels, self.num_bins, **gallery)
            return {"loss": {"losses": mean, "indices": None, "reduction_type": "already_reduced"}}

        terms = functional.fast_ap_loss(
            embeddings, labels, self.num_bins, reduction="none", **gallery
        )
        counted = (count_matches(labels, ref_labels) > int(own)) | terms.isnan()
        indices = counted.nonzero()[:, 0]
        if len(indices) == 0:
            nothing: dict[str, dict[str, Any]] = self.zero_losses()
            return nothing
        weights = loss_and_miner_utils.convert_to_weights(indices_tuple, labels, terms.dtype)
        weighted = (terms * weights)[indices]
        return {"loss": {"losses": weighted, "indices": indices, "reduction_type": "element"}}
