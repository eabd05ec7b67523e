"""Unreduced terms have torch's strides, so that a program's later `view` works."""

import random

import pytest
import torch.nn.functional as F
from compare import error
from table import cases
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import gpuloss

SHAPES = [(3, 4), (2, 3, 4), (2, 5, 3, 4)]


def laid_out(x, draw):
    """The same values with the axes in any order, and perhaps with gaps."""
    order = draw.sample(range(x.dim()), x.dim())
    stored = x.permute(order).contiguous()
    if x.dim() > 0 and draw.random() < 0.3:
        stored = stored.repeat_interleave(2, -1)[..., ::2]
    return stored.permute([order.index(axis) for axis in range(x.dim())])


def narrowed(x, draw):
    """With one axis of size 1, or with that expanded again."""
    one = x.narrow(draw.randrange(x.dim()), 0, 1)
    return draw.choice([x, one, one.expand_as(x)])


def assert_same_layout(got, want):
    assert got.shape == want.shape
    assert [s for s, n in zip(got.stride(), got.shape, strict=True) if n > 1] == [
        s for s, n in zip(want.stride(), want.shape, strict=True) if n > 1
    ]


@cases("pointwise", "rowwise", only="in_torch", without="matrix")
@pytest.mark.parametrize("mode", ["native", "auto"])
@pytest.mark.parametrize("broadcasts", [False, True])
def test_any_layout(case, mode, broadcasts, device):
    draw, theirs, compared = random.Random(0), getattr(F, case.function.__name__), 0
    for shape in SHAPES * 15:
        inputs = [laid_out(x, draw) for x in case.inputs(shape, device=device)]
        if broadcasts and case.engine == "pointwise":
            inputs = [narrowed(x, draw) for x in inputs]
        try:
            want = case.call(theirs, inputs, reduction="none")
        except (RuntimeError, ValueError):
            continue  # torch does not broadcast these
        with gpuloss.backend(mode):
            got = case(*inputs, reduction="none")
        assert_same_layout(got, want)
        assert error(got, want.double()) < 1e-5
        compared += 1
    assert compared > 0


@cases("pointwise")
def test_tracing_sees_the_same_strides(case, device):
    draw = random.Random(0)
    for shape in SHAPES:
        inputs = [laid_out(x, draw) for x in case.inputs(shape, device=device)]
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            fake = case(*map(mode.from_tensor, inputs), reduction="none")
        assert_same_layout(fake, case(*inputs, reduction="none"))
