# setup.py writes the module.
TORCH_VERSION: str
CUDA_VERSION: str | None
ARCHITECTURES: tuple[str, ...]
