from torch import Tensor, nn

from gpuloss.functional import poisson_nll_loss
from gpuloss.models._pairing import in_flat_order

__all__ = ["ModelNew"]


class ModelNew(nn.Module):
    """The mean `gpuloss.functional.poisson_nll_loss`.

    Inputs of equal element count pair in flat order.
    """

    def __init__(self, log_input: bool = True, full: bool = False, eps: float = 1e-8) -> None:
        super().__init__()
        self.log_input = log_input
        self.full = full
        self.eps = eps

    def forward(self, input_tensor: Tensor, target: Tensor) -> Tensor:
        target = in_flat_order(target, input_tensor)
        return poisson_nll_loss(input_tensor, target, self.log_input, self.full, eps=self.eps)
