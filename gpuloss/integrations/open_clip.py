"""open_clip's two contrastive losses, with its constructors and calls. open_clip is not needed."""

from functools import partial

import torch.distributed as dist
from torch import Tensor, nn

from gpuloss import functional
from gpuloss._runtime import pairs
from gpuloss._runtime.backend import UnsupportedError

__all__ = ["ClipLoss", "SigLipLoss"]

# Methods of open_clip's classes that work on the matrix of pairs, which these never form.
_STEPS = ("get_ground_truth", "get_logits", "_loss", "_chunked_loss", "_loss_chunk")


class _Loss(nn.Module):
    def __init__(self, cache_labels: bool, rank: int, world_size: int) -> None:
        super().__init__()
        self.cache_labels = cache_labels
        self.rank = rank
        self.world_size = world_size

    def _check(self, images: Tensor, texts: Tensor) -> None:
        for name in _STEPS:
            if hasattr(self, name):
                raise UnsupportedError(
                    f"{type(self).__name__} defines {name}, which gpuloss's loss would never call. "
                    "Derive it from open_clip's class."
                )
        if images.shape[:1] != texts.shape[:1]:
            raise ValueError(
                "image_features and text_features must have as many rows, but have shapes "
                f"{list(images.shape)} and {list(texts.shape)}"
            )

    def _group(self) -> "dist.ProcessGroup | None":
        if self.world_size == 1:
            return None
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0
        if ranks != self.world_size:
            raise ValueError(
                f"world_size is {self.world_size}, but torch.distributed has {ranks} ranks"
            )
        return dist.group.WORLD


def _with_gradient_divided(features: Tensor, divisor: int) -> Tensor:
    return features.detach() + (features - features.detach()) / divisor


def _packed(loss: Tensor, output_dict: bool) -> Tensor | dict[str, Tensor]:
    return {"contrastive_loss": loss} if output_dict else loss


class ClipLoss(_Loss):
    """Replaces `open_clip.ClipLoss`. On several ranks, each returns the whole batch's loss."""

    def __init__(
        self,
        local_loss: bool = False,
        gather_with_grad: bool = False,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        use_horovod: bool = False,
    ) -> None:
        super().__init__(cache_labels, rank, world_size)
        if world_size > 1 and use_horovod:
            raise ValueError("use_horovod must be False: gpuloss needs torch.distributed")
        self.local_loss = local_loss
        self.gather_with_grad = gather_with_grad

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        logit_bias: Tensor | float | None = None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        self._check(image_features, text_features)
        images, texts = image_features, text_features
        info_nce = partial(functional.info_nce_loss, scale=logit_scale, batch_group=self._group())
        if self.world_size == 1 or self.gather_with_grad:
            loss = info_nce(images, texts, symmetric=True)
        elif self.local_loss:  # all that is gathered is a constant, even this rank's rows
            loss = (info_nce(images, texts.detach()) + info_nce(texts, images.detach())) / 2
        else:  # the rows get the gradient of this rank's copy of the loss alone
            images, texts = (_with_gradient_divided(x, self.world_size) for x in (images, texts))
            loss = info_nce(images, texts, symmetric=True)
        if isinstance(logit_bias, Tensor):  # no softmax depends on it, but DDP waits for a gradient
            loss = loss + 0 * pairs.learned("logit_bias", logit_bias).to(loss.dtype)
        return _packed(loss, output_dict)


class SigLipLoss(_Loss):
    """Replaces `open_clip.loss.SigLipLoss`. On several ranks, each returns the whole batch's loss.

    `dist_impl` and `chunk_size` change nothing, as they do not change open_clip's result.
    """

    def __init__(
        self,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        dist_impl: str | None = None,
        chunk_size: int = 0,
    ) -> None:
        super().__init__(cache_labels, rank, world_size)
        self.dist_impl = dist_impl
        self.chunk_size = chunk_size

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        logit_bias: Tensor | float | None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        self._check(image_features, text_features)
        bias = 0.0 if logit_bias is None else logit_bias
        loss = functional.siglip_loss(
            image_features, text_features, logit_scale, bias, batch_group=self._group()
        )
        return _packed(loss, output_dict)
