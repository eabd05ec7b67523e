"""A function per loss, named as in torch.nn.functional.

Each fused one also takes these keywords:

- mask: bool or 0/1, broadcastable to the unreduced loss. Dropped terms are 0, even where NaN.
  "mean" divides by the kept terms, and is 0 if there are none.
- divisor: a number or 0-d tensor that replaces the denominator of "mean".
- out_dtype: the result's dtype.
- expect_grad: the upstream gradient that a reduced loss will probably get. Forward then writes the
  gradients too. The result is the same if the guess is wrong. The losses on all pairs of embeddings
  need none.
"""

from gpuloss.functional._binary import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    multilabel_soft_margin_loss,
    soft_margin_loss,
)
from gpuloss.functional._classes import (
    cross_entropy,
    multi_margin_loss,
    multilabel_margin_loss,
    nll_loss,
)
from gpuloss.functional._contrastive import info_nce_loss, siglip_loss
from gpuloss.functional._counts import negative_binomial_nll_loss, poisson_nll_loss
from gpuloss.functional._divergences import (
    chi_square_divergence,
    distillation_loss,
    f_divergence,
    js_divergence,
    kl_div,
)
from gpuloss.functional._embeddings import (
    cosine_embedding_loss,
    hinge_embedding_loss,
    margin_ranking_loss,
    triplet_margin_loss,
    triplet_margin_with_distance_loss,
)
from gpuloss.functional._linear import (
    linear_cross_entropy,
    linear_distillation_loss,
    linear_token_stats,
)
from gpuloss.functional._metric import fast_ap_loss, nt_xent_loss, supcon_loss
from gpuloss.functional._ppo import ppo_policy_loss, value_loss
from gpuloss.functional._regression import (
    gaussian_nll_loss,
    huber_loss,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from gpuloss.functional._sequences import ctc_loss
from gpuloss.functional._tokens import token_stats

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "chi_square_divergence",
    "cosine_embedding_loss",
    "cross_entropy",
    "ctc_loss",
    "distillation_loss",
    "f_divergence",
    "fast_ap_loss",
    "gaussian_nll_loss",
    "hinge_embedding_loss",
    "huber_loss",
    "info_nce_loss",
    "js_divergence",
    "kl_div",
    "l1_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_token_stats",
    "margin_ranking_loss",
    "mse_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "multilabel_soft_margin_loss",
    "negative_binomial_nll_loss",
    "nll_loss",
    "nt_xent_loss",
    "poisson_nll_loss",
    "ppo_policy_loss",
    "siglip_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
    "supcon_loss",
    "token_stats",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
    "value_loss",
]
