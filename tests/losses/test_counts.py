"""Count likelihoods against SciPy and exact arithmetic, and their summed gradients."""

import itertools
import math
import warnings

import mpmath
import pytest
import torch
from compare import (
    assert_accurate,
    assert_same_bits,
    error,
    floats,
    leaves,
    modes,
    reductions,
    value_and_gradients,
)
from scipy import stats
from table import BY_NAME

import gpuloss
from gpuloss import functional as G

precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
PLAIN, INFLATED = BY_NAME["negative_binomial"], BY_NAME["zero_inflated"]
THETAS = [1e-4, 1e-2, 0.7, 3.0, 11.5, 40.0, 1e3, 1e5, 1e8]


def binomial(log_mean, count, log_theta, logit=None, **keywords):
    return G.negative_binomial_nll_loss(log_mean, count, log_theta, zero_logits=logit, **keywords)


def exact_poisson(log_rate, count):
    return mpmath.exp(log_rate) - count * log_rate + mpmath.loggamma(count + 1)


def exact_binomial(log_mean, count, log_theta, logit=None):
    theta = mpmath.exp(log_theta)
    log_total = mpmath.log(theta + mpmath.exp(log_mean))
    ways = mpmath.loggamma(count + theta) - mpmath.loggamma(theta) - mpmath.loggamma(count + 1)
    loss = theta * (log_total - log_theta) + count * (log_total - log_mean) - ways
    if logit is None:
        return loss
    extra = 1 / (1 + mpmath.exp(-logit))
    return -mpmath.log((1 - extra) * mpmath.exp(-loss) + (extra if count == 0 else 0))


def exactly(formula, inputs, digits=60):
    """The terms, and their derivatives by each input."""
    step, rows = mpmath.mpf(10) ** -20, []
    with mpmath.workdps(digits):
        for element in zip(*(x.tolist() for x in inputs), strict=True):
            x = [mpmath.mpf(number) for number in element]
            value = formula(*x)
            moved = (formula(*x[:i], x[i] + step, *x[i + 1 :]) for i in range(len(x)))
            rows.append([float(value), *(float((each - value) / step) for each in moved)])
    return torch.tensor(rows, dtype=torch.float64).t()


def terms_and_slopes(function, inputs, mode, **keywords):
    inputs = leaves(inputs)
    with gpuloss.backend(mode):
        terms = function(*inputs, reduction="none", **keywords)
    return torch.stack([terms.detach(), *torch.autograd.grad(terms.sum(), inputs)]).double().cpu()


def columns(rows, dtype, device):
    return list(torch.tensor(rows, dtype=torch.float64).t().contiguous().to(device, dtype))


def assert_within(got, want, bound):
    worst = ((got - want).abs() / (bound + 1e-300)).max().item()
    assert worst <= 1


@modes
@pytest.mark.parametrize("option", ["exact", "full"])
@pytest.mark.parametrize("log_input", [True, False])
def test_a_large_count_at_its_own_rate(mode, option, log_input, device):
    count = torch.full((8,), 1e7, device=device)
    with gpuloss.backend(mode):
        rate = count.log() if log_input else count
        loss = G.poisson_nll_loss(rate, count, log_input, out_dtype=torch.float32, **{option: True})
    assert loss.item() == pytest.approx(-stats.poisson.logpmf(1e7, 1e7), rel=2e-6)


@modes
@precisions
def test_poisson_over_its_range(mode, dtype, device):
    counts = [0, 1e-3, 0.5, 1, 2, 5, 11, 12, 60, 1e3, 1e5, 1e7]
    factors = [1e-30, 1e-3, 0.55, 0.62, 0.9, 1, 1.001, 1.39, 1.45, 30]
    rows = [(math.log(factor * (k + 0.5)), k) for k in counts for factor in factors]
    inputs = columns(rows, dtype, device)
    got = terms_and_slopes(G.poisson_nll_loss, inputs, mode, exact=True)
    want, eps = exactly(exact_poisson, inputs), torch.finfo(dtype).eps
    # The rate is rounded once. Torch ops cancel in float64.
    rate, count = inputs[0].double().exp().cpu(), inputs[1].double().cpu()
    cancelled = 1e-13 * count * (mode == "torch")
    size = want[0] + ((count > 0) & (count < 1))  # a fraction's factorial is good absolutely
    assert_within(got[0], want[0], 20 * eps * size + 2 * eps * want[1].abs() + cancelled)
    assert_within(got[1], want[1], 2 * eps * (rate + count))
    assert_within(got[2], want[2], 20 * eps * (1 + want[2].abs()))


@modes
@precisions
@pytest.mark.parametrize("inflated", [False, True])
def test_negative_binomial_over_its_range(mode, dtype, inflated, device):
    counts, factors = [0, 1, 2, 7, 30, 1e3, 1e7], [1e-9, 0.02, 0.6, 1, 1.3, 50]
    rows = [
        (math.log(factor * (k + 0.5)), k, math.log(theta), (-9, -0.5, 0.3, 6)[i % 4])[
            : 3 + inflated
        ]
        for i, (k, theta, factor) in enumerate(itertools.product(counts, THETAS, factors))
    ]
    inputs = columns(rows, dtype, device)
    got, want = terms_and_slopes(binomial, inputs, mode), exactly(exact_binomial, inputs)
    mean, count, theta = inputs[0].double().exp(), inputs[1].double(), inputs[2].double().exp()
    # What rounding the mean once does to its slope, and a rounded exponent to a zero's weight.
    reach = ((mean + count) * theta / (mean + theta)).cpu()
    eps = 30 * torch.finfo(dtype).eps
    cancelled = (1e-13 * (1 + count) * (mode == "torch")).cpu()
    assert_within(got[0], want[0], eps * (want[0] + want[1].abs() / 10) + cancelled)
    assert_within(got[1], want[1], eps * reach / 4 + cancelled)
    # The slope by log theta falls as 1 / theta, and so does its error.
    share = ((mean + count) / (mean + count + theta)).cpu()
    spread = want[3].abs() + share * (1 + want[1].abs())
    assert_within(got[3], want[3], eps * spread + cancelled)
    counted = (count > 0).cpu() | (not inflated)
    assert_within(got[2], want[2] * counted, eps * (1 + want[2].abs()))
    if inflated:
        assert_within(got[4], want[4], eps * want[4].abs() + cancelled)


@modes
@precisions
def test_against_scipy(mode, dtype, device):
    log_mean = torch.randn(200, 1, dtype=dtype) * 2 + 1
    log_theta, logit = torch.randn(2, 30, dtype=dtype) * 2
    mean, theta, extra = log_mean.double().exp(), log_theta.double().exp(), logit.double().sigmoid()
    chance = theta / (theta + mean)
    count = torch.tensor(stats.nbinom.rvs(theta, chance, random_state=0))
    log_pmf = torch.tensor(stats.nbinom.logpmf(count, theta, chance))
    wants = [
        -log_pmf,
        -((1 - extra) * log_pmf.exp() + extra * (count == 0)).log(),
        -torch.tensor(stats.poisson.logpmf(count, mean)),
    ]
    inputs = [x.to(device) for x in (log_mean, count, log_theta, logit)]
    with gpuloss.backend(mode):
        gots = [binomial(*inputs[:n], reduction="none") for n in (3, 4)]
        gots.append(G.poisson_nll_loss(*inputs[:2], exact=True, reduction="none"))
    for got, want in zip(gots, wants, strict=True):
        rtol = 3e-6 if dtype == torch.float32 else 1e-10
        torch.testing.assert_close(got.cpu().double(), want, rtol=rtol, atol=0)


@modes
@precisions
def test_logarithms_past_the_range_of_exp(mode, dtype, device):
    logs = [-1000.0, -100.0, -50.0, 50.0, 100.0, 1000.0]
    rows = [(x, k, 1.0) for x in logs for k in (0, 3)] + [(1.0, k, x) for x in logs for k in (0, 3)]
    inputs = columns(rows, dtype, device)
    got, want = terms_and_slopes(binomial, inputs, mode), exactly(exact_binomial, inputs, 600)
    torch.testing.assert_close(got[[0, 1, 3]], want[[0, 1, 3]], rtol=2e-6, atol=1e-12)
    inputs = [x[:8] for x in inputs[:2]]  # the rates that float32 can hold
    got = terms_and_slopes(G.poisson_nll_loss, inputs, mode, exact=True)
    torch.testing.assert_close(got, exactly(exact_poisson, inputs), rtol=2e-6, atol=1e-12)


@modes
def test_limits(mode, device):
    log_mean, count, log_theta = PLAIN.inputs(device=device)
    count, infinite = count.floor(), torch.full_like(count, math.inf)
    poisson = terms_and_slopes(G.poisson_nll_loss, [log_mean, count], mode, exact=True)
    got = terms_and_slopes(binomial, [log_mean, count, infinite], mode)
    torch.testing.assert_close(got, torch.cat([poisson, 0 * poisson[:1]]), rtol=1e-5, atol=1e-6)
    plain = terms_and_slopes(binomial, [log_mean, count, log_theta], mode)
    got = terms_and_slopes(binomial, [log_mean, count, log_theta, -infinite], mode)
    torch.testing.assert_close(got[[0, 1, 3]], plain[[0, 1, 3]], rtol=1e-5, atol=1e-6)
    assert not got[4].any()
    # A certain zero costs nothing.
    for inputs in ([-infinite, 0 * count, log_theta], [log_mean, 0 * count, log_theta, infinite]):
        got = terms_and_slopes(binomial, inputs, mode)
        assert not got[[0, 1, 3]].any()


@modes
@pytest.mark.parametrize("name", ["poisson", "poisson_exact", "negative_binomial", "zero_inflated"])
def test_a_mask_over_missing_targets(name, mode, device):
    case = BY_NAME[name]
    inputs = case.inputs((40, 24), device=device)
    seen = torch.rand(40, 24, device=device) < 0.7
    gaps = [inputs[0], torch.where(seen, inputs[1], torch.nan), *inputs[2:]]
    with gpuloss.backend(mode):
        got = value_and_gradients(case, gaps, mask=~gaps[1].isnan())
    want = value_and_gradients(lambda *x: case.expected(*(each[seen] for each in x)), inputs)
    torch.testing.assert_close(got, want)


@modes
def test_a_nan_dispersion_reaches_every_gradient(mode, device):
    inputs = columns([(0.0, 1.0, math.nan)], torch.float32, device)
    assert terms_and_slopes(binomial, inputs, mode).isnan().all()


def test_a_column_of_means_against_a_row_of_counts_warns():
    with pytest.warns(UserWarning, match=r"log_mean has shape \[4, 1\] and target \[4\]"):
        binomial(torch.zeros(4, 1), torch.ones(4), torch.zeros(()))


def with_shared(case, shape, shared, dtype, device):
    """The inputs from the dispersion on have the `shared` shapes."""
    inputs = case.inputs(shape, dtype, device)
    return inputs[:2] + [
        torch.randn(own, device=device).to(dtype) for own in shared[: len(inputs) - 2]
    ]


def floor_for(inputs):
    """A lone sum of terms of both signs may be far smaller than they are."""
    return 2e-5 if min(x.numel() for x in inputs) == 1 else None


SHARED = [
    *(
        ((rows, genes), [(genes,)] * 2)
        for rows, genes in [(2, 3), (37, 52), (600, 9), (70, 260), (35, 1031)]
    ),
    ((5, 7, 24), [(1, 24), (5, 7, 24)]),
    ((5, 7, 24), [(7, 24), ()]),
    ((50, 24), [(), (1, 1)]),
    # The core leaves these to a sum afterwards.
    ((50, 24), [(50, 1), (24,)]),
    ((5, 7, 24), [(7, 1), (5, 1, 24)]),
    ((0, 24), [(24,), ()]),
]


@pytest.mark.parametrize("case", [PLAIN, INFLATED], ids=["plain", "inflated"])
@pytest.mark.parametrize(("shape", "shared"), SHARED, ids=str)
@floats
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_shared_inputs(case, shape, shared, dtype, reduction, device):
    inputs = with_shared(case, shape, shared, dtype, device)
    assert_accurate(case, inputs, floor=floor_for(inputs), reduction=reduction)
    mask = torch.rand(shape, device=device) < 0.7
    assert_accurate(case, inputs, floor=floor_for(inputs), reduction=reduction, mask=mask)


@pytest.mark.parametrize("shared", [(24,), (), (50, 1)], ids=str)
@pytest.mark.parametrize("layout", ["transposed", "sliced", "integers"])
@pytest.mark.parametrize("expected", [None, 1.75, 1.0])
def test_shared_inputs_in_other_layouts(shared, layout, expected, device):
    inputs = with_shared(PLAIN, (50, 24), [shared], torch.float32, device)
    change = {
        "transposed": lambda x: x.t().contiguous().t(),
        "sliced": lambda x: x.repeat(1, 2)[:, 1:25],
        "integers": lambda x: x.long() if x is inputs[1] else x,
    }[layout]
    inputs[:2] = [change(x) for x in inputs[:2]]
    assert_accurate(PLAIN, inputs, lambda *x: PLAIN(*x, expect_grad=expected), floor_for(inputs))


@pytest.mark.parametrize("shared", [(64,), ()], ids=str)
def test_a_retried_tile_is_summed_once(shared, device):
    inputs = with_shared(INFLATED, (300, 64), [shared] * 2, torch.float32, device)
    inputs[0][::7, ::5] = 95
    got, want = (
        value_and_gradients(INFLATED, [x.to(dtype) for x in inputs])
        for dtype in (torch.float32, torch.float64)
    )
    assert max(error(a, b) for a, b in zip(got, want, strict=True)) < 1e-6


@pytest.mark.cuda
@pytest.mark.parametrize(
    "shape", [(200_003, 4), (4096, 512), (3000, 2001), (700, 30000), (9, 140_000), (3, 300_000)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@reductions
def test_sums_over_many_blocks_repeat(shape, dtype, reduction):
    for shared in ([shape[1:]] * 2, [shape[1:], ()]):
        inputs = with_shared(INFLATED, shape, shared, dtype, "cuda")
        first = assert_accurate(INFLATED, inputs, floor=floor_for(inputs), reduction=reduction)
        for _ in range(3):
            assert_same_bits(first, value_and_gradients(INFLATED, inputs, reduction=reduction))


@pytest.mark.parametrize("scalars", [(0,), (0, 3), (2, 3), (0, 2, 3)], ids=str)
def test_single_numbers_are_summed_beside_the_loss(scalars, device):
    inputs = INFLATED.inputs((70, 131), device=device)
    inputs = [x[0, 0] if index in scalars else x for index, x in enumerate(inputs)]
    mask = torch.rand(70, 131, device=device) < 0.7
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*log_mean has shape")
        assert_accurate(INFLATED, inputs, floor=floor_for(inputs), mask=mask)


@pytest.mark.cuda
def test_every_input_but_one_shared():
    inputs = with_shared(INFLATED, (900, 300), [(300,)] * 2, torch.float32, "cuda")
    assert_accurate(INFLATED, [inputs[0][0], *inputs[1:]])


@pytest.mark.cuda
def test_a_dispersion_per_gene_needs_no_full_temporary():
    log_mean, count, log_theta = with_shared(PLAIN, (8192, 2000), [(2000,)], torch.float32, "cuda")
    wanted = leaves([log_mean, log_theta])
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(binomial(wanted[0], count, wanted[1]), wanted)
    assert torch.cuda.max_memory_allocated() - before < log_mean.nbytes + 3 * 2**20


@pytest.mark.cuda
@pytest.mark.parametrize("expected", [None, 1.75])
def test_summed_gradients_in_a_graph(expected):
    inputs = with_shared(INFLATED, (2000, 600), [(600,), ()], torch.float32, "cuda")
    value_and_gradients(INFLATED, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = value_and_gradients(INFLATED, inputs, expect_grad=expected)
    for _ in range(2):
        inputs[0].normal_()
        graph.replay()
        assert_same_bits(got, value_and_gradients(INFLATED, inputs, expect_grad=expected))
