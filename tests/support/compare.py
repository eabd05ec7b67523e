"""Compares values and gradients with float64, by the library's accuracy rule."""

import os

import pytest
import torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
REDUCTIONS = ["none", "mean", "sum"]
floats = pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: str(dtype)[6:])
reductions = pytest.mark.parametrize("reduction", REDUCTIONS)
every_mode = pytest.mark.parametrize("mode", ["native", "auto", "torch"])
scripting = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has no TorchScript")
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
modes = pytest.mark.parametrize("mode", ["native", "torch"])

# For the halves this is one rounding of an exact result.
FLOOR = {torch.float16: 2**-11, torch.bfloat16: 2**-8, torch.float32: 1e-6, torch.float64: 1e-12}
PAIRWISE_FLOOR = 1e-4


def error(got, want):
    difference = (got.detach().double() - want.detach()).norm()
    return 0.0 if difference == 0 else (difference / want.detach().norm()).item()


def ran_in_the_core(result):
    return "FusedLoss" in result.grad_fn.name()


def widened(x):
    return x.double() if x.is_floating_point() else x


def leaves(inputs):
    """Keeps strides and offsets."""
    return [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]


class TrainingOnly:
    """A case in which one input alone gets a gradient."""

    def __init__(self, case, trained):
        self.case, self.trained = case, trained

    def __getattr__(self, name):
        return getattr(self.case, name)

    def frozen(self, inputs):
        return [x if index == self.trained else x.detach() for index, x in enumerate(inputs)]

    def __call__(self, *inputs, **keywords):
        return self.case(*self.frozen(inputs), **keywords)

    def expected(self, *inputs, **keywords):
        return self.case.expected(*self.frozen(inputs), **keywords)


def upstream_for(value):
    """Not uniform, and exact in every dtype."""
    steps = torch.arange(value.numel(), device=value.device) % 7
    return (1.75 - steps * 0.5).reshape(value.shape).to(value.dtype)


def powers_of_two_for(value):
    """Backward scales by these without rounding."""
    steps = torch.arange(value.numel(), device=value.device) % 4
    return (2 * (-0.5) ** steps).reshape(value.shape).to(value.dtype)


def value_and_gradients(function, inputs, upstream=upstream_for, **keywords):
    inputs = leaves(inputs)
    value = function(*inputs, **keywords)
    wanted = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(value, wanted, upstream(value), materialize_grads=True)
    return [value.detach(), *gradients]


def has_own_products():
    return torch.cuda.get_device_capability()[0] == 9 and not os.environ.get("GPULOSS_IMITATE")


def poison_free_memory(device, like):
    """The next allocations of these sizes then hold NaN, so an unwritten element shows."""
    blocks = [torch.full((x.numel(),), torch.nan, dtype=x.dtype, device=device) for x in like]
    del blocks


def eager_results(case, inputs, **keywords):
    """In float32 where torch lacks the inputs' dtypes, which only makes the bound tighter."""
    try:
        return value_and_gradients(case.expected, inputs, **keywords)
    except RuntimeError:
        single = [x.float() if x.is_floating_point() else x for x in inputs]
        return value_and_gradients(case.expected, single, **keywords)


def assert_accurate(case, inputs, function=None, floor=None, upstream=upstream_for, **keywords):
    """At most twice eager torch's error in the same dtype, or the floor if that is larger.

    Scaling rounds a half gradient once more. If that takes it past the rule, it must be within the
    two roundings, and meet the rule for an upstream gradient that scales exactly.
    """
    device, function = inputs[0].device, function or case
    exact = [widened(x) for x in inputs]
    wants = value_and_gradients(case.expected, exact, upstream, **keywords)
    poison_free_memory(device, [x for x in inputs * 2 if x.is_floating_point()])
    gots = value_and_gradients(function, inputs, upstream, **keywords)
    assert len(gots) == len(wants)
    with torch.no_grad():  # the kernels then skip what only backward needs
        bare_value = function(*inputs, **keywords)
    eagers = None
    for index, got in [*enumerate(gots), (0, bare_value)]:
        want = wants[index]
        assert got.shape == want.shape
        bound = FLOOR[got.dtype]
        if inputs[0].dtype != torch.float64 or got.dtype != torch.float64:
            bound = max(bound, floor or (PAIRWISE_FLOOR if case.engine == "strips" else 0))
        # float16 has a coarser grid among its subnormals.
        if error(got, want) <= max(bound, 1.01 * error(want.to(got.dtype), want)):
            continue
        eagers = eagers or eager_results(case, inputs, upstream=upstream, **keywords)
        if error(got, want) <= 2 * error(eagers[index], want):
            continue
        place = (
            f"{'gradient' if index else 'value'} {index} of {case.name}, "
            f"shapes {[tuple(x.shape) for x in inputs]}"
        )
        is_rounded_again = index > 0 and got.itemsize == 2 and upstream is upstream_for
        assert is_rounded_again, place
        assert error(got, want) <= 2 * FLOOR[got.dtype], place
        assert_accurate(case, inputs, function, floor, powers_of_two_for, **keywords)
    return gots


def assert_same_bits(first, second):
    for a, b in zip(first, second, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
