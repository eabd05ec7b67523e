"""A large step guesses the last upstream gradient that was a power of two, and no bit shows it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from compare import leaves
from table import BY_NAME, cases
from torch.utils.checkpoint import checkpoint

import gpuloss
from gpuloss import functional as G

LESSONS = 6  # enough steps for a site to trust a factor again, whatever other tests did to it
NEVER_GUESSED = 2.0**13
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def large_shape(device, dtype=torch.float32):
    """The least whose gradient is worth a remembered guess."""
    size, width = (32 << 20, 2048) if device.type == "cuda" else (64 << 10, 64)
    return size // dtype.itemsize // width, width


def gradients(loss, inputs, **keywords):
    trained = [x for x in inputs if x.requires_grad]
    return torch.autograd.grad(loss, trained, materialize_grads=True, **keywords)


def have_same_bits(first, second):
    """Also the signs of zeros."""
    pairs = zip(first, second, strict=True)
    return all(torch.equal(*(x.view(INTEGERS[x.itemsize]) for x in pair)) for pair in pairs)


def teach(loss, inputs, factor):
    for _ in range(LESSONS):
        gradients(loss(*inputs) * factor, inputs)


class Probe:
    """An MSE whose gradient shows the guess: each halving flushes another of its subnormals."""

    def __init__(self, device, shape=None):
        self.target = torch.zeros(shape or large_shape(device), device=device)
        self.x = self.target.clone()
        self.x.view(-1)[:13] = torch.tensor([2.0 ** (i - 149) for i in range(13)])
        self.x.requires_grad_()

    def __call__(self, **keywords):
        return G.mse_loss(self.x, self.target, divisor=2, **keywords)

    def guess_of(self, loss):
        """The site learns nothing from this."""
        (gradient,) = gradients(loss * NEVER_GUESSED, [self.x])
        return 0.5 ** (13 - gradient.count_nonzero().item())

    def teach(self, objective):
        for _ in range(LESSONS):
            gradients(objective(), [self.x])


@pytest.fixture
def probe(device):
    """It has learned 1/4."""
    probe = Probe(device)
    gradients(probe(), [probe.x])  # ends the turns of losses that earlier tests dropped
    probe.teach(lambda: probe() / 4)
    return probe


@cases("pointwise", "rowwise")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_guess_is_used_and_changes_no_bit(case, dtype, device):
    shape = large_shape(device, dtype)
    if case.name.startswith("multilabel_margin"):
        shape = (shape[0] * shape[1] // 64, 64)  # its time grows with the square of the width
    rows = shape[0] // 16
    made = case.inputs((rows, shape[1]), dtype, device)
    inputs = leaves(torch.cat([x] * 16) if x.shape[:1] == (rows,) else x for x in made)
    mask = torch.rand(case.term_shape(shape), device=device) < 0.8  # so the mean's 1 / N rounds

    def step(factor, **keywords):
        value = case(*inputs, **keywords)
        return [value.detach(), *gradients(value * factor, inputs)]

    teach(case, inputs, 1 / 8)
    # Only subnormals tell one guess from another, and one of these divisors makes some.
    remembered, eighth, one = (
        [
            x
            for by in (3e38, 7e37, 1e35, 1e33)
            for x in step(NEVER_GUESSED, divisor=by, expect_grad=guess)
        ]
        for guess in (None, 1 / 8, 1)
    )
    assert have_same_bits(remembered, eighth)
    assert not have_same_bits(remembered, one)
    for factor in (1 / 8, 1 / 3, -1 / 8, 1):
        assert have_same_bits(step(factor, mask=mask), step(factor, mask=mask, expect_grad=1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["mse", "l1"])
def test_zeros_and_extremes_keep_their_bits(name, dtype, device):
    case, shape = BY_NAME[name], large_shape(device, dtype)
    x, y = (torch.randn(shape, device=device).to(dtype) for _ in range(2))
    x[0], x[1, 0] = y[0], torch.finfo(dtype).max / 4
    inputs = leaves([x, y])

    def loss(*inputs, **keywords):
        return case(*inputs, reduction="sum", **keywords)

    for taught in (1, 1 / 4, 2.0**-12, -1, 1024):
        for factor in (1 / 4, 1):
            teach(loss, inputs, taught)
            got, want = (
                gradients(loss(*inputs, expect_grad=guess) * factor, inputs) for guess in (None, 1)
            )
            assert have_same_bits(got, want)
            assert got[0].isfinite().all()


@pytest.mark.parametrize("factor", [1, 1 / 2, 2.0**-12])
def test_a_new_power_of_two(probe, factor):
    assert probe.guess_of(probe()) == 1 / 4
    probe.teach(lambda: probe() * factor)
    assert probe.guess_of(probe()) == factor


@pytest.mark.parametrize("factor", [1 / 3, 2, -1 / 2, 2.0**-13, 0, torch.inf, torch.nan])
def test_what_is_never_guessed(probe, factor):
    probe.teach(lambda: probe() * factor)
    assert probe.guess_of(probe()) == 1 / 4


def test_a_hint_comes_first(probe):
    probe.teach(lambda: probe(expect_grad=1 / 2) / 2)
    guesses = [probe.guess_of(probe(expect_grad=hint)) for hint in (1, 1 / 16, None)]
    assert guesses == [1, 1 / 16, 1 / 4]


def test_small_inputs_guess_one(probe, device):
    rows, width = large_shape(device)
    small = Probe(device, (rows - 1, width))
    small.teach(lambda: small() / 2)
    assert (small.guess_of(small()), probe.guess_of(probe())) == (1, 1 / 4)


def test_each_call_has_its_own_guess(probe):
    probe.teach(lambda: (probe() + probe() / 2 + probe() / 4) / 2)
    assert [probe.guess_of(loss) for loss in (probe(), probe(), probe())] == [1 / 2, 1 / 4, 1 / 8]


def test_each_loss_has_its_own_guess(probe):
    teach(G.l1_loss, [probe.x, probe.target], 1 / 2)
    assert probe.guess_of(probe()) == 1 / 4


def test_factors_that_take_turns_fall_back_to_one(probe):
    for _ in range(3):
        for factor in (1, 1 / 2):
            gradients(probe() * factor, [probe.x])
    assert probe.guess_of(probe()) == 1


def test_a_guess_that_changes_before_backward(probe, device):
    inputs = leaves(BY_NAME["mse"].inputs(large_shape(device), device=device))
    waiting = G.mse_loss(*inputs)
    for retain_graph, factor in [(True, 1 / 4), (True, 1 / 3), (False, 1 / 2)]:
        probe.teach(lambda: probe() / 2)
        want = gradients(G.mse_loss(*inputs, expect_grad=1) * factor, inputs)
        assert have_same_bits(gradients(waiting * factor, inputs, retain_graph=retain_graph), want)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints(probe, use_reentrant, device):
    inputs = leaves(BY_NAME["mse"].inputs(large_shape(device), device=device))
    for factor in (1 / 4, 1 / 2, 1 / 2, 1 / 3):
        inputs[0].grad = None
        value = checkpoint(G.mse_loss, *inputs, use_reentrant=use_reentrant)
        gradients(probe() / 8, [probe.x])
        (value * factor).backward()
        want = gradients(G.mse_loss(*inputs, expect_grad=1) * factor, inputs)
        assert have_same_bits([inputs[0].grad], want[:1])


def test_compiled_autograd_compiles_once(probe, device):
    inputs = leaves(BY_NAME["mse"].inputs(large_shape(device), device=device))
    want = gradients(G.mse_loss(*inputs, expect_grad=1) / 2, inputs)
    graphs = []

    def compiler(graph):
        graphs.append(graph)
        return torch.compile(graph, backend="aot_eager")

    torch._dynamo.reset()
    for value in [G.mse_loss(*inputs) / 2 for _ in range(4)]:  # each at another site
        inputs[0].grad = inputs[1].grad = None
        with torch._dynamo.compiled_autograd._enable(compiler, dynamic=True):
            value.backward()
        assert have_same_bits([x.grad for x in inputs], want)
    assert len(graphs) == 1


def test_threads_and_streams(device):
    made = BY_NAME["mse"].inputs(large_shape(device), device=device)
    inputs = leaves(made)
    factors = (1 / 2, 1 / 4, 1 / 3, 1 / 16)
    wants = [gradients(G.mse_loss(*inputs, expect_grad=1) * factor, inputs) for factor in factors]
    if device.type == "cuda":
        torch.cuda.synchronize()

    def agrees(factor, want):
        stream = torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else nullcontext()
        with gpuloss.backend("native"), stream:
            own = leaves(made)
            steps = (gradients(G.mse_loss(*own) * factor, own) for _ in range(20))
            return all(have_same_bits(got, want) for got in steps)

    with ThreadPoolExecutor(len(factors)) as pool:
        assert all(pool.map(agrees, factors, wants))


@pytest.mark.cuda
def test_a_captured_step_learns_as_it_replays():
    device = torch.device("cuda")
    probe, factor = Probe(device), torch.ones((), device=device)
    gradients(probe(), [probe.x])
    inputs = leaves(BY_NAME["mse"].inputs(large_shape(device), device=device))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = gradients(G.mse_loss(*inputs) * factor, inputs)
    for value in (1 / 4, 1 / 32):
        want = gradients(G.mse_loss(*inputs, expect_grad=1) * value, inputs)
        factor.fill_(value)
        for _ in range(LESSONS):
            graph.replay()
            assert have_same_bits(got, want)
        assert probe.guess_of(probe()) == value
