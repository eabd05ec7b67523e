from torch import Tensor, nn

from gpuloss.functional import hinge_embedding_loss
from gpuloss.models._pairing import in_flat_order

__all__ = ["ModelNew"]


class ModelNew(nn.Module):
    """The mean `gpuloss.functional.hinge_embedding_loss`.

    Inputs of equal element count pair in flat order.
    """

    def __init__(self, margin: float = 1.0) -> None:
        super().__init__()
        self.margin = margin

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return hinge_embedding_loss(input, in_flat_order(target, input), self.margin)
