import inspect
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import gpuloss
from gpuloss._runtime.heads import dispatch

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer
# MONAI 1.6 needs this for one of its networks on import, and torch 2.16 lacks it.
vars(torch.jit).setdefault("interface", lambda declared: declared)

HAS_GPU = torch.cuda.is_available()

_SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", _SEEDED, max_examples=40 if HAS_GPU else 12)
settings.register_profile("long", _SEEDED, max_examples=400)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("asserts") and "PYTEST_XDIST_WORKER" in os.environ:
            item.add_marker(pytest.mark.skip(reason="needs the GPU to itself: run -m asserts"))
    items.sort(key=lambda item: item.get_closest_marker("asserts") is not None)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


def _take_few_logits(monkeypatch, whole):
    # A remembered call would keep the way that it once took.
    remembered = inspect.getclosurevars(gpuloss.functional.linear_cross_entropy).nonlocals
    remembered["shortcuts"].clear()
    monkeypatch.setattr(dispatch, "is_small", lambda _head, rows: whole and not rows)
    yield
    remembered["shortcuts"].clear()


@pytest.fixture
def _in_strips(monkeypatch):
    """A head with few logits then runs as one with many."""
    yield from _take_few_logits(monkeypatch, whole=False)


@pytest.fixture
def _whole(monkeypatch):
    """The host engines then take few logits as a GPU does by default."""
    yield from _take_few_logits(monkeypatch, whole=True)


@pytest.fixture(params=["in_strips", "whole"])
def _both_ways(request):
    request.getfixturevalue(f"_{request.param}")


@pytest.fixture(autouse=True)
def _native_and_seeded():
    """In native mode a call that would fall back raises, so no test compares torch with torch."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with gpuloss.backend("native"):
        yield
    # Parallel workers share one GPU.
    if HAS_GPU and torch.cuda.memory_reserved() > 2**29:
        torch.cuda.empty_cache()
