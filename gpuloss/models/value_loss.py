from torch import Tensor, nn

from gpuloss.functional import value_loss
from gpuloss.models._pairing import in_flat_order

__all__ = ["ModelNew"]


class ModelNew(nn.Module):
    """The mean squared error, by `gpuloss.functional.value_loss`.

    Inputs of equal element count pair in flat order.
    """

    def forward(self, values: Tensor, returns: Tensor) -> Tensor:
        return value_loss(values, in_flat_order(returns, values))
