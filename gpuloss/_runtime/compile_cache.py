"""Keeps torch.compile's disk cache from outliving a build: its graphs hold the shapes of what the
ops save and return, and its keys know only their names."""

import torch.compiler.config

from gpuloss._runtime.extension import build


def note_tracing() -> None:
    """The fake kernels call this before a key is made. At import would be too early: the tag
    belongs to a thread, and a program may set its own."""
    tag = f"+gpuloss-{build.DIGEST}"
    if tag not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += tag
