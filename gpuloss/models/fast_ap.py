from torch import Tensor, nn

from gpuloss.functional import fast_ap_loss

__all__ = ["ModelNew"]


class ModelNew(nn.Module):
    """`gpuloss.functional.fast_ap_loss` of `x` [N, D] and `labels` [N], with binning="centers"."""

    def __init__(self, num_bins: int = 10) -> None:
        super().__init__()
        self.num_bins = num_bins

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return fast_ap_loss(x, labels, self.num_bins, binning="centers")
