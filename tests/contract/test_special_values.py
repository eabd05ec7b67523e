"""NaN, infinities, ties and overflow."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from compare import assert_accurate, assert_same_bits, leaves, modes, value_and_gradients
from table import BY_NAME, cases

import gpuloss
from gpuloss import functional as G

INF, NAN = math.inf, math.nan


@pytest.fixture
def tensor(device):
    return lambda data, dtype=torch.float32: torch.tensor(data, dtype=dtype, device=device)


@pytest.fixture(params=["kernel", "reference"])
def gradients(request):
    """Value and gradients of the sum, from the kernels or from what double backward uses."""

    def compute(function, *inputs, **options):
        inputs = leaves(inputs)
        value = function(*inputs, reduction="none", **options)
        graph = request.param == "reference"
        wanted = [x for x in inputs if x.requires_grad]
        found = torch.autograd.grad(value.sum(), wanted, create_graph=graph, materialize_grads=True)
        return [x.tolist() for x in (value, *found)]

    return compute


@cases("pointwise", "rowwise")
def test_nan_reaches_its_own_term_only(case, device):
    if case.name.startswith("bce") and case.has("checked"):
        pytest.skip("torch rejects a NaN probability")
    for which, column in itertools.product(case.full, range(12)):
        inputs = case.inputs(device=device)
        want = case(*inputs, reduction="none")
        column = inputs[1][3].item() if case.name.startswith("nll") else column
        inputs[which][3, column] = NAN
        want[(3, column)[: want.dim()]] = NAN
        torch.testing.assert_close(case(*inputs, reduction="none"), want, equal_nan=True)
        assert case(*inputs).isnan()


def test_zero_cancels_an_infinity(tensor, gradients):
    logits, ones = tensor([-INF, INF, INF, -INF]), tensor([0.0, 1.0, 0.0, 1.0])
    want = [[0.0, 0.0, INF, INF], [0.0, 0.0, 1.0, -1.0], [INF, -INF, -INF, INF]]
    assert gradients(G.binary_cross_entropy_with_logits, logits, ones) == want
    balanced = {"pos_weight": tensor([0.0])}
    assert gradients(G.binary_cross_entropy_with_logits, logits, ones, **balanced)[0][3] == 0
    assert gradients(G.multilabel_soft_margin_loss, logits[:2], ones[:2])[:2] == [0, [0, 0]]
    assert gradients(G.soft_margin_loss, logits[:2], tensor([-1.0, 1.0]))[:2] == [[0, 0], [0, 0]]
    assert gradients(G.kl_div, tensor([-INF, -1.0]), tensor([0.0, 0.0]))[:2] == [[0, 0], [0, 0]]
    found = gradients(G.kl_div, tensor([-INF, -1.0]), tensor([-INF, -INF]), log_target=True)
    assert found[:2] == [[0, 0], [0, 0]]


@pytest.mark.parametrize("width", [3, 4, 40001])
def test_classes_without_mass_may_be_ruled_out(width, tensor, gradients):
    logits, target = tensor([[-INF] * (width - 2) + [0.0, 0.0]]), tensor([[0.0] * width])
    target[0, -2:] = tensor([0.25, 0.75])
    weight, last = (logits[0] == 0).float(), tensor([width - 1], torch.int64)
    for found, value, slopes in [
        (gradients(G.cross_entropy, logits, target), 1, [0.25, -0.25]),
        (gradients(G.cross_entropy, logits, last), 1, [0.5, -0.5]),
        (
            gradients(G.cross_entropy, logits, last, weight=weight, label_smoothing=0.5),
            0.5 + 1 / width,
            [0.25, -0.25],
        ),
    ]:
        assert found[0] == pytest.approx([value * math.log(2)])
        assert found[1][0] == pytest.approx([0] * (width - 2) + slopes)


@pytest.mark.parametrize("name", ["ce", "ce_smoothed", "ce_both", "ce_soft"])
@pytest.mark.parametrize("width", [4, 19, 5000])
def test_cross_entropy_of_huge_logits(name, width, device):
    """Adding log(sum) to the largest logit would lose it, and unscaled gaps would overflow."""
    case = BY_NAME[name]
    x, *rest = case.inputs((6, width), device=device)
    torch.testing.assert_close(
        value_and_gradients(case, [x * 0 + 3e9, *rest]), value_and_gradients(case, [x * 0, *rest])
    )
    x[:, 1:-1] = -1e38
    for scores in (x, torch.where(x > 0, x, x - 300) + 3000):
        assert all(
            result.isfinite().all()
            for result in assert_accurate(case, [scores, *rest], reduction="none")
        )


@pytest.mark.parametrize("name", ["nll", "ce", "ce_both"])
@modes
def test_ignored_rows_reach_nothing(name, mode, device):
    case = BY_NAME[name]
    x, target, *rest = case.inputs(device=device)
    function = functools.partial(case, out_dtype=torch.float32)
    with gpuloss.backend(mode):
        want = value_and_gradients(function, [x, target, *rest])
        x[target == -100] = NAN
        assert_same_bits(value_and_gradients(function, [x, target, *rest]), want)
        value, gradient, *_ = value_and_gradients(function, [x, target * 0 - 100, *rest])
    assert value.isnan()
    assert gradient.eq(0).all()


def test_cross_entropy_in_half_precision(device):
    """The sum passes 65504, and the gradient is subnormal until the loss scale reaches it."""
    x = torch.zeros(2, 1200, 80, 80, dtype=torch.float16, device=device, requires_grad=True)
    loss = G.cross_entropy(x, torch.zeros(2, 80, 80, dtype=torch.int64, device=device))
    (loss.float() * 8192).backward()
    assert loss == torch.tensor(math.log(1200)).half()
    assert x.grad[:, 1:].eq(torch.tensor(8192 / 1200 / 12800).half()).all()


def test_bce_has_torchs_floors(tensor, gradients):
    x, y = tensor([0.0, 1.0, 1e-20, 1e-44]), tensor([1.0, 0.0, 1.0, 1.0])
    value, by_input, _ = gradients(G.binary_cross_entropy, x, y)
    assert value == pytest.approx([100, 100, 20 * math.log(10), 100])
    assert by_input == pytest.approx([-1e12, 1e12, -1e12, -1e12])


@pytest.mark.parametrize("name", ["bce", "bce_logits", "soft_margin"])
@pytest.mark.parametrize("size", [1e-3, 3, 12, 60])
def test_small_losses_keep_their_digits(name, size, device):
    logit = (torch.rand(500, dtype=torch.float64, device=device) / 4 + 1) * size
    x = (-logit).sigmoid() if name == "bce" else logit
    y = torch.full_like(x, float(name != "bce"))
    exact = -(-x.float().double()).log1p() if name == "bce" else (-x.float().double()).exp().log1p()
    got = BY_NAME[name](x.float(), y.float(), reduction="none")
    torch.testing.assert_close(got.double(), exact, rtol=1e-6, atol=0)


def test_logistic_losses_far_on_the_wrong_side(tensor, gradients):
    assert gradients(G.soft_margin_loss, tensor([-150.0]), tensor([1.0])) == [[150], [-1], [150]]
    found = gradients(G.multilabel_soft_margin_loss, tensor([3e38] * 4), tensor([0.0] * 4))
    assert found[:2] == [pytest.approx(3e38), [0.25] * 4]


def test_second_derivative_of_logistic_losses_at_zero(tensor):
    for name in ("bce_logits", "soft_margin"):
        hessian = torch.autograd.functional.hessian(
            lambda x, name=name: BY_NAME[name](x, tensor(1.0)), tensor(0.0)
        )
        assert hessian == 0.25


@pytest.mark.parametrize(
    ("name", "scale", "dtype"),
    [
        ("cosine", 300, torch.float16),
        ("cosine", 1e30, torch.float32),
        ("triplet", 1e30, torch.bfloat16),
        ("triplet_p1", 3e35, torch.float32),
        ("triplet_p3_swap", 1e20, torch.float32),
        ("multi_margin", 1e37, torch.float32),
        ("multi_margin_squared", 1e18, torch.float32),
        ("multilabel_margin", 1e36, torch.float32),
    ],
)
def test_a_rows_sum_overflows_but_its_term_does_not(name, scale, dtype, device):
    case = BY_NAME[name]
    inputs = case.inputs((9, 3000), torch.float64, device)
    inputs = [x * scale if i in case.full else x for i, x in enumerate(inputs)]
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    results = assert_accurate(case, inputs, reduction="none", floor=1e-5)
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("p", [16, 300])
@pytest.mark.parametrize("scale", [1e-6, 100])
def test_triplet_with_a_high_power(p, scale, tensor):
    inputs = [tensor([[0.0, 0.0]]), tensor([[5.0, 0.0]]) * scale, tensor([[0.0, 4.0]]) * scale]
    value, *slopes = value_and_gradients(G.triplet_margin_loss, inputs, margin=scale, p=p, eps=0)
    torch.testing.assert_close(value, tensor(2.0 * scale), rtol=1e-6, atol=0)
    want = tensor([[[-1.0, 1.0]], [[1.0, 0.0]], [[0.0, -1.0]]]) * 1.75
    torch.testing.assert_close(torch.stack(slopes), want, rtol=1e-4, atol=0)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, INF, -INF, -1])
def test_triplet_ties_and_zero_distances(p, tensor, gradients):
    anchor, other = tensor([[1.0, 2.0, 3.0]]), tensor([[0.0, 3.0, 3.0]])
    for inputs in [(anchor, anchor, anchor), (anchor, other, anchor), (anchor, anchor, other)]:
        options = {"p": p, "eps": 0, "swap": True, "margin": 5.0}
        got, want = (
            gradients(f, *inputs, **options) for f in (G.triplet_margin_loss, F.triplet_margin_loss)
        )
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6)


def test_triplet_with_p_zero_counts(tensor):
    inputs = [tensor([[1.0, 2.0, 3.0]]), tensor([[0.0, 3.0, 3.0]]), tensor([[1.0, 2.0, 3.5]])]
    value, *slopes = value_and_gradients(G.triplet_margin_loss, inputs, p=0, eps=0)
    assert value == 2
    assert all(slope.eq(0).all() for slope in slopes)


def test_slopes_at_a_corner(tensor, gradients):
    ones, lists = tensor([[1.0, 0.0]]), tensor([[0, -1]], torch.int64)
    assert gradients(G.l1_loss, ones, ones)[1] == [[0, 0]]
    clamp = gradients(lambda x, reduction: x.clamp_min(0), tensor(0.0))[1]  # differs by release
    assert gradients(G.margin_ranking_loss, ones, ones, ones * 0 + 1)[1] == [[-clamp, -clamp]]
    assert gradients(G.multi_margin_loss, ones, lists[:, 0])[1] == [[0, 0]]
    assert gradients(G.multilabel_margin_loss, ones, lists)[1] == [[0, 0]]
    assert gradients(G.cosine_embedding_loss, ones, 1 - ones, tensor([-1.0]))[1] == [[0, clamp]]


def test_gaussian_with_extreme_variances(tensor):
    case = BY_NAME["gaussian"]
    inputs = [tensor([1e38, 1e25, 1.0, 1.0]), tensor([0.0] * 4), tensor([3e38, 1e20, 0.0, 1e-42])]
    for index in range(4):
        assert_accurate(case, [x[index : index + 1] for x in inputs])


def test_infinite_weight_of_an_absent_class(tensor, gradients):
    x, weight, want = tensor([0.0, 0.0]), tensor([1.0, INF]), pytest.approx([math.log(2)] * 2)
    found = gradients(G.binary_cross_entropy_with_logits, x, tensor([1.0, 0.0]), pos_weight=weight)
    assert found[:2] == [want, [-0.5, 0.5]]
    found = gradients(G.cross_entropy, x, tensor([1.0, 0.0]), weight=weight)
    assert found[:2] == [pytest.approx(math.log(2)), [-0.5, 0.5]]


def test_an_inactive_infinite_ranking_has_no_gradient(tensor, gradients):
    assert (
        gradients(G.margin_ranking_loss, tensor([INF]), tensor([0.0]), tensor([1.0])) == [[0]] * 4
    )


@pytest.mark.parametrize("name", ["nll_weighted", "ce_weighted"])
def test_a_weighted_term_overflows_but_the_mean_does_not(name, tensor):
    x = tensor([[0.0, 0.0]] * 100)
    x[0, 1] = torch.finfo(torch.float32).min
    inputs = [x, tensor([1] * 100, torch.int64), tensor([1.0, 2.0])]
    assert assert_accurate(BY_NAME[name], inputs)[0].isfinite()


@pytest.mark.parametrize("name", ["triplet", "triplet_p2.5"])
def test_distances_overflow_but_their_difference_does_not(name, tensor):
    inputs = [tensor([[value] * 64]) for value in (0.0, 1e38, -0.9e38)]
    assert_accurate(BY_NAME[name], inputs, floor=1e-5)


@modes
def test_masked_mean_over_zero_weights_is_zero(mode, tensor):
    inputs = [tensor([[1.0, 2.0, 3.0]]), tensor([1], torch.int64), tensor([2.0, 0.0, 2.0])]
    with gpuloss.backend(mode):
        results = value_and_gradients(BY_NAME["ce_both"], inputs, mask=tensor([1.0]))
    assert all(result.eq(0).all() for result in results)


def test_hinge_other_labels_take_both_terms(tensor, gradients):
    found = gradients(G.hinge_embedding_loss, tensor([0.25, 0.25, 3.0]), tensor([0.0, -2.0, 0.5]))
    assert found == [[1.0, 1.0, 3.0], [0.0, 0.0, 1.0], [0.0, 0.0, 0.0]]


def test_hinge_at_the_margin_and_at_infinity(tensor, gradients):
    x, y = tensor([0.1, INF, -INF]), tensor([-1.0, -1.0, 1.0])
    value, by_input, _ = gradients(G.hinge_embedding_loss, x, y, margin=0.1)
    at_margin = gradients(F.hinge_embedding_loss, x, y, margin=0.1)[1][0]
    assert (value, by_input) == ([0.0, 0.0, -INF], [at_margin, 0.0, 1.0])


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("margin_ranking_loss", [[1.0, 2.0], [0.5, 2.5], [1.0, -1.0]], {"margin": 0.5}),
        ("margin_ranking_loss", [[0.0, 0.0], [0.0, 0.0], [1.0, -1.0]], {}),
        ("cosine_embedding_loss", [[[1.0, 0.0]], [[0.0, 1.0]], [-1]], {}),
        ("multi_margin_loss", [[[1.0, 0.0]], [0]], {}),
        ("multilabel_margin_loss", [[[1.0, 0.0]], [[0, -1]]], {}),
        *(
            (name, [[[0.0, 0.0]], [[1.0, 0.0]], [[0.0, 2.0]]], options)
            for name, options in [
                *(("triplet_margin_loss", {"p": p, "eps": 0.0}) for p in (1, 2, INF)),
                (
                    "triplet_margin_with_distance_loss",
                    {"distance_function": torch.nn.PairwiseDistance(eps=0)},
                ),
            ]
        ),
    ],
)
def test_a_margin_that_is_just_met_has_torchs_gradient(name, inputs, options, gradients, device):
    inputs = [torch.tensor(x) for x in inputs]
    wanted = leaves(inputs)
    getattr(F, name)(*wanted, reduction="sum", **options).backward()
    value, *found = gradients(getattr(G, name), *(x.to(device) for x in inputs), **options)
    assert not any(value)
    assert found == [x.grad.tolist() for x in wanted if x.requires_grad]


def test_poisson_zero_count_cancels_an_infinite_log_rate(tensor, gradients):
    assert gradients(G.poisson_nll_loss, tensor([-INF]), tensor([0.0])) == [[0.0], [0.0], [INF]]
    found = gradients(G.poisson_nll_loss, tensor([0.0]), tensor([0.0]), log_input=False, eps=0)
    assert found == [[0.0], [1.0], [INF]]


def test_poisson_stirling_does_not_leak_into_small_counts(tensor, gradients):
    found = gradients(G.poisson_nll_loss, tensor([0.0, 0.0]), tensor([0.0, 1.0]), full=True)
    assert found == [[1.0, 1.0], [1.0, 0.0], [0.0, 0.0]]


def test_poisson_negative_rate_is_nan(tensor):
    assert G.poisson_nll_loss(tensor([-2.0]), tensor([1.0]), log_input=False).isnan()


@pytest.mark.parametrize(
    ("name", "large", "dtype"),
    [
        ("value", 400.0, torch.float16),
        ("value", 1e20, torch.float32),
        ("value", 1e20, torch.bfloat16),
        ("poisson", 12.0, torch.float16),
        ("poisson", 91.0, torch.float32),
    ],
)
@pytest.mark.parametrize("size", [4096, 4099])
def test_one_term_overflows_but_the_mean_does_not(name, large, dtype, size, device):
    case = BY_NAME[name]
    inputs = case.inputs((size,), dtype, device)
    inputs[0][-2] = large
    mask = torch.arange(size, device=device) % 5 != 0
    assert all(result.isfinite().all() for result in assert_accurate(case, inputs, mask=mask))


def test_the_sum_overflows_but_the_mean_does_not(device):
    x = torch.full((5000,), 3e38, device=device)
    torch.testing.assert_close(G.hinge_embedding_loss(x, torch.ones_like(x)), x[0])


def test_half_gradient_is_scaled_before_it_is_rounded(device):
    x = torch.full((1 << 20,), 0.01, dtype=torch.float16, device=device, requires_grad=True)
    (G.value_loss(x, torch.zeros_like(x)) * 65536).backward()
    torch.testing.assert_close(x.grad, x.detach() / 8, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_survives_a_round_trip(dtype, device):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    ones = torch.ones_like(halves)
    assert_same_bits([G.hinge_embedding_loss(halves, ones, reduction="none")], [halves])
    finite = halves[halves.isfinite()].float()
    between = torch.cat([finite * (1 + 2**-11), finite * (1 + 2**-8), finite * 1.3])
    got = G.hinge_embedding_loss(between, between.new_ones(()), reduction="none", out_dtype=dtype)
    assert_same_bits([got], [between.to(dtype)])


@pytest.mark.parametrize("width", [7, 512, 20000])
def test_chi_square_of_equal_logits_is_exactly_zero(width, device):
    x = torch.randn(5, width, device=device) * 4
    assert all(x.eq(0).all() for x in value_and_gradients(G.chi_square_divergence, [x, x.clone()]))


@pytest.mark.parametrize("scale", [1e-2, 5, 30])
@pytest.mark.parametrize("width", [10, 4096, 32000])
def test_chi_square_from_flat_to_peaked(scale, width, device):
    case = BY_NAME["chi_square"]
    assert_accurate(case, [x * scale for x in case.inputs((64, width), device=device)])


@pytest.mark.parametrize("width", [8, 40001])
def test_chi_square_with_classes_ruled_out(width, device):
    case = BY_NAME["chi_square"]
    inputs = case.inputs((4, width), device=device)
    for x in inputs:
        x[:, :-5] = -INF
    assert_accurate(case, inputs, reduction="none")
    inputs[0][1] = -INF
    assert case(*inputs, reduction="none").isnan().tolist() == [False, True, False, False]


@pytest.mark.parametrize("width", [40, 1024, 2048, 16384, 40001])
@pytest.mark.parametrize("offset", [-3000, 0, 3000])
def test_chi_square_finds_the_largest_logit_of_either_sign(width, offset, device):
    """Any other reference overflows or underflows every exponential."""
    case = BY_NAME["chi_square"]
    inputs = case.inputs((9, width), device=device)
    leading = (torch.rand(9, width).argsort(1) < 4).to(device)
    inputs = [torch.where(leading, x, x - 500) + offset for x in inputs]
    assert_accurate(case, inputs, reduction="none")


def test_chi_square_of_huge_logits(tensor):
    got = G.chi_square_divergence(tensor([[3e9, 3e9, 0.0]]), tensor([[-3e38] * 3]))
    torch.testing.assert_close(got, tensor(0.5))


@pytest.mark.parametrize("eps", [1e-8, 1e-3])
def test_chi_square_eps(eps, tensor):
    got = G.chi_square_divergence(tensor([[0.0, 0.0]]), tensor([[0.0, -INF]]), eps)
    torch.testing.assert_close(got, tensor(0.25 / (1 + eps) + 0.25 / eps))


@pytest.mark.parametrize(("eps", "logit"), [(1e-30, -110), (1e-20, -90), (1e-15, -88)])
def test_chi_square_gradient_where_q_underflows_float32(eps, logit, tensor):
    inputs = [tensor([[0.0, 1.0, 0.0]]), tensor([[1.0, 0.0, logit]])]
    p, q = (x.double().requires_grad_() for x in inputs)
    ((p.softmax(1) - q.softmax(1)) ** 2 / (q.softmax(1) + eps)).sum().backward()
    *_, by_q = value_and_gradients(G.chi_square_divergence, inputs, eps=eps)
    torch.testing.assert_close(by_q, 1.75 * q.grad.float())


@modes
def test_chi_square_without_eps(mode, tensor):
    p, q = tensor([[0.0, -60.0, -INF]]), tensor([[0.0, -121.0, -INF]])
    with gpuloss.backend(mode):
        value, by_p, by_q = value_and_gradients(G.chi_square_divergence, [p, q], eps=0)
    torch.testing.assert_close(value, tensor(math.e))
    torch.testing.assert_close(by_p, 1.75 * math.e * tensor([[-2.0, 2.0, 0.0]]))
    torch.testing.assert_close(by_q, 1.75 * math.e * tensor([[1.0, -1.0, 0.0]]))
