from torch import Tensor


def in_flat_order(target: Tensor, like: Tensor) -> Tensor:
    """Pairs equal element counts one to one, so that (N, 1) with (N,) does not become N x N."""
    tensors = isinstance(target, Tensor) and isinstance(like, Tensor)
    if tensors and target.shape != like.shape and target.numel() == like.numel():
        return target.reshape(like.shape)
    return target
