"""Dice, Jaccard, Tversky, their sums and Dice with cross-entropy, against the plain formulas."""

import copy
import inspect
import itertools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from compare import assert_accurate, assert_same_bits, floats, modes, value_and_gradients
from segmentation import (
    COMBINED,
    DICE,
    JACCARD,
    MAP_LAYOUTS,
    OVERLAPS,
    SUMS,
    TVERSKY,
    Overlap,
    labels,
    scores,
    shares,
)

import gpuloss
from gpuloss import functional as G

SHAPE = (3, 5, 9, 7)
overlaps = pytest.mark.parametrize("case", OVERLAPS, ids=lambda case: case.name)
activations = pytest.mark.parametrize("activation", ["softmax", "sigmoid", "none"])
targets = pytest.mark.parametrize("target", [labels, shares], ids=["labels", "shares"])


def maps(target=labels, shape=SHAPE, dtype=torch.float32, device="cpu", activation="softmax"):
    x = scores(shape, dtype, device, activation)
    return [x, labels(shape, device=device) if target is labels else shares(shape, dtype, device)]


def check(function, x, value, gradient=None):
    x = x.requires_grad_()
    loss = function(x)
    loss.backward()
    assert loss.item() == pytest.approx(value, rel=2e-5, abs=1e-7)
    assert x.grad.isfinite().all()
    if gradient is not None:
        assert x.grad.flatten().tolist() == pytest.approx(gradient, rel=2e-5, abs=1e-7)
    return x.grad


@overlaps
@activations
@targets
@floats
@modes
def test_values_and_gradients(case, activation, target, dtype, mode, device):
    if case is COMBINED and activation == "none":
        pytest.skip("it takes logits")
    inputs = maps(target, SHAPE, dtype, device, activation)
    if activation == "none" and target is shares:  # the plain minimum has another slope at a tie
        inputs[1] = inputs[1].where(inputs[0] != inputs[1], inputs[1] / 2)
    with gpuloss.backend(mode):
        value, *_ = assert_accurate(case, inputs, activation=activation)
    assert value.dtype == torch.promote_types(dtype, torch.float32)


OPTIONS = [
    {"batch": True},
    {"include_background": False},
    {"intersection": "product"},
    {"squared": True},
    {"squared": True, "intersection": "product", "batch": True, "include_background": False},
    {"smooth": 1.0, "reduction": "sum"},
    {"smooth": (0.0, 0.5), "reduction": "none"},
    {"reduction": "none", "batch": True, "include_background": False, "absent": "zero"},
    {"absent": "zero"},
    {"absent": "skip", "include_background": False},
    {"divisor": 2.5},
]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        pytest.param(case, options, id=f"{case.name}-{options}")
        for case, options in itertools.product(OVERLAPS, OPTIONS)
        if options.keys() <= inspect.signature(case.function).parameters.keys()
        and not (case is COMBINED and options.get("reduction") == "none")
    ],
)
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@targets
@modes
def test_options(case, options, activation, target, mode, device):
    x, y = maps(target, device=device)
    y[0] = (
        y[0].clamp(max=2) if target is labels else y[0] * (torch.arange(5) < 3).to(y)[:, None, None]
    )
    y.view(-1)[::11] = 255
    mask = torch.rand(3, 1, 7, device=device) < 0.8
    options = options | {"activation": activation, "ignore_index": 255, "mask": mask}
    if case is not SUMS:
        options["weight"] = torch.rand(10, device=device)[::2] + 0.5
    with gpuloss.backend(mode):
        assert_accurate(case, [x, y], **options)


@pytest.mark.parametrize("classes", [1, 2, 3, 4, 5, 8, 11, 15, 19, 24, 33, 64, 105, 257, 512])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@targets
def test_any_number_of_classes(classes, layout, dtype, target, device):
    sides = [(5, 7)] if device.type == "cpu" else [(5, 7), (48, 64), (61, 67)]
    for side, activation in itertools.product(sides, ["sigmoid", "softmax"][:classes]):
        inputs = maps(target if classes > 1 else shares, (2, classes, *side), dtype, device)
        inputs = [MAP_LAYOUTS[layout](each) for each in inputs]
        assert_accurate(COMBINED, inputs, activation=activation, intersection="product")


@pytest.mark.parametrize("case", [DICE, COMBINED], ids=lambda case: case.name)
@pytest.mark.parametrize("classes", [2, 14, 105])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("margin", [6, 12])
def test_a_trained_models_logits(case, classes, activation, margin, device):
    x, y = maps(shape=(2, classes, 40, 40), device=device)
    one_hot = F.one_hot(y, classes).movedim(-1, 1)
    # A loss of 1 less a ratio has only absolute accuracy near 0, in torch too.
    lifted = Overlap(
        case.name, *((lambda *x, f=f, **k: 1 + f(*x, **k)) for f in (case, case.expected))
    )
    for target in (y, one_hot):
        assert_accurate(
            lifted,
            [x / 2 + margin * (2 * one_hot - 1) / (1 + (activation == "softmax")), target],
            activation=activation,
        )


@pytest.mark.parametrize("layout", MAP_LAYOUTS)
@pytest.mark.parametrize("classes", [3, 8, 21])
@floats
@targets
def test_layouts(layout, classes, dtype, target, device):
    side = (6, 7) if device.type == "cpu" else (70, 43)
    x, y = maps(target, (2, classes, *side), dtype, device)
    mask, arrange = torch.rand(2, *side, device=device) < 0.9, MAP_LAYOUTS[layout]
    for inputs, own in [((arrange(x), y), mask), ((x, arrange(y)), arrange(mask))]:
        assert_accurate(COMBINED, inputs, mask=own, intersection="product")
    assert_accurate(DICE, [arrange(x), arrange(y)], batch=True, intersection="product")


@pytest.mark.parametrize(
    "shape",
    [(7, 4), (300, 3), (2, 3, 1), (1, 4, 300), (2, 3, 4, 5, 6), (70, 2, 3, 3), (2, 3, *[2] * 8)],
    ids=str,
)
@pytest.mark.parametrize("batch", [False, True])
def test_any_number_of_axes(shape, batch, device):
    x, y = maps(shape=shape, device=device)
    reversed_axes = x.permute(*range(x.dim())[::-1]).contiguous().permute(*range(x.dim())[::-1])
    for own in (x, reversed_axes):
        assert_accurate(COMBINED, [own, y], batch=batch)
        assert_accurate(SUMS, [own, y.unsqueeze(1)], batch=batch)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "offset"])
@pytest.mark.parametrize(
    "shape",
    [(2, 14, 1024, 768), (1, 105, 555, 401), (5, 2, 1501, 1001), (1500, 3, 28, 28)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_large_inputs_and_their_bits(layout, shape, dtype):
    x, y = maps(shape=shape, dtype=dtype, device="cuda")
    inputs = [MAP_LAYOUTS[layout](x), y.to(torch.uint8)]
    first = assert_accurate(COMBINED, inputs)
    assert_same_bits(value_and_gradients(COMBINED, inputs), first)


@pytest.mark.cuda
def test_sums_of_equal_numbers_keep_their_digits():
    x = torch.full((), 0.3, device="cuda").expand(1, 3, 2**26).contiguous()
    y = torch.ones(1, 2**26, dtype=torch.uint8, device="cuda")
    got = G.overlap_sums(x, y, activation="none")
    assert got.actual.tolist() == [[0, 2**26, 0]]
    assert got.predicted[0].tolist() == pytest.approx([0.3 * 2**26] * 3, rel=1e-6)


@pytest.mark.cuda
def test_past_2_to_the_32_elements():
    if torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("needs 32 GiB")
    pixels = 2**31 + 5
    x = torch.zeros(1, 2, pixels, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    y = torch.zeros(1, pixels, dtype=torch.uint8, device="cuda")
    y[0, -3:] = 1
    sums = G.overlap_sums(x, y)
    assert sums.intersection[0].tolist() == pytest.approx([pixels / 2, 1.5], rel=1e-6)
    sums.intersection[0, 1].backward()
    assert x.grad[0, :, -4:].tolist() == [[0, -0.25, -0.25, -0.25], [0, 0.25, 0.25, 0.25]]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_step_allocates_little_beside_the_gradient(dtype):
    x, y = maps(shape=(2, 14, 64, 64, 64), dtype=dtype, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (1024 * G.dice_cross_entropy(x.requires_grad_(), y)).backward()
    assert torch.cuda.max_memory_allocated() - before < x.nbytes + 2**21


@pytest.mark.cuda
def test_a_graph_replays_a_step_on_new_data():
    x, y = maps(shape=(4, 19, 64, 64), device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        leaf = x.detach().requires_grad_()
        value = COMBINED(leaf, y)
        (gradient,) = torch.autograd.grad(value, leaf, torch.full_like(value, 1.75))
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_same_bits([value, gradient], value_and_gradients(COMBINED, [x, y]))


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint16, torch.uint32],
    ids=str,
)
@modes
def test_targets_of_any_dtype(dtype, mode, device):
    x, y = maps(shape=(2, 2, 30, 11), device=device)
    one_hot = F.one_hot(y, 2).movedim(-1, 1)
    with gpuloss.backend(mode):
        want = value_and_gradients(COMBINED, [x, y])
        for same in (y.to(dtype), y.to(dtype)[:, None], one_hot.to(dtype), one_hot):
            torch.testing.assert_close(value_and_gradients(COMBINED, [x, same]), want)


@modes
def test_one_class_takes_its_mask(mode, device):
    x, y = scores((2, 1, 6, 5), device=device), labels((2, 2, 6, 5), device=device)
    want = COMBINED.expected(x, y[:, None].float(), activation="sigmoid")
    with gpuloss.backend(mode):
        for same in (y, y[:, None], y.float(), y.bool()):
            torch.testing.assert_close(COMBINED(x, same, activation="sigmoid"), want)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@targets
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@modes
def test_dropped_pixels_may_hold_anything(activation, target, poison, mode, device):
    x, y = maps(target, device=device)
    y[..., 2] = 255
    mask = torch.arange(7, device=device) != 4
    options = {"activation": activation, "ignore_index": 255, "mask": mask}
    with gpuloss.backend(mode):
        want = value_and_gradients(COMBINED, [x, y], **options)
        x[..., 2] = x[..., 4] = poison
        y[..., 4] = poison if target is shares else 77
        got = value_and_gradients(COMBINED, [x, y], **options)
    assert_same_bits(got, want)
    assert not any(gradient[..., [2, 4]].any() for gradient in got[1:])


@overlaps
@targets
@modes
def test_nan_in_nan_out(case, target, mode, device):
    x, y = maps(target, device=device)
    x[1, 2, 3, 4] = math.nan
    with gpuloss.backend(mode):
        value, gradient, *_ = value_and_gradients(case, [x, y])
    assert value.isnan().any()
    assert gradient[1, :, 3, 4].isnan().all()
    assert gradient[[0, 2]].isfinite().all()


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@modes
def test_saturated_logits(activation, mode, device):
    x, y = maps(device=device)
    x[:, 4], x[0, 1] = -math.inf, 1e30
    y = y.clamp(max=3)
    y[0] = 1
    with gpuloss.backend(mode):
        got = value_and_gradients(COMBINED, [x, y], activation=activation, smooth=0.0)
    x[:, 4] = -1e30
    want = COMBINED.expected(x.double(), y, activation=activation, smooth=1e-300)
    assert got[0].item() == pytest.approx(want.item(), rel=1e-6)
    assert got[1].isfinite().all()


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 3, 0), (0, 3)], ids=str)
@pytest.mark.parametrize("batch", [False, True])
@modes
def test_nothing_to_add_up_is_a_loss_of_0(shape, batch, mode, device):
    with gpuloss.backend(mode):
        for case in (DICE, COMBINED, SUMS):
            value, gradient = value_and_gradients(
                case, maps(shape=shape, device=device), batch=batch
            )
            assert not value.any()
            assert gradient.shape == shape
        x, y = maps(device=device)
        for result in value_and_gradients(COMBINED, [x, y * 0 - 100], smooth=0.0, absent="skip"):
            assert not result.any()


@modes
def test_known_values(mode, device):
    def tensor(data):
        return torch.tensor(data, device=device)

    soft, ones = tensor([[[0.5, 0.25]]]), torch.ones(1, 1, 512, 512, device=device)
    with gpuloss.backend(mode):
        # At a tie the minimum's slope is y, and the loss has its least.
        at_a_tie = [4 / 3 * (0.5 - y) for y in (0.5, 0.25)]
        check(
            lambda p: G.dice_loss(p, soft, activation="none", smooth=0.0), soft.clone(), 0, at_a_tie
        )
        gradient = check(
            lambda x: G.dice_loss(x, tensor([[0, 1, 255]]), smooth=0.0, ignore_index=255),
            tensor([[[2.0, 0, math.nan], [0, 1, -5]]]),
            0.1951662,
        )
        assert gradient[0, 0].tolist() == pytest.approx([-0.05124991, 0.1017492, 0], rel=1e-5)
        check(lambda x: G.dice_loss(x, ones, activation="sigmoid"), 0 * ones.half(), 1 / 3)


@pytest.mark.parametrize("case", [DICE, COMBINED], ids=lambda case: case.name)
@pytest.mark.parametrize("hardness", ["labels", "probabilities", "past 1"])
@pytest.mark.parametrize("scale", [2.0**8, 2.0**16])
def test_float16_keeps_its_gradient_until_the_loss_is_scaled(case, hardness, scale, device):
    x, y = maps(shape=(2, 4, 128, 128), dtype=torch.float16, device=device)
    x[0, 3], y[0] = -14, y[0].clamp(max=2)  # a class that is absent, and nearly not predicted
    if hardness != "labels":
        y = F.one_hot(y, 4).movedim(-1, 1) * (1 if hardness == "probabilities" else 200)
    options = {"intersection": "product", "weight": torch.tensor([1, 30, 0.1, 1], device=device)}
    assert_accurate(case, [x, y], upstream=lambda value: torch.full_like(value, scale), **options)


@activations
def test_float16_with_squares_and_an_absent_class(activation, device):
    x, y = maps(shape=(1, 3, 400, 350), dtype=torch.float16, device=device, activation=activation)
    x[:, 2] = 0 if activation == "none" else -13
    options = {"activation": activation, "squared": True}
    assert_accurate(
        DICE, [x, y.clamp(max=1)], upstream=lambda value: torch.full_like(value, 2**16), **options
    )


@modes
def test_a_class_that_has_no_term_spreads_no_nan(mode, device):
    x, y = maps(device=device)
    x[:, 4], y = -95, y.clamp(max=3)
    with gpuloss.backend(mode):
        assert value_and_gradients(DICE, [x, y], smooth=0.0)[1].isfinite().all()
        x[:, 0] = math.nan
        options = {"activation": "sigmoid", "include_background": False, "squared": True}
        assert all(each.isfinite().all() for each in value_and_gradients(DICE, [x, y], **options))


@pytest.mark.parametrize("case", [DICE, COMBINED], ids=lambda case: case.name)
def test_inputs_may_change_before_backward(case, device):
    x, y = maps(device=device)
    _, want = value_and_gradients(case, [x, y], torch.ones_like)
    own = x.requires_grad_().clone()
    loss = case(own, y)
    own.zero_(), y.zero_()
    assert_same_bits(torch.autograd.grad(loss, x), [want])


def test_unreduced_terms_refuse_changed_inputs(device):
    x, y = maps(device=device)
    terms = DICE(x.requires_grad_(), y, reduction="none")
    y.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        terms.sum().backward()


def test_a_guess_changes_no_bit(device):
    inputs = maps(shape=(2, 5, 64, 64), device=device)

    def quarter(value):
        return torch.full_like(value, 0.25)

    want = value_and_gradients(COMBINED, inputs, quarter, expect_grad=1.0)
    for guess in (0.25, torch.tensor(2.0, device=device), *[None] * 4):
        assert_same_bits(value_and_gradients(COMBINED, inputs, quarter, expect_grad=guess), want)


@overlaps
def test_second_and_forward_derivatives(case, device):
    x, y = maps(shares, (2, 3, 4), torch.float64, device)
    inputs = [x.requires_grad_(), y.requires_grad_()]
    assert torch.autograd.gradcheck(case, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(case, inputs, fast_mode=True)


def test_a_weight_and_a_divisor_may_be_learned(device):
    x, y = maps(dtype=torch.float64, device=device)
    inputs = [x, y, x.new_ones(5), x.new_tensor(3.0)]
    for learned in ("weight", "divisor"):

        def run(function, x, y, weight, divisor, learned=learned):
            given = {"weight": weight, "divisor": divisor}
            return function(x, y, **{learned: given[learned]})

        got = value_and_gradients(lambda *own: run(DICE, *own), inputs)
        torch.testing.assert_close(
            got, value_and_gradients(lambda *own: run(DICE.expected, *own), inputs)
        )


def test_vmap(device):
    x, y = maps(shape=(4, 3, 6), device=device)
    got = torch.vmap(torch.func.grad(lambda x, y: COMBINED(x[None], y[None])))(x, y)
    want = [
        value_and_gradients(COMBINED, [a[None], b[None]], torch.ones_like)[1]
        for a, b in zip(x, y, strict=True)
    ]
    torch.testing.assert_close(got, torch.cat(want))


@pytest.mark.parametrize("case", [SUMS, TVERSKY, COMBINED], ids=lambda case: case.name)
@pytest.mark.parametrize("mode", ["auto", "native"])
def test_compiles_whole(case, mode, device):
    torch._dynamo.reset()
    compiled = torch.compile(lambda x, y: case(x, y), backend="aot_eager", fullgraph=True)
    with gpuloss.backend(mode):
        for shape in (SHAPE, (2, 4, 6, 5)):
            x, y = maps(shape=shape, device=device)
            got = value_and_gradients(compiled, [x, y[:, None]])
            torch.testing.assert_close(got, value_and_gradients(case.expected, [x, y]))


@pytest.mark.parametrize(
    ("module", "case"),
    [
        (gpuloss.DiceLoss, DICE),
        (gpuloss.JaccardLoss, JACCARD),
        (gpuloss.TverskyLoss, TVERSKY),
        (gpuloss.DiceCrossEntropyLoss, COMBINED),
    ],
)
def test_classes(module, case, device):
    inputs, mask = maps(device=device), torch.rand(3, 1, 9, 7, device=device) < 0.7
    options = {"batch": True, "smooth": 1.0, "out_dtype": torch.float64, "weight": torch.rand(5)}
    own = module(**case.options, **options).to(device)
    want = value_and_gradients(case, inputs, mask=mask, **options | {"weight": own.weight})
    for same in (own, copy.deepcopy(own), pickle.loads(pickle.dumps(own))):
        assert_same_bits(value_and_gradients(same, inputs, mask=mask), want)
    assert list(own.state_dict()) == ["weight"]
    assert b"gpuloss._" not in pickle.dumps(own)


def test_default_settings(device):
    inputs = maps(device=device)
    with gpuloss.backend("auto"):
        for case in OVERLAPS * 3:  # a repeated call takes a shortcut
            assert_accurate(case, inputs)


def test_more_classes_than_the_kernels_take(device):
    inputs = maps(shape=(2, 513, 3), device=device)
    with pytest.raises(gpuloss.UnsupportedError, match="513 classes are past the limit of 512"):
        DICE(*inputs)
    with gpuloss.backend("auto"):
        assert_accurate(DICE, inputs)


X, Y = torch.ones(2, 3, 4), torch.ones(2, 4, dtype=torch.int64)


@modes
@pytest.mark.parametrize(
    ("call", "exception", "message"),
    [
        (lambda: G.dice_loss(X, 3 * Y), IndexError, "out of bounds"),
        (lambda: G.dice_loss(X, -Y), IndexError, "out of bounds"),
        (lambda: G.dice_loss(X, Y, mask=2 * Y), ValueError, "mask must hold only 0 and 1"),
        (lambda: G.dice_loss(X[:, :1], Y), ValueError, 'one class.*activation="sigmoid"'),
        (lambda: G.dice_loss(X, Y[:, :3]), ValueError, r"\[2, 3, 4\].*\[2, 1, 4\].*has \[2, 3\]"),
        (lambda: G.dice_loss(X, X[:, :2]), ValueError, r"has \[2, 2, 4\]"),
        (lambda: G.dice_loss(X, X[:, :1]), TypeError, "integer classes.*float32"),
        (lambda: G.dice_loss(X[0, 0], Y[0]), ValueError, r"\[N, C, ...\].*\[4\]"),
        (lambda: G.dice_loss(X.long(), Y), NotImplementedError, "input must be floating"),
        (lambda: G.dice_loss(X, [1]), TypeError, "target must be a Tensor"),
        (lambda: G.dice_loss(X, Y.to("meta")), RuntimeError, "target is on meta"),
        (lambda: G.dice_loss(X, Y, mask=X), RuntimeError, r"mask.*\[2, 3, 4\].*pixels, \[2, 4\]"),
        (lambda: G.dice_loss(X, Y, weight=X[0, 0]), RuntimeError, r"all 3 classes.*\[4\]"),
        (lambda: G.dice_loss(X, Y, activation="tanh"), ValueError, "activation must be.*'tanh'"),
        (lambda: G.dice_loss(X, Y, absent="drop"), ValueError, "absent must be.*'drop'"),
        (lambda: G.dice_loss(X, Y, smooth=-1), ValueError, "smooth must be from 0"),
        (lambda: G.dice_loss(X, Y, smooth=(1, 2, 3)), TypeError, "smooth must be a number"),
        (lambda: G.dice_loss(X, Y, batch_group=1), ValueError, "needs batch=True"),
        (lambda: G.dice_loss(X, Y, batch=True, batch_group=1), TypeError, "ProcessGroup"),
        (lambda: G.tversky_loss(X, Y, math.nan), ValueError, "alpha must be from 0"),
        (lambda: G.dice_cross_entropy(X, Y, activation="none"), ValueError, "takes logits"),
        (lambda: G.dice_cross_entropy(X, Y, reduction="none"), ValueError, "cannot be 'none'"),
        (
            lambda: G.dice_loss(X[:, :1], Y, activation="none", include_background=False),
            ValueError,
            "leaves nothing",
        ),
    ],
)
def test_bad_input(mode, call, exception, message):
    with gpuloss.backend(mode), pytest.raises(exception, match=message):
        call()
