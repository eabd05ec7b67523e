"""Under torch.compile a call takes the core, or a formula that Inductor fuses with its producer."""

import itertools
import math
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compare import assert_accurate, error, leaves, value_and_gradients
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from table import BY_NAME, CASES, channels_first, distributions, probabilities
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import gpuloss
from gpuloss import functional as G
from gpuloss._runtime import dispatch
from gpuloss._runtime.compiled import routes, sums, traced
from gpuloss._runtime.compiled.routes import Route

INF, NAN = math.inf, math.nan
WITHOUT_FORMULA = ("poisson_full", "multi_margin", "multilabel_margin", "triplet_p2.5")
TRACED = [case for case in CASES if case.in_torch and not case.name.startswith(WITHOUT_FORMULA)]


def named(*names):
    return pytest.mark.parametrize("case", [BY_NAME[name] for name in names], ids=names)


@pytest.fixture(autouse=True)
def _auto_as_on_a_gpu(_native_and_seeded, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(dispatch, "uses_core", lambda *_: True)
    with gpuloss.backend("auto"):
        yield


class Compiled:
    """A compiled function that tells from its graphs which route it took."""

    def __init__(self, function, **options):
        self.graphs = []
        backend = aot_autograd(
            fw_compiler=self.remember,
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )
        self.function = torch.compile(function, backend=backend, fullgraph=True, **options)

    def __call__(self, *arguments, **keywords):
        return self.function(*arguments, **keywords)

    def remember(self, graph, _inputs):
        self.graphs.append(graph)
        return make_boxed_func(graph)

    def calls(self, op):
        nodes = (node for graph in self.graphs for node in graph.graph.nodes)
        return [node for node in nodes if node.target is op.default]

    @property
    def route(self):
        if self.calls(torch.ops.gpuloss.loss_backward):
            return Route.TWO_PASSES
        return Route.STEP if self.calls(torch.ops.gpuloss.loss_forward) else Route.FORMULA


def behind_a_producer(case):
    return lambda x, *rest, **keywords: case.call(case.function, (x * 1, *rest), **keywords)


def by_formula(case):
    """The formula without a compiler, which would take a second for each call."""

    class Formula(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), keywords=None):
            if function is not torch.ops.gpuloss.loss:
                return function(*arguments, **(keywords or {}))
            name, inputs, parameters, *rest = arguments
            formula = traced.formula_for(name, parameters)
            return routes.by_formula(formula, name, inputs, parameters, *rest)

    def call(*inputs, **keywords):
        with Formula():
            result = case(*inputs, **keywords)
        assert "FusedLoss" not in str(result.grad_fn)
        return result

    return call


formulas = pytest.mark.parametrize("case", TRACED, ids=lambda case: case.name)


@formulas
def test_formula_is_accurate(case, device):
    mask = (torch.rand(case.term_shape((37, 50))) < 0.8).to(device)
    for dtype, keywords in itertools.product(
        (torch.bfloat16, torch.float32, torch.float64),
        ({}, {"reduction": "none"}, {"mask": mask}, {"mask": mask.float(), "divisor": 3}),
    ):
        inputs = case.inputs((37, 50), dtype, device)
        got = assert_accurate(case, inputs, by_formula(case), **keywords)
        assert got[0].dtype == case(*inputs, **keywords).dtype


@formulas
def test_formula_hides_what_is_masked(case, device):
    inputs = case.inputs(device=device)
    mask = (torch.rand(case.term_shape()) < 0.7).to(device)
    want = value_and_gradients(by_formula(case), inputs, mask=mask)
    for index in case.full:
        inputs[index][~mask] = NAN
    got = value_and_gradients(by_formula(case), inputs, mask=mask)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    nothing = value_and_gradients(by_formula(case), inputs, mask=mask & False)
    assert all(result.eq(0).all() for result in nothing)


@formulas
def test_formula_has_the_cores_special_values(case, device):
    """Each combination is a term of its own."""
    specials = [0.0, 1.0, -1.0, 0.25, 40.0, INF, -INF, NAN]
    if case.name in ("bce", "bce_weighted"):
        specials = [0.0, 1.0, 0.25, 1e-20, 1 - 2**-20]
    varied = case.full[:3] if case.name.startswith(("ranking", "triplet")) else case.full[:2]
    grid = torch.tensor(list(itertools.product(specials, repeat=len(varied))), device=device)
    if case.makers[1] in (probabilities, distributions):
        grid = grid[~grid[:, 1].isinf()]
    inputs = case.inputs((len(grid), 3), device=device)
    for column, index in enumerate(varied):
        inputs[index][:, 0] = grid[:, column]
    got, want = (
        value_and_gradients(function, inputs, reduction="none")
        for function in (by_formula(case), case)
    )
    torch.testing.assert_close(got[0], want[0], equal_nan=True)
    is_finite = want[0].isfinite()
    for index in range(1, len(varied) + 1):
        torch.testing.assert_close(got[index][is_finite], want[index][is_finite], equal_nan=True)


@pytest.mark.parametrize(
    ("name", "outlier"),
    [
        *((name, (3e38, -3e38)) for name in ("l1", "huber", "smooth_l1")),
        *((name, (1e20, 0.0)) for name in ("mse", "mse_weighted", "gaussian")),
        *((name, (1e20, -1e20)) for name in ("bce_logits", "bce_logits_balanced", "soft_margin")),
        ("ranking", (3e38, -3e38, -1.0)),
        ("poisson", (91.0, 1.0)),
        ("poisson_rate", (1e10, 1e38)),
        ("kl", (-1e20, 1e20)),
        ("kl_log", (89.0, 90.0)),
    ],
)
def test_one_term_overflows_but_the_mean_does_not(name, outlier, device):
    case = BY_NAME[name]
    inputs = case.inputs((4096,), device=device)
    for tensor, value in zip(inputs, outlier, strict=False):
        tensor[7] = value
    got = value_and_gradients(by_formula(case), inputs)
    wants = value_and_gradients(case, [x.double() for x in inputs])
    assert all(error(result, want) < 1e-6 for result, want in zip(got, wants, strict=True))


@pytest.mark.parametrize(
    ("name", "scale"),
    [("cosine", 1e30), ("triplet", 1e30), ("triplet_p1", 3e35), ("triplet_p3_swap", 1e20)],
)
def test_a_rows_sum_overflows_but_its_term_does_not(name, scale, device):
    case = BY_NAME[name]
    inputs = case.inputs((9, 3000), device=device)
    inputs = [x * scale if index in case.full else x for index, x in enumerate(inputs)]
    results = assert_accurate(case, inputs, by_formula(case), reduction="none", floor=1e-5)
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("scales", [(1e37, 1e37), (1e37, 4.0), (1e25, 1e-3), (1e12, 1e-20)])
def test_a_cosine_of_rows_of_any_two_lengths(scales, device):
    case = BY_NAME["cosine"]
    *rows, label = case.inputs((9, 3000), device=device)
    inputs = [rows[0] * scales[0], (rows[0] + rows[1]) * scales[1], label]
    got = by_formula(case)(*inputs, reduction="none")
    want = case.expected(*(x.double() for x in inputs), reduction="none")
    torch.testing.assert_close(got.double(), want, rtol=0, atol=1e-6)


@named("nll_weighted", "ce_weighted", "ce_both", "mse_fixed_weight")
@pytest.mark.parametrize("size", [2.0**122, 2.0**-110])
def test_the_size_of_weights_cancels(case, size, device):
    *inputs, weight = case.inputs((3000, 5), device=device)
    got, want = (
        value_and_gradients(lambda *x, w=w: by_formula(case)(*x, w) * 2.0**30, inputs)
        for w in (weight * size, weight)
    )
    assert all(error(a, b.double()) < 1e-6 for a, b in zip(got, want, strict=True))


@named("bce", "bce_logits", "soft_margin")
def test_small_losses_keep_their_digits(case, device):
    logit = torch.logspace(-3, 1.8, 500, device=device)
    x = (-logit).sigmoid() if case.name == "bce" else logit
    y = torch.full_like(x, float(case.name != "bce"))
    exact = -(-x.double()).log1p() if case.name == "bce" else (-x.double()).exp().log1p()
    got = by_formula(case)(x, y, reduction="none")
    torch.testing.assert_close(got.double(), exact, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("shape", "order", "parts"),
    [
        ((), (), 1),
        ((0, 9), (0, 1), 1),
        ((40, 600), (0, 1), 40),
        ((600, 40), (1, 0), 600),
        ((8, 30, 100), (2, 0, 1), 8),
        ((2**15,), (0,), 64),
        ((2**21,), (0,), 1024),
        ((10007, 17), (0, 1), 10007),
        ((10007,), (0,), 1),
    ],
)
def test_sums_in_parts(shape, order, parts):
    x = torch.randint(9, shape).permute(order)
    assert sums.add_up(x, x, None) == x.sum()
    assert sums.any_by_part(x > 7).numel() == parts


def _mse(x, y, **keywords):
    return G.mse_loss(x, y, **keywords)


def _ce(x, y, **keywords):
    return G.cross_entropy(x, y.argmax(1), **keywords)


PLACES = {
    "leaf": (_mse, Route.STEP),
    "view of a product": (lambda x, y: _mse((x @ x.T).T[:, :8], y), Route.STEP),
    "sigmoid": (lambda x, y: _mse(x.sigmoid(), y), Route.FORMULA),
    "view of a sigmoid": (lambda x, y: _mse(x.sigmoid().chunk(2)[0], y[:4]), Route.FORMULA),
    "computed target": (lambda x, y: _mse(x, y * 2), Route.FORMULA),
    "computed mask": (lambda x, y: _mse(x, y, mask=y > 0), Route.STEP),
    "unreduced": (lambda x, y: (_mse(x, y, reduction="none") * y).sum(), Route.FORMULA),
    "checkpoint": (
        lambda x, y: checkpoint(lambda x: _mse(x.tanh(), y), x, use_reentrant=False),
        Route.FORMULA,
    ),
    "log-softmax": (lambda x, y: G.nll_loss(x.log_softmax(1), y.argmax(1)), Route.FORMULA),
    "logits": (_ce, Route.TWO_PASSES),
    "scaled logits": (lambda x, y: _ce(x / 2, y), Route.FORMULA),
    "own option": (lambda x, y: _ce(x / 2, y, softcap=3.0), Route.STEP),
    "image": (lambda x, y: _ce(x.view(2, 4, 8) / 2, y.view(2, 4, 8)), Route.STEP),
    "no formula": (lambda x, y: G.js_divergence(x / 2, y), Route.STEP),
}


@pytest.mark.parametrize(("function", "route"), PLACES.values(), ids=PLACES)
def test_the_place_decides(function, route, device):
    x, y = torch.randn(2, 8, 8, device=device)
    compiled = Compiled(function)
    got, want = (value_and_gradients(partial(f, y=y), [x]) for f in (compiled, function))
    torch.testing.assert_close(got, want)
    assert compiled.route is route


@pytest.mark.parametrize(
    ("width", "dtype", "route"),
    [
        (1025, torch.bfloat16, Route.STEP),
        (1032, torch.bfloat16, Route.FORMULA),
        (1025, torch.float32, Route.FORMULA),
    ],
)
def test_long_odd_rows_of_halves_keep_the_core(width, dtype, route, device):
    x, y = torch.randn(2, 8, width, device=device).to(dtype)
    compiled = Compiled(function := PLACES["scaled logits"][0])
    got, want = (value_and_gradients(partial(f, y=y), [x]) for f in (compiled, function))
    torch.testing.assert_close(got, want)
    assert compiled.route is route


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("place", ["leaf", "sigmoid"])
def test_the_place_decides_without_gradients(place, context, device):
    function, route = PLACES[place]
    with context():
        x, y = torch.randn(8, 8, device=device), torch.randn(8, 8, device=device)
        compiled = Compiled(function)
        torch.testing.assert_close(compiled(x, y), function(x, y))
    assert compiled.route is route


def test_native_mode_and_export_keep_the_op(device):
    class Model(torch.nn.Module):
        def forward(self, x, y):
            return G.mse_loss(x.sigmoid(), y)

    x, y = torch.randn(8, device=device), torch.randn(8, device=device)
    for strict in (False, True):
        graph = torch.export.export(Model(), (x, y), strict=strict).graph
        assert graph.find_nodes(op="call_function", target=torch.ops.gpuloss.loss.default)
    compiled = Compiled(Model())
    with gpuloss.backend("native"):
        compiled(x, y)
    assert compiled.route is Route.STEP


def test_patched_torch_takes_the_formula(device):
    x, y = torch.full((8,), 1e19, device=device), torch.zeros(8, device=device)
    compiled = Compiled(lambda x, y: F.mse_loss(x * 1.5, y))
    with gpuloss.patch():
        assert compiled(x, y).item() == pytest.approx(2.25e38)  # where torch's sum overflows
    assert compiled.route is Route.FORMULA


def test_torch_func_inside_compile(device):
    x, y = torch.randn(2, 8, device=device)
    function = torch.func.grad(lambda x: G.mse_loss(x.sigmoid(), y))
    torch.testing.assert_close(Compiled(function)(x), function(x))


@named("mse_weighted", "ce_both", "triplet", "cosine")
@pytest.mark.parametrize("route", [Route.FORMULA, Route.TWO_PASSES], ids=str)
def test_dynamic_shapes_compile_once(case, route, device, monkeypatch):
    monkeypatch.setattr(routes, "choose", lambda *_: route)
    compiled = Compiled(case.function, dynamic=True)
    for shape, divisor in [((9, 12), 3), ((14, 20), 5)]:
        inputs = case.inputs(shape, device=device)
        keywords = {"mask": torch.rand(case.term_shape(shape), device=device) < 0.8}
        got, want = (
            value_and_gradients(f, inputs, divisor=divisor, **keywords)
            for f in (lambda *x, **k: case.call(compiled, x, **k), case)
        )
        torch.testing.assert_close(got, want)
    assert (compiled.route, len(compiled.graphs)) == (route, 2)


def test_unreduced_terms_have_the_cores_strides(device):
    case = BY_NAME["bce_logits"]
    x, y = case.inputs((2, 5, 3), device=device)
    inputs = [channels_first([x])[0], y]
    compiled = Compiled(behind_a_producer(case))
    got, want = (f(*inputs, reduction="none") for f in (compiled, case))
    torch.testing.assert_close(got, want, check_stride=True)
    assert compiled.route is Route.FORMULA


@pytest.mark.parametrize(
    ("name", "index", "bad", "cause"),
    [
        ("ce", 1, 12, "out of bounds"),
        ("bce", 0, NAN, "between 0 and 1"),
        ("gaussian", 2, -1.0, "negative entry"),
        ("mse", 2, 0.5, "only 0 and 1"),
    ],
)
def test_bad_data_fails_an_assertion(name, index, bad, cause):
    case = BY_NAME[name]
    *inputs, mask = tensors = [*case.inputs(), torch.ones(case.term_shape())]
    tensors[index].view(-1)[0] = bad
    compiled = Compiled(behind_a_producer(case))
    with pytest.raises(RuntimeError, match=cause):
        compiled(*leaves(inputs), mask=mask)
    assert compiled.route is Route.FORMULA


@pytest.mark.cuda
@pytest.mark.asserts
def test_inductor_keeps_the_assertion_on_cuda():
    program = """
import torch, gpuloss
x = torch.rand(64, 600, device="cuda")
torch.compile(lambda x: gpuloss.functional.binary_cross_entropy(x * 2, x))(x).item()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "device-side assert" in result.stderr
    assert "should be between 0 and 1" in result.stderr + result.stdout


def _changes_its_results(x, bank, _steps):
    scores, logits = x * 2, x @ x.T
    loss = _mse(scores, bank) + _ce(logits, bank)
    scores.zero_(), logits.zero_()
    return loss


def _changes_the_target(x, bank, _steps):
    loss = _mse(x.sigmoid(), bank * 2)
    bank.data.zero_()
    return loss


def _changes_another_input(x, bank, steps):
    steps += 1
    return _mse(x.sigmoid(), bank)


@pytest.mark.parametrize(
    ("program", "route"),
    [
        (_changes_its_results, Route.TWO_PASSES),
        (_changes_the_target, Route.STEP),
        (_changes_another_input, Route.FORMULA),
    ],
)
def test_the_graph_may_change_tensors_after_the_loss(program, route, device):
    x, bank = torch.randn(8, 8, device=device), torch.randn(8, 8, device=device)
    compiled = Compiled(program)
    got, want = (
        value_and_gradients(lambda x, f=f: f(x, bank.clone(), bank.new_zeros(())), [x])
        for f in (compiled, program)
    )
    torch.testing.assert_close(got, want)
    assert compiled.route is route


def test_all_routes_under_inductor(device):
    def program(x, bank, classes):
        logits = (x @ x.T).bfloat16().float().view(2, 4, 8)
        loss = G.cross_entropy(logits.view(8, 8), classes)
        loss = loss + G.binary_cross_entropy(x.sigmoid(), x.new_ones(8, 8))
        loss = loss + G.mse_loss(x.tanh(), bank)
        bank.zero_()
        return loss

    x, bank = torch.randn(8, 8, device=device), torch.randn(8, 8, device=device)
    got, want = (
        value_and_gradients(lambda x, f=f: f(x, bank.clone(), bank.argmax(1)), [x])
        for f in (torch.compile(program, fullgraph=True), program)
    )
    assert all(error(a, b.double()) < 2**-7 for a, b in zip(got, want, strict=True))


def test_the_core_reads_half_logits_behind_a_cast(device):
    def program(x, classes):
        return G.cross_entropy(x.float().view(-1, 12), classes)

    x = torch.randn(2, 4, 12, device=device).bfloat16()
    classes = torch.randint(12, (8,), device=device)
    compiled = Compiled(program)
    got, want = (value_and_gradients(f, [x, classes]) for f in (compiled, program))
    torch.testing.assert_close(got, want)
    (call,) = compiled.calls(torch.ops.gpuloss.loss_forward)
    assert call.args[1][0].meta["val"].dtype == torch.bfloat16


def _scaled_in_place(x):
    logits = x.cumsum(-1)
    logits /= 0.7
    return logits


SCALINGS = {
    "quotient": (lambda x: x / 0.7, 1 / 0.7),
    "product": (lambda x: 3 * x, 3),
    "in place": (_scaled_in_place, 1 / 0.7),
    "before a cast": (lambda x: (x / 8).float(), 1 / 8),
    "after a cast": (lambda x: x.float() / 8, 1),
    "of a fused op": (lambda x: x.tanh() * 3, 1),
    "negative": (lambda x: x * -2, 1),
    "zero": (lambda x: x * 0, 1),
    "past the range": (lambda x: x * 1e-30, 1),
    "rounded": (lambda x: x.div(2, rounding_mode="floor"), 1),
    "by a tensor": (lambda x: x * x[0], 1),
    "broadcast": (lambda x: x[:1].expand_as(x) * 2, 1),
}


@pytest.mark.parametrize(("scale", "factor"), SCALINGS.values(), ids=SCALINGS)
@pytest.mark.parametrize("is_soft", [False, True])
def test_the_core_takes_over_a_scale_of_stored_logits(scale, factor, is_soft, device):
    def program(x, target):
        return G.cross_entropy(scale(x).view(-1, 12), target, logit_scale=0.5, z_loss=0.1)

    x = torch.randn(2, 4, 12, device=device).bfloat16()
    target = torch.randn(8, 12, device=device).softmax(1)
    target = target if is_soft else target.argmax(1)
    compiled = Compiled(program)
    got, want = (value_and_gradients(partial(f, target=target), [x]) for f in (compiled, program))
    for a, b in zip(got, want, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=2**-5 * b.abs().max().item())
    (call,) = compiled.calls(torch.ops.gpuloss.loss_forward)
    assert call.args[2][-2] == 0.5 * factor


@pytest.mark.parametrize("dynamic", [False, True])
def test_scaled_logits_under_inductor(dynamic, device):
    def program(x, classes):
        logits = (x / 0.7).view(2, 4, 8)
        return G.cross_entropy(logits, classes, reduction="none").square().sum() + logits.amax()

    x = torch.randn(8, 8, device=device, dtype=torch.float64)
    classes = torch.randint(4, (2, 8), device=device)
    compiled = torch.compile(program, fullgraph=True, dynamic=dynamic)
    got, want = (value_and_gradients(f, [x, classes]) for f in (compiled, program))
    torch.testing.assert_close(got, want, rtol=1e-12, atol=1e-12)


class _Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x * 2

    @staticmethod
    def backward(_context, upstream):
        return -upstream


def _overwrites_the_unscaled(x, classes):
    stored = x.detach().clone() if x.requires_grad else x
    logits = stored / 0.7
    stored.zero_()
    return G.cross_entropy(logits, classes) + x.sum()


AROUND_A_SCALE = {
    "its own backward": lambda x, classes: G.cross_entropy(_Reversal.apply(x), classes),
    "checkpoint": lambda x, classes: checkpoint(
        lambda x: G.cross_entropy(x.cumsum(0) / 0.7, classes), x, use_reentrant=False
    ),
    "loss scale": lambda x, classes: G.cross_entropy(x.cumsum(0) / 4096, classes) * 2.0**15,
    "overwritten": _overwrites_the_unscaled,
}


@pytest.mark.parametrize("program", AROUND_A_SCALE.values(), ids=AROUND_A_SCALE)
def test_a_scale_in_the_core_keeps_the_programs_meaning(program, device):
    x = torch.randn(2, 4, 8, device=device).half()
    classes = torch.randint(4, (2, 8), device=device)
    # Only Inductor reuses memory, and it is slow to compile.
    compiled = torch.compile(program) if program is _overwrites_the_unscaled else Compiled(program)
    got, want = (value_and_gradients(f, [x, classes]) for f in (compiled, program))
    with torch.no_grad():
        got, want = [*got, compiled(x.clone(), classes)], [*want, program(x.clone(), classes)]
    assert all(error(a, b.double()) < 2**-8 for a, b in zip(got, want, strict=True))
