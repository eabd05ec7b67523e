"""Runs checks in several processes that meet on loopback."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

worlds = pytest.mark.parametrize(
    ("size", "backend", "place"),
    [
        (2, "gloo", "cpu"),
        (3, "gloo", "cpu"),
        pytest.param(3, "gloo", "cuda", marks=pytest.mark.cuda),
        pytest.param(1, "nccl", "cuda", marks=pytest.mark.cuda),
    ],
)


def _join(rank, work, size, store, backend, place):
    dist.init_process_group(backend, f"file://{store}", timedelta(minutes=3), size, rank)
    torch.set_num_threads(1)
    work(place)
    dist.destroy_process_group()
    # A gloo thread that frees a tensor while Python shuts down aborts the process.
    os._exit(0)


def spawn(work, size, backend, place, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(_join, (work, size, folder / "store", backend, place), size)
