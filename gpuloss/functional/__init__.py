"""A function per loss, named as in torch.nn.functional.

Each also takes three keywords:

- mask: bool or 0/1, broadcastable to the unreduced loss. Dropped terms are 0, even where NaN.
  "mean" divides by the kept terms, and is 0 if there are none.
- divisor: a number or 0-d tensor that replaces the denominator of "mean".
- out_dtype: the result's dtype.
"""

from gpuloss.functional._pointwise import hinge_embedding_loss, poisson_nll_loss, value_loss
from gpuloss.functional._rowwise import chi_square_divergence
from gpuloss.functional._strips import fast_ap_loss

__all__ = [
    "chi_square_divergence",
    "fast_ap_loss",
    "hinge_embedding_loss",
    "poisson_nll_loss",
    "value_loss",
]
