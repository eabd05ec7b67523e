"""A function per loss, named as in torch.nn.functional.

These keywords mean the same wherever a signature has them:

- `reduction`: "mean", "sum" or "none". `size_average` and `reduce` are torch's deprecated forms.
- `mask`: bool or 0/1, broadcastable to the unreduced loss. Dropped terms are 0, even where NaN.
  "mean" divides by the kept terms, and is 0 if there are none. In an overlap loss it drops pixels.
- `divisor`: a number or 0-d tensor that replaces the denominator of "mean".
- `out_dtype`: the result's dtype.
- `expect_grad`: the upstream gradient that a reduced loss will probably get, if not 1. Forward
  writes the gradients for it, and backward scales them only if the guess was wrong.
"""

import inspect as _inspect
from typing import TYPE_CHECKING

from gpuloss import losses as _losses

if TYPE_CHECKING:
    from gpuloss.losses import *
else:
    globals().update(_functions := dict(_inspect.getmembers(_losses, _inspect.isfunction)))
    __all__ = list(_functions)
