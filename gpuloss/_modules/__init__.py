"""A class per loss. Settings go to the constructor, tensors and per-step values to forward."""
