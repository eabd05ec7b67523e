"""What happens in a new process: the mode, the demo, and a build that does not fit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpuloss import __main__ as demo
from gpuloss import _dispatch, functional


def python(code, **variables):
    return subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **variables},
        cwd=Path(__file__).parent.parent,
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


@pytest.mark.cuda
def test_build_without_kernels_warns_once(monkeypatch):
    monkeypatch.setattr(_dispatch, "_MISSING_KERNELS", "There are no kernels.")
    monkeypatch.setattr(_dispatch, "_warned_of_missing_kernels", False)
    x = torch.ones(3, device="cuda", dtype=torch.float64)
    with pytest.raises(_dispatch.UnsupportedError, match="no kernels"):
        functional.value_loss(x, 3 * x)
    monkeypatch.setattr(_dispatch.state, "mode", "auto")
    with pytest.warns(UserWarning, match="no kernels") as caught:
        assert functional.value_loss(x, 3 * x) == functional.value_loss(3 * x, x) == 4
    assert len(caught) == 1


def test_demo_passes(capsys):
    assert demo.main() == 0
    output = capsys.readouterr().out
    assert all(name in output for name in functional.__all__ if name != "ctc_loss")


def test_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    right = functional.value_loss

    def value_loss(x, y):
        return right(x, y) * (1.001 if _dispatch.state.mode == "native" else 1)

    monkeypatch.setattr(functional, "value_loss", value_loss)
    assert demo.main() == 1
    assert "WRONG: value_loss\n" in capsys.readouterr().out
