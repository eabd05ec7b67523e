"""Five losses as a `ModelNew` each, for harnesses in the style of KernelBench."""

from gpuloss.models import f_divergence, fast_ap, hinge_embedding, poisson_nll, value_loss

__all__ = ["f_divergence", "fast_ap", "hinge_embedding", "poisson_nll", "value_loss"]
