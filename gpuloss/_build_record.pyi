# setup.py writes the module.
TORCH_VERSION: str
CUDA_VERSION: str | None
ARCHITECTURES: tuple[str, ...]
DIGEST: str  # of the sources
OPEN_BOUNDS: bool  # whether that torch's clamp has no slope exactly at its bound
