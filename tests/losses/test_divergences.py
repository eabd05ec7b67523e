"""f_divergence and its shorthands: SciPy's values, and the cases that need care."""

import functools
import math

import numpy as np
import pytest
import torch
from compare import assert_same_bits, error, modes, powers_of_two_for, value_and_gradients
from scipy import special, stats
from scipy.spatial import distance
from table import divergence

import gpuloss
from gpuloss import functional as G

KINDS = ["kl", "reverse_kl", "js", "total_variation", "hellinger", "chi_square"]
kinds = pytest.mark.parametrize("kind", KINDS)
widths = pytest.mark.parametrize("width", [10, 40_001])

SCIPY = {
    "kl": lambda p, q: stats.entropy(p, q),
    "reverse_kl": lambda p, q: stats.entropy(q, p),
    "js": lambda p, q: distance.jensenshannon(p, q) ** 2,
    "total_variation": lambda p, q: distance.cityblock(p, q) / 2,
    "hellinger": lambda p, q: distance.sqeuclidean(np.sqrt(p), np.sqrt(q)) / 2,
    "chi_square": lambda p, q: stats.chisquare(p, q).statistic,
}


def rows_of(kind, **options):
    return functools.partial(G.f_divergence, kind=kind, reduction="none", **options)


def exactly(kind, inputs, **options):
    wide = [x.double() for x in inputs]
    return value_and_gradients(functools.partial(divergence, kind=kind), wide, **options)


@kinds
@modes
@pytest.mark.parametrize("temperature", [1, 0.4, 3.0])
@pytest.mark.parametrize(
    ("dtype", "rtol"), [(torch.float32, 3e-6), (torch.float64, 1e-11)], ids=str
)
def test_against_scipy(kind, mode, temperature, dtype, rtol, device):
    logits = torch.randn(2, 3, 4, 700, dtype=dtype)
    p, q = special.softmax(logits.double().numpy() / temperature, axis=-1).reshape(2, 12, 700)
    want = torch.tensor([SCIPY[kind](*pair) for pair in zip(p, q, strict=True)]).reshape(3, 4)
    options = {"eps": 0} if kind == "chi_square" else {}
    with gpuloss.backend(mode):
        got = rows_of(kind, temperature=temperature, **options)(*logits.to(device))
    torch.testing.assert_close(got.cpu().double(), want, rtol=rtol, atol=0)


@modes
@pytest.mark.parametrize("beta", [1e-4, 0.1, 0.5, 0.75, 0.9999])
def test_weighted_jensen_shannon_against_scipy(mode, beta, device):
    logits = torch.randn(2, 5, 300) * 2
    p, q = special.softmax(logits.double().numpy(), axis=-1)
    m = beta * p + (1 - beta) * q
    want = (beta * special.rel_entr(p, m) + (1 - beta) * special.rel_entr(q, m)).sum(-1)
    with gpuloss.backend(mode):
        got = G.js_divergence(*logits.to(device), beta, reduction="none")
    torch.testing.assert_close(got.cpu().double(), torch.tensor(want), rtol=3e-6, atol=0)


def test_shorthands_and_order(device):
    inputs = list(torch.randn(2, 6, 50, device=device))

    def f(kind, **options):
        return functools.partial(G.f_divergence, kind=kind, **options)

    for one, other in [
        (G.js_divergence, f("js")),
        (functools.partial(G.js_divergence, beta=0), f("kl")),
        (functools.partial(G.js_divergence, beta=1), f("reverse_kl")),
        (functools.partial(G.chi_square_divergence, eps=0.01), f("chi_square", eps=0.01)),
        (lambda p, q: G.distillation_loss(q, p), f("kl")),
        (lambda p, q: G.distillation_loss(q, p, "js", beta=0.2), f("js", beta=0.2)),
    ]:
        assert_same_bits(value_and_gradients(one, inputs), value_and_gradients(other, inputs))
    student, teacher = inputs
    want = torch.nn.functional.kl_div(
        student.log_softmax(-1), teacher.softmax(-1), reduction="batchmean"
    )
    torch.testing.assert_close(G.distillation_loss(student, teacher), want)


@kinds
@modes
@widths
@pytest.mark.parametrize(
    "fillers",
    [(-math.inf, -math.inf), (-200.0, -300.0), (-3e38, -3e38), (-math.inf, -3e38), (-1e4, -1e9)],
    ids=str,
)
def test_classes_that_both_rule_out(kind, mode, width, fillers, device):
    """They come first, so that a long row starts with tiles of nothing else."""
    rest = list(torch.randn(2, 3, 7, device=device))
    inputs = [
        torch.cat([torch.full((3, width - 7), filler, device=device), x], 1)
        for filler, x in zip(fillers, rest, strict=True)
    ]
    with gpuloss.backend(mode):
        value, *gradients = value_and_gradients(rows_of(kind, temperature=0.5), inputs)
    want = value_and_gradients(
        functools.partial(divergence, kind=kind, temperature=0.5), [x.double() for x in rest]
    )
    for got, exact in zip([value, *(x[:, -7:] for x in gradients)], want, strict=True):
        assert error(got, exact) < 3e-6
    assert all(x[:, :-7].eq(0).all() for x in gradients)


@modes
@pytest.mark.parametrize(
    ("kind", "want"),
    [
        ("kl", math.log(2)),
        ("reverse_kl", math.inf),
        ("js", 0.75 * math.log(4 / 3)),
        ("total_variation", 0.5),
        ("hellinger", 1 - math.sqrt(0.5)),
    ],
)
def test_a_class_that_one_rules_out(mode, kind, want, device):
    inputs = [torch.tensor([0, -math.inf], device=device), torch.zeros(2, device=device)]
    with gpuloss.backend(mode):
        value, *gradients = value_and_gradients(rows_of(kind), inputs)
    assert value.item() == pytest.approx(want, rel=1e-6)
    assert all(x.isfinite().all() for x in gradients[: 1 if want == math.inf else 2])


@kinds
@modes
@widths
@pytest.mark.parametrize("changed", [1.0, 0.01])
def test_bfloat16_distributions_that_nearly_agree(kind, mode, width, changed, device):
    """Some logits differ by one unit in the last place. The bound is that of one rounding."""
    p = torch.randn(8, width, device=device).bfloat16()
    steps = (torch.rand(p.shape, device=device) < changed).short()
    steps[:, ::2], steps[:, 1] = 0, 1
    inputs = [p, (p.view(torch.int16) + steps).view(torch.bfloat16)]
    with gpuloss.backend(mode):
        gots = value_and_gradients(rows_of(kind), inputs, powers_of_two_for)
    for got, want in zip(gots, exactly(kind, inputs, upstream=powers_of_two_for), strict=True):
        assert error(got, want) < 2**-8


@pytest.mark.parametrize("width", [16, 4096])
def test_kl_of_near_distributions_behind_different_masks(width, device):
    p = torch.randn(8, width, device=device)
    q = p + 1e-3 * torch.randn_like(p)
    want = exactly("kl", [p[:, 8:], q[:, 8:]])[0]
    p[:, :8], q[:, :8] = torch.finfo(p.dtype).min, -torch.inf
    assert error(value_and_gradients(rows_of("kl"), [p, q])[0], want) < 1e-3


@widths
@pytest.mark.parametrize("change", [1e-3, 0.03, 0.2])
def test_kl_where_only_the_largest_logit_differs(width, change, device):
    """Its sums are relative to that logit, so every other class then seems to differ."""
    p = torch.randn(8, width, device=device)
    inputs = [p, p + change * (p == p.amax(1, keepdim=True))]
    for got, want in zip(
        value_and_gradients(rows_of("kl"), inputs), exactly("kl", inputs), strict=True
    ):
        assert error(got, want) < 2**-8


@pytest.mark.parametrize("q", [[0, -1e9], [0, -3e38], [0, -3.0]], ids=str)
def test_kl_where_p_rounds_to_one(q, device):
    inputs = [torch.tensor(logits, device=device) for logits in ([0, -20.0], q)]
    _, gradient, _ = value_and_gradients(rows_of("kl"), inputs)
    assert error(gradient, exactly("kl", inputs)[1]) < 1e-5


@kinds
@modes
@widths
def test_equal_logits_give_exactly_zero(kind, mode, width, device):
    x = torch.randn(3, width, device=device) * 5
    with gpuloss.backend(mode):
        results = value_and_gradients(rows_of(kind, temperature=0.3), [x, x.clone()])
    assert results[0].eq(0).all()
    assert all(gradient.abs().max() < 1e-6 for gradient in results[1:])


@kinds
def test_no_classes(kind, device):
    value, *gradients = value_and_gradients(rows_of(kind), torch.ones(2, 3, 0, device=device))
    assert value.tolist() == [0, 0, 0]
    assert all(x.shape == (3, 0) for x in gradients)


@kinds
@modes
@widths
def test_huge_logits(kind, mode, width, device):
    steps = torch.randint(-3, 3, (2, 4, width), device=device) * 256.0
    with gpuloss.backend(mode):
        got = value_and_gradients(rows_of(kind, temperature=300), [steps[0] + 3e9, steps[1] - 3e9])
    want = value_and_gradients(
        functools.partial(divergence, kind=kind, temperature=300), list(steps.double())
    )
    bound = 3e-6 if mode == "native" else 1e-4  # torch's own float32 sums are coarser
    assert all(error(a, b) < bound for a, b in zip(got, want, strict=True))


@kinds
@modes
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_logit_spoils_its_row_alone(kind, mode, side, bad, device):
    inputs = list(torch.randn(2, 3, 70, device=device))
    inputs[side][1, 33] = bad
    with gpuloss.backend(mode):
        value, *gradients = value_and_gradients(rows_of(kind), inputs)
    assert value.isnan().tolist() == [False, True, False]
    assert all(x[::2].isfinite().all() for x in gradients)
    assert gradients[side][1].isnan().any()


@pytest.mark.parametrize("kind", ["kl", "js", "hellinger"])
def test_curvature_where_they_agree_is_the_fisher_matrix(kind):
    x = torch.randn(5, dtype=torch.float64)
    p = x.softmax(0)
    got = torch.autograd.functional.hessian(lambda y: G.f_divergence(x, y, kind), x.clone())
    torch.testing.assert_close(got, (p.diag() - p.outer(p)) / (1 if kind == "kl" else 4))


X = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("call", "exception", "message"),
    [
        (lambda: G.f_divergence(X, X, "jsd"), ValueError, "kind must be one of 'kl'.*'jsd'"),
        (lambda: G.f_divergence(X, X, ["kl"]), ValueError, "kind must be one of"),
        (lambda: G.distillation_loss(X, X, beta=0.9), ValueError, "only kind='js' has one"),
        (lambda: G.f_divergence(X, X, "js", eps=0), ValueError, "only kind='chi_square' has one"),
        (lambda: G.js_divergence(X, X, 1.5), ValueError, "beta must be from 0 to 1, but is 1.5"),
        (lambda: G.js_divergence(X, X, math.nan), ValueError, "beta must be from 0 to 1"),
        (lambda: G.js_divergence(X, X, temperature=0), ValueError, "temperature must be positive"),
        (lambda: G.js_divergence(X, X, temperature="1"), TypeError, "temperature must be a number"),
        (lambda: G.distillation_loss(X, None), TypeError, "teacher_logits must be a Tensor"),
        (lambda: G.distillation_loss(1, X, "reverse_kl"), TypeError, "student_logits must be a"),
        (lambda: G.distillation_loss(X, X.T), RuntimeError, r"teacher_logits has shape \[3, 4\]"),
    ],
)
def test_bad_arguments(call, exception, message):
    with pytest.raises(exception, match=message):
        call()
