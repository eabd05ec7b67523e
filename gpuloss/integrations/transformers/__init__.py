"""Losses for Hugging Face's language models: `pip install gpuloss[transformers]`."""

from gpuloss.integrations.transformers._loss import causal_lm_loss
from gpuloss.integrations.transformers._patch import patch_loss, patch_model, unpatch_model

__all__ = ["causal_lm_loss", "patch_loss", "patch_model", "unpatch_model"]

# A pickled model then names its loss function by the public path.
causal_lm_loss.__module__ = __name__
