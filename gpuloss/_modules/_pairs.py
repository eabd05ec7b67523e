"""The losses on all pairs of embeddings."""

from typing import Any

import torch
from torch import Tensor

from gpuloss import functional
from gpuloss._modules._base import HoldsGroup, OwnLoss


class _PairLoss(OwnLoss, HoldsGroup):
    def __init__(
        self,
        reduction: str,
        out_dtype: torch.dtype | None,
        batch_group: "torch.distributed.ProcessGroup | None",
    ) -> None:
        super().__init__(reduction, out_dtype)
        self.batch_group = batch_group

    def _keywords(self, mask: Tensor | None, divisor: Tensor | float | None) -> dict[str, Any]:
        return {
            "reduction": self.reduction,
            "mask": mask,
            "divisor": divisor,
            "out_dtype": self.out_dtype,
            "batch_group": self.batch_group,
        }


def _refuse_mined(indices_tuple: object) -> None:
    if indices_tuple is not None:
        raise ValueError(
            "indices_tuple must be None, since this loss takes all pairs. The FastAPLoss of "
            "gpuloss.integrations.pytorch_metric_learning takes a miner's result."
        )


class FastAPLoss(_PairLoss):
    """A smooth 1 - average precision for metric learning. See `gpuloss.functional.fast_ap_loss`."""

    def __init__(
        self,
        num_bins: int = 10,
        *,
        binning: str = "edges",
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
        batch_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(reduction, out_dtype, batch_group)
        self.num_bins = num_bins
        self.binning = binning

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        indices_tuple: None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
    ) -> Tensor:
        _refuse_mined(indices_tuple)
        return functional.fast_ap_loss(
            embeddings,
            labels,
            self.num_bins,
            binning=self.binning,
            ref_emb=ref_emb,
            ref_labels=ref_labels,
            **self._keywords(mask, divisor),
        )


class _TemperatureLoss(_PairLoss):
    temperature: Tensor | float

    def _function(self, *arguments: Any, **keywords: Any) -> Tensor:
        raise NotImplementedError

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        indices_tuple: None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
        *,
        temperature: Tensor | float | None = None,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
    ) -> Tensor:
        """A `temperature` given here, such as a learned one, replaces the constructor's."""
        _refuse_mined(indices_tuple)
        return self._function(
            embeddings,
            labels,
            self.temperature if temperature is None else temperature,
            ref_emb=ref_emb,
            ref_labels=ref_labels,
            **self._keywords(mask, divisor),
        )


class SupConLoss(_TemperatureLoss):
    """The supervised contrastive loss. See `gpuloss.functional.supcon_loss`."""

    _function = staticmethod(functional.supcon_loss)

    def __init__(
        self,
        temperature: Tensor | float = 0.1,
        *,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
        batch_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(reduction, out_dtype, batch_group)
        self.temperature = temperature


class NTXentLoss(_TemperatureLoss):
    """SimCLR's loss, for any number of positives. See `gpuloss.functional.nt_xent_loss`."""

    _function = staticmethod(functional.nt_xent_loss)

    def __init__(
        self,
        temperature: Tensor | float = 0.07,
        *,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
        batch_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(reduction, out_dtype, batch_group)
        self.temperature = temperature


class InfoNCELoss(_PairLoss):
    """InfoNCE, or with `symmetric` CLIP's loss. See `gpuloss.functional.info_nce_loss`."""

    def __init__(
        self,
        *,
        scale: Tensor | float = 20.0,
        symmetric: bool = False,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
        batch_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(reduction, out_dtype, batch_group)
        self.scale = scale
        self.symmetric = symmetric

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        target: Tensor | None = None,
        *,
        scale: Tensor | float | None = None,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
    ) -> Tensor:
        """A `scale` given here, such as a learned one, replaces the constructor's."""
        return functional.info_nce_loss(
            queries,
            keys,
            target,
            scale=self.scale if scale is None else scale,
            symmetric=self.symmetric,
            **self._keywords(mask, divisor),
        )


class SigLIPLoss(_PairLoss):
    """The sigmoid loss on all pairs. See `gpuloss.functional.siglip_loss`."""

    def __init__(
        self,
        *,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
        batch_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(reduction, out_dtype, batch_group)

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        scale: Tensor | float,
        bias: Tensor | float,
        *,
        mask: Tensor | None = None,
        divisor: Tensor | float | None = None,
    ) -> Tensor:
        return functional.siglip_loss(queries, keys, scale, bias, **self._keywords(mask, divisor))
