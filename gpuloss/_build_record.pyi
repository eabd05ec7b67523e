# setup.py writes the module.
TORCH_VERSION: str
CUDA_VERSION: str | None
ARCHITECTURES: tuple[str, ...]
OPEN_BOUNDS: bool  # whether that torch's clamp has no slope exactly at its bound
