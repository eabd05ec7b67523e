"""Fused loss functions for PyTorch, with a core in C and CUDA."""

import pkgutil as _pkgutil
from pathlib import Path as _Path

# Run from a source folder after `pip install .`, the compiled files are in the installed copy.
__path__ = _pkgutil.extend_path(__path__, __name__)

from gpuloss import _extension, functional, models
from gpuloss._backend import UnsupportedError, backend
from gpuloss._modules._classes import (
    CrossEntropyLoss,
    MultiLabelMarginLoss,
    MultiMarginLoss,
    NLLLoss,
    NLLLoss2d,
)
from gpuloss._modules._counts import NegativeBinomialNLLLoss, PoissonNLLLoss
from gpuloss._modules._divergences import (
    ChiSquareDivergence,
    DistillationLoss,
    FDivergence,
    JSDivergence,
)
from gpuloss._modules._embeddings import (
    CosineEmbeddingLoss,
    HingeEmbeddingLoss,
    MarginRankingLoss,
    TripletMarginLoss,
    TripletMarginWithDistanceLoss,
)
from gpuloss._modules._linear import LinearCrossEntropyLoss
from gpuloss._modules._pairs import FastAPLoss, InfoNCELoss, NTXentLoss, SigLIPLoss, SupConLoss
from gpuloss._modules._ppo import PPOPolicyLoss, ValueLoss
from gpuloss._modules._probabilities import (
    BCELoss,
    BCEWithLogitsLoss,
    KLDivLoss,
    MultiLabelSoftMarginLoss,
    SoftMarginLoss,
)
from gpuloss._modules._regression import (
    GaussianNLLLoss,
    HuberLoss,
    L1Loss,
    MSELoss,
    SmoothL1Loss,
)
from gpuloss._modules._unfused import AdaptiveLogSoftmaxWithLoss, CTCLoss
from gpuloss._patch import patch, unpatch
from gpuloss._version import __version__
from gpuloss.functional._ppo import PPOPolicyStats, ValueStats
from gpuloss.functional._tokens import TokenStats

__all__ = [
    "AdaptiveLogSoftmaxWithLoss",
    "BCELoss",
    "BCEWithLogitsLoss",
    "CTCLoss",
    "ChiSquareDivergence",
    "CosineEmbeddingLoss",
    "CrossEntropyLoss",
    "DistillationLoss",
    "FDivergence",
    "FastAPLoss",
    "GaussianNLLLoss",
    "HingeEmbeddingLoss",
    "HuberLoss",
    "InfoNCELoss",
    "JSDivergence",
    "KLDivLoss",
    "L1Loss",
    "LinearCrossEntropyLoss",
    "MSELoss",
    "MarginRankingLoss",
    "MultiLabelMarginLoss",
    "MultiLabelSoftMarginLoss",
    "MultiMarginLoss",
    "NLLLoss",
    "NLLLoss2d",
    "NTXentLoss",
    "NegativeBinomialNLLLoss",
    "PPOPolicyLoss",
    "PPOPolicyStats",
    "PoissonNLLLoss",
    "SigLIPLoss",
    "SmoothL1Loss",
    "SoftMarginLoss",
    "SupConLoss",
    "TokenStats",
    "TripletMarginLoss",
    "TripletMarginWithDistanceLoss",
    "UnsupportedError",
    "ValueLoss",
    "ValueStats",
    "__version__",
    "backend",
    "functional",
    "get_include",
    "models",
    "patch",
    "unpatch",
]


def get_include() -> str:
    """Returns the folder that holds gpuloss.h, the C ABI."""
    return str(_Path(_extension.build.__file__).parent / "include")


# Pickles then name a class by its public path, and private modules stay free to move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
