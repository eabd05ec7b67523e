"""What happens in a new process: the mode, the demo, and a build that does not fit."""

import contextlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpuloss import __main__ as demo
from gpuloss import functional
from gpuloss._runtime import dispatch, extension


def python(code, **variables):
    return subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **variables},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )


def test_variable_sets_the_mode():
    code = (
        "import torch, gpuloss; x = torch.ones(2, requires_grad=True);"
        "print(gpuloss.ValueLoss()(x, x).grad_fn.name())"
    )
    assert "FusedLoss" in python(code, GPULOSS_BACKEND="native").stdout
    assert "GPULOSS_BACKEND must be" in python(code, GPULOSS_BACKEND="fast").stderr


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("torch.__version__ = '2.99.0'", "but this is torch 2.99.0"),
        ("sys.modules['gpuloss._C'] = None", "does not load with this Python"),
    ],
)
def test_unfit_build_gives_one_message(fault, message):
    error = python(f"import sys, torch; {fault}; import gpuloss").stderr
    assert error.count("Traceback") == 1
    assert message in error
    by_pip = f"{sys.executable} -m pip install --force-reinstall --no-deps"
    by_uv = f"uv pip install --python {sys.executable} --reinstall --no-deps"
    assert by_pip in error or by_uv in error


@pytest.mark.parametrize(
    ("built", "found", "fits"),
    [
        ("2.11.0+cu130", "2.11.0+cpu", True),
        ("2.11.0", "2.11.0+cu126", True),
        ("2.11.0a0+eb65b36914.nv26.02", "2.11.0a0+eb65b36914.nv26.02", True),
        ("2.11.0a0+eb65b36914.nv26.02", "2.11.0a0+a6c236b9fd.nv26.03", False),
        ("2.12.0a0+git1a2b3c4", "2.12.0a0+git5d6e7f8", False),
        ("2.12.0.dev20260301+cu130", "2.12.0.dev20260302+cu130", False),
    ],
)
def test_which_builds_of_torch_are_one(built, found, fits, monkeypatch):
    monkeypatch.setattr(extension.build, "TORCH_VERSION", built)
    monkeypatch.setattr(torch, "__version__", found)
    with contextlib.nullcontext() if fits else pytest.raises(ImportError, match="built against"):
        runpy.run_path(extension.__file__)


COMPILED_UNDER_A_BUILD = """
import torch, gpuloss
from torch._dynamo.utils import counters

def hits(function):
    torch.compiler.config.cache_key_tag = "the program's own"
    torch.compiler.reset()
    counters.clear()
    x = torch.randn(4, 4, requires_grad=True)
    torch.compile(function)(x, torch.arange(4)).backward()
    found = counters["inductor"] + counters["aot_autograd"]
    print(found["fxgraph_cache_hit"] + found["autograd_cache_hit"] > 0)

G = gpuloss.functional
for function in (lambda x, y: G.nll_loss(x, y), lambda x, y: G.linear_cross_entropy(x, x, y)):
    for digest in ("first", "first", "second"):
        gpuloss._runtime.extension.build.DIGEST = digest
        hits(function)
"""


def test_compiled_graphs_are_cached_for_one_build(tmp_path):
    variables = {"GPULOSS_BACKEND": "native", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = python(COMPILED_UNDER_A_BUILD, **variables)
    assert result.stdout.split() == ["False", "True", "False"] * 2, result.stderr


@pytest.mark.cuda
def test_build_without_kernels_warns_once(monkeypatch):
    monkeypatch.setattr(dispatch, "_MISSING_KERNELS", "There are no kernels.")
    monkeypatch.setattr(dispatch, "_warned_of_missing_kernels", False)
    x = torch.ones(3, device="cuda", dtype=torch.float64)
    with pytest.raises(dispatch.UnsupportedError, match="no kernels"):
        functional.value_loss(x, 3 * x)
    monkeypatch.setattr(dispatch.state, "mode", "auto")
    with pytest.warns(UserWarning, match="no kernels") as caught:
        assert functional.value_loss(x, 3 * x) == functional.value_loss(3 * x, x) == 4
    assert len(caught) == 1


def test_demo_passes(capsys):
    assert demo.main() == 0
    output = capsys.readouterr().out
    assert all(name in output for name in functional.__all__)


def test_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    right = functional.value_loss

    def value_loss(x, y):
        return right(x, y) * (1.001 if dispatch.state.mode == "native" else 1)

    monkeypatch.setattr(functional, "value_loss", value_loss)
    assert demo.main() == 1
    assert "WRONG: value_loss\n" in capsys.readouterr().out
