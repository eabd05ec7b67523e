"""A checkpoint recomputes with the implementation of its forward pass."""

import contextlib
import functools
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from compare import leaves, ran_in_the_core
from table import BY_NAME, cases
from torch.utils.checkpoint import checkpoint

import gpuloss

checkpointed = functools.partial(checkpoint, use_reentrant=False)


def block_of(case, space, rest, runs):
    """Ops on both sides of the loss save tensors too, which a change of order would mix up."""

    def block(x):
        terms = case.call(getattr(space, case.function.__name__), [x * x / x, *rest])
        runs.append(ran_in_the_core(terms))
        return terms.tanh() * x.cos().sum()

    return block


def assert_follows_forward(case, space, during_forward, during_backward, in_the_core, device):
    x, *rest = case.inputs(dtype=torch.float64, device=device)
    runs, (x,) = [], leaves([x])
    block = block_of(case, space, rest, runs)
    with during_forward():
        want = torch.autograd.grad(block(x), x)
        loss = checkpointed(block, x)
    with during_backward():
        torch.testing.assert_close(torch.autograd.grad(loss, x), want)
    assert runs == [in_the_core] * 3


@cases(only="in_torch")
@pytest.mark.parametrize("patched_first", [False, True])
def test_across_the_edge_of_a_patch(case, patched_first, device):
    order = [gpuloss.patch, contextlib.nullcontext][:: 1 if patched_first else -1]
    assert_follows_forward(case, F, *order, patched_first, device)


@cases(only="sample")
@pytest.mark.parametrize("modes", [("torch", "native"), ("native", "torch")], ids=str)
def test_across_a_change_of_backend(case, modes, device):
    order = [lambda mode=mode: gpuloss.backend(mode) for mode in modes]
    assert_follows_forward(case, gpuloss.functional, *order, modes[0] == "native", device)


@pytest.mark.parametrize("patched_first", [False, True])
def test_compiled_code_across_the_edge_of_a_patch(patched_first, device):
    x, y = leaves(BY_NAME["poisson"].inputs(dtype=torch.float64, device=device))
    order = [gpuloss.patch, contextlib.nullcontext][:: 1 if patched_first else -1]

    def block(h):
        return F.poisson_nll_loss(h * 2, y.detach())

    torch.compiler.reset()
    with order[0]():
        loss = checkpointed(torch.compile(block, backend="aot_eager", fullgraph=True), x)
    with order[1]():
        got = torch.autograd.grad(loss, x)
    torch.testing.assert_close(got, torch.autograd.grad(block(x), x))


def test_a_reentrant_checkpoint(device):
    x = torch.randn(9, device=device, requires_grad=True)
    with gpuloss.patch():
        loss = checkpoint(lambda h: F.mse_loss(h, 0 * h, mask=h > 0), x, use_reentrant=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 2 * x.detach().relu() / (x > 0).sum())


def test_nested_checkpoints_with_a_patch_of_their_own(device):
    x, y = BY_NAME["poisson"].inputs(dtype=torch.float64, device=device)

    def inner(h):
        return F.poisson_nll_loss(h * 2, y).tanh()

    def outer(h):
        with gpuloss.patch():
            first = checkpointed(inner, h)
        return first * checkpointed(inner, h / 3) * inner(h)

    x.requires_grad_()
    want = torch.autograd.grad(inner(x) * inner(x / 3) * inner(x), x)
    torch.testing.assert_close(torch.autograd.grad(checkpointed(outer, x), x), want)
    assert not ran_in_the_core(F.mse_loss(x, y))


def test_other_threads_do_not_see_a_recomputed_patch():
    x, elsewhere = torch.randn(4, requires_grad=True), []

    def look():
        with gpuloss.backend("native"):
            elsewhere.append(ran_in_the_core(F.mse_loss(x, 2 * x)))

    def block(h):
        thread = threading.Thread(target=look)
        thread.start(), thread.join()
        return F.mse_loss(h, 2 * h)

    with gpuloss.patch():
        loss = checkpointed(block, x)
    loss.backward()
    assert elsewhere == [True, False]


BEFORE_ANY_SETTING = """
import torch, gpuloss
from torch.utils.checkpoint import checkpoint

x, y = torch.randn(9, requires_grad=True), torch.rand(9)
block = lambda h: torch.nn.functional.poisson_nll_loss(h * 2, y)
loss, want = checkpoint(block, x, use_reentrant=False), torch.autograd.grad(block(x), x)
with gpuloss.patch(), gpuloss.backend("native"):
    torch.testing.assert_close(torch.autograd.grad(loss, x), want)
"""


def test_a_checkpoint_from_before_the_first_patch():
    subprocess.run([sys.executable, "-c", BEFORE_ANY_SETTING], check=True)
