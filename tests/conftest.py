import pytest
import torch
from hypothesis import HealthCheck, settings

import gpuloss
from gpuloss._heads import dispatch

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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _native_and_seeded(monkeypatch):
    """In native mode a call that would fall back raises, so no test compares torch with torch."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    monkeypatch.setattr(
        dispatch, "_MOST_WHOLE_CUDA_LOGITS", -1
    )  # small tests then cover the strips
    with gpuloss.backend("native"):
        yield
    # Parallel workers share one GPU.
    if HAS_GPU and torch.cuda.memory_reserved() > 2**29:
        torch.cuda.empty_cache()
