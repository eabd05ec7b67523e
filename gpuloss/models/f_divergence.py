from torch import Tensor, nn

from gpuloss.functional import chi_square_divergence

__all__ = ["ModelNew"]


class ModelNew(nn.Module):
    """The mean `gpuloss.functional.chi_square_divergence` of logits along axis 1, in shape (1,)."""

    def __init__(self, eps: float = 1e-8) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, p: Tensor, q: Tensor) -> Tensor:
        return chi_square_divergence(p, q, self.eps, dim=1).unsqueeze(0)
