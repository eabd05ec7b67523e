"""sentence-transformers' ranking loss, without its matrix of scores."""

import torch
import torch.distributed as dist
from sentence_transformers import util
from sentence_transformers.sentence_transformer import losses
from torch import Tensor

from gpuloss import functional
from gpuloss._runtime import dispatch, dtypes

__all__ = ["MultipleNegativesRankingLoss"]

_ONE_WAY, _BOTH_WAYS = {"query_to_doc"}, {"query_to_doc", "doc_to_query"}


class MultipleNegativesRankingLoss(losses.MultipleNegativesRankingLoss):
    """Takes the same arguments. Options that are not InfoNCE run the library's own code."""

    def _gap(self) -> str | None:
        if self.similarity_fct not in (util.cos_sim, util.dot_score):
            return "similarity_fct is neither cos_sim nor dot_score"
        if self.hardness_mode is not None and self.hardness_strength > 0:
            return f"hardness_mode is {self.hardness_mode!r}"
        directions = set(self.directions)
        symmetric = directions == _BOTH_WAYS and self.partition_mode == "per_direction"
        if directions == _ONE_WAY or symmetric:
            return None
        return f"directions {self.directions} share one softmax"

    def compute_loss_from_embeddings(self, embeddings: list[Tensor], labels: Tensor) -> Tensor:
        gap = self._gap()
        if gap:
            dispatch.refuse_if_native(type(self).__name__, gap)
        if gap or len(embeddings) < 2:
            return super().compute_loss_from_embeddings(embeddings, labels)
        queries, keys = embeddings[0], torch.cat(embeddings[1:])
        if self.similarity_fct is util.cos_sim:
            wide = dtypes.arithmetic(queries.dtype, keys.dtype)  # as in cos_sim
            queries, keys = (util.normalize_embeddings(x.to(wide)) for x in (queries, keys))
        gathers = self.gather_across_devices and dist.is_available() and dist.is_initialized()
        return functional.info_nce_loss(
            queries,
            keys,
            scale=self.scale,
            symmetric=set(self.directions) == _BOTH_WAYS,
            batch_group=dist.group.WORLD if gathers else None,
        )
