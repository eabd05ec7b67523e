import torch
from torch import Tensor


def chi_square(p_logits: Tensor, q_logits: Tensor, eps: float) -> Tensor:
    p, q = p_logits.softmax(-1), q_logits.softmax(-1)
    # Without eps, a class that both sides rule out would be 0 / 0.
    denominator = q + eps if eps > 0 else torch.where((p == 0) & (q == 0), 1.0, q)
    return ((p - q).square() / denominator).sum(-1)
