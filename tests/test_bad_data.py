"""Values that torch rejects: an exception on the CPU, and an assertion on CUDA."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compare import modes
from table import BY_NAME

import gpuloss

BOUNDS = "out of bounds"
COUNTS = ("poisson_exact", "negative_binomial", "zero_inflated")
# The case, the input to spoil, the value, the exception, and the cause that the message names.
FAULTS = [
    *((name, 1, bad, IndexError, BOUNDS) for name in ("ce", "nll") for bad in (12, -2, 2**32 + 1)),
    ("ce_both", 1, 12, IndexError, BOUNDS),
    *(("multi_margin", 1, bad, RuntimeError, BOUNDS) for bad in (12, -100, 2**32 + 1)),
    *(("multilabel_margin", 1, bad, RuntimeError, BOUNDS) for bad in (12, 2**32 + 1)),
    *(("info_nce", 2, bad, IndexError, BOUNDS) for bad in (7, -100, 2**32 + 1)),
    ("gaussian", 2, -1e-20, ValueError, "var has negative entry"),
    *((name, 1, -1.0, ValueError, "negative count") for name in COUNTS),
    ("bce", 0, 1.5, RuntimeError, "should be between 0 and 1"),
    ("bce", 0, torch.nan, RuntimeError, "should be between 0 and 1"),
    ("bce_weighted", 1, -0.5, RuntimeError, "should be between 0 and 1"),
]


def spoiled(name, index, bad, shape=(7, 12), dtype=torch.float32, device="cpu"):
    inputs = BY_NAME[name].inputs(shape, dtype, device)
    inputs[index][(-1, 0)[: inputs[index].dim()]] = bad
    return inputs


@modes
@pytest.mark.parametrize(("name", "index", "bad", "exception", "cause"), FAULTS)
def test_raises_on_the_cpu(name, index, bad, exception, cause, mode):
    with gpuloss.backend(mode), pytest.raises(exception, match=cause):
        BY_NAME[name](*spoiled(name, index, bad), out_dtype=torch.float32)


@pytest.mark.parametrize(("name", "index", "bad", "exception", "cause"), FAULTS)
def test_raises_under_torch_func(name, index, bad, exception, cause):
    with pytest.raises(exception, match=cause):
        torch.func.vmap(torch.func.grad(BY_NAME[name]))(
            *(x[None] for x in spoiled(name, index, bad))
        )


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("'ce', 1, 2**32 + 1", BOUNDS),
        ("'nll', 1, -2", BOUNDS),
        ("'multi_margin', 1, 12", BOUNDS),
        ("'multilabel_margin', 1, 2**32 + 1", BOUNDS),
        ("'info_nce', 2, 2**32 + 1", BOUNDS),
        ("'gaussian', 2, -1e-20", "var has negative entry"),
        ("'gaussian', 2, -1e-200, dtype=torch.float64", "var has negative entry"),
        ("'negative_binomial', 1, -0.5", "negative count"),
        ("'poisson_exact', 1, -0.5", "negative count"),
        ("'bce', 1, 1.5, (7, 11)", "should be between 0 and 1"),
    ],
)
def test_asserts_on_cuda(fault, cause):
    """An assertion ends the CUDA context, so each needs a process."""
    program = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
from test_bad_data import *
loss = BY_NAME[{fault.split(",")[0]}](*spoiled({fault}, device="cuda"))
print("launched", flush=True)
loss.item()
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    # A call of several launches may meet its first one's assertion in a later one.
    assert "launched" in result.stdout or "gpuloss info_nce: CUDA error" in result.stderr
    assert "device-side assert" in result.stderr
    assert cause in result.stderr + result.stdout
