"""What the losses on all pairs share: galleries, learned numbers, ways to multiply, edge cases."""

import math

import pairs
import pytest
import torch
import torch.nn.functional as F
from compare import (
    assert_accurate,
    assert_same_bits,
    error,
    floats,
    leaves,
    modes,
    ran_in_the_core,
    reductions,
    value_and_gradients,
    widened,
)
from pytorch_metric_learning import losses
from table import (
    BY_NAME,
    PAIRED,
    ap,
    arcface,
    cases,
    classes,
    cosface,
    hardest,
    logit_bias,
    logit_scale,
    nce,
    normal,
    nt_xent,
    short_rows,
    siglip,
    similarity,
    supcon,
)
from torch._dynamo.testing import CompileCounterWithBackend

import gpuloss
from gpuloss import functional as G


def resized(make, factor):
    return lambda shape: make((int(shape[0] * factor) + 1, *shape[1:]))


def gallery(factor):
    def labels(shape):
        return torch.randint(max(1, shape[0] // 3), (int(shape[0] * factor) + 1,))

    return {"ref_emb": resized(normal, factor), "ref_labels": labels}


def temperature(shape):
    return 1 / logit_scale(shape)


MORE_KEYS, FEWER_KEYS = ((short_rows, resized(short_rows, factor)) for factor in (1.6, 0.5))
SCALE, SYMMETRIC = {"scale": logit_scale}, {"symmetric": True}
VARIANTS = [
    ap("fast_ap_gallery", {"num_bins": 3}, gallery(1.6), "binned", counted=pairs.has_positive),
    ap("fast_ap_small_gallery", {"binning": "centers"}, gallery(0.4), "binned"),
    supcon("supcon_learned", extra={"temperature": temperature}),
    supcon("supcon_gallery", extra=gallery(0.4)),
    nt_xent("nt_xent_gallery_learned", extra={**gallery(1.6), "temperature": temperature}),
    similarity("mined", {"beta": 10.0, "base": 0.2, "epsilon": 0.1}),
    similarity("mined_gallery", {"base": 0.0, "epsilon": -0.05}, gallery(1.6)),
    hardest("soft_gallery", {"soft": True}, gallery(0.4)),
    hardest("hard_as_given", {"normalize": False, "margin": -0.5}, traits="unnormalised"),
    arcface("more_classes", {"margin": 1.4, "scale": 8.0}, makers=(*MORE_KEYS, classes)),
    cosface("fewer_classes", {"scale": 8.0}, makers=(*FEWER_KEYS, classes)),
    nce("more_keys", extra=SCALE, makers=MORE_KEYS),
    nce("fewer_keys", {"scale": -3.0}, makers=(*FEWER_KEYS, classes)),
    nce("clip_learned", SYMMETRIC, SCALE),
    nce("clip_more_keys", SYMMETRIC, SCALE, makers=MORE_KEYS),
    nce("clip_target", SYMMETRIC, SCALE, makers=(*MORE_KEYS, classes)),
    siglip("siglip_fixed", {"scale": 8.0, "bias": -2.0}, makers=FEWER_KEYS),
    siglip("siglip_bias", {"scale": 8.0}, {"bias": logit_bias}, makers=MORE_KEYS),
    siglip("siglip_scale", {"bias": -2.0}, SCALE, makers=PAIRED),
]
ALL = {case.name: case for case in (*VARIANTS, *BY_NAME.values()) if case.engine == "strips"}


def among(*names):
    chosen = [ALL[name] for name in names] or VARIANTS
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)


variants, everything = among(), among(*ALL)


def floor_of(case):
    """Among many pairs some lie close to a bin, where FastAP's gradient jumps."""
    return 1e-2 if case.has("binned") else None


def is_far_from_jumps(case, inputs):
    """The anchors for which no rounding of a cosine changes what is mined."""
    if "epsilon" not in case.options:
        return None
    unit, others, positive, negative = pairs.related(*map(widened, inputs))
    cosines, epsilon = unit @ others.T, case.options["epsilon"]
    most = cosines.where(negative, -9).amax(1, keepdim=True) + epsilon
    least = cosines.where(positive, 9).amin(1, keepdim=True) - epsilon
    return (cosines - most.where(positive, least)).abs().amin(1) > 1e-6


def some_of(rows, device):
    return torch.rand(rows, device=device) < 0.8


@variants
@modes
@floats
@reductions
def test_variants(case, mode, dtype, reduction, device):
    inputs = case.inputs((13, 6), dtype, device)
    with gpuloss.backend(mode):
        assert_accurate(case, inputs, reduction=reduction)
        assert_accurate(case, inputs, reduction=reduction, mask=some_of(13, device))


@variants
@pytest.mark.parametrize("shape", [(8, 2), (257, 9), (530, 40)], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_variants_over_several_strips(case, shape, reduction, device):
    inputs = case.inputs(shape, torch.float64, device)
    assert_accurate(case, inputs, reduction=reduction, mask=some_of(shape[0], device))


@variants
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_each_input_trained_alone(case, reduction, device):
    inputs = case.inputs((20, 5), device=device)
    _, *want = value_and_gradients(case, inputs, reduction=reduction)
    floating = [index for index, x in enumerate(inputs) if x.is_floating_point()]
    for index, gradient in zip(floating, want, strict=True):

        def alone(x, index=index):
            return case(*inputs[:index], x, *inputs[index + 1 :], reduction=reduction)

        torch.testing.assert_close(value_and_gradients(alone, [inputs[index]])[1], gradient)


@among(
    "nt_xent_gallery_learned",
    "clip_learned",
    "clip_target",
    "fast_ap_gallery",
    "mined",
    "soft_gallery",
    "more_classes",
)
def test_variants_under_transforms(case, device):
    inputs = case.inputs((6, 3), torch.float64, device)
    assert torch.autograd.gradcheck(case, leaves(inputs), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(case, leaves(inputs))
    torch.compiler.reset()
    compiled = torch.compile(case.function, fullgraph=True, backend="aot_eager", dynamic=True)
    for shape in [(9, 4), (21, 10)]:
        inputs = case.inputs(shape, device=device)
        got = value_and_gradients(lambda *given: case.call(compiled, given), inputs)
        torch.testing.assert_close(got, value_and_gradients(case, inputs))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y, labels, number: G.supcon_loss(x, labels, number),
        lambda x, y, labels, number: G.info_nce_loss(x, y, scale=number),
        lambda x, y, labels, number: G.siglip_loss(x, y, number, -number),
    ],
)
@modes
def test_a_scheduled_number_does_not_compile_again(call, mode, device):
    inputs, counter = ALL["info_nce"].inputs(device=device), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend=counter)
    with gpuloss.backend(mode):
        for number in (0.3, 0.4, 0.5, 0.6, 0.7):
            torch.testing.assert_close(compiled(*inputs, number), call(*inputs, number))
    assert counter.frame_count <= 2


@pytest.mark.parametrize("name", ["SupConLoss", "NTXentLoss"])
@pytest.mark.parametrize("options", [(), (0.5,)], ids=str)
@pytest.mark.parametrize("with_gallery", [False, True])
def test_equals_pytorch_metric_learning(name, options, with_gallery, device):
    inputs = ALL["supcon_gallery"].inputs((60, 8), torch.float64, device)

    def results(module):
        if with_gallery:
            return value_and_gradients(lambda x, y, *rest: module(x, y, None, *rest), inputs)
        return value_and_gradients(module, inputs[:2])

    got, want = (results(getattr(library, name)(*options)) for library in (gpuloss, losses))
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-9)


@cases(only="labelled")
@modes
def test_a_gallery_drops_no_pair(case, mode, device):
    x, labels = case.inputs((9, 4), torch.float64, device)
    with gpuloss.backend(mode):
        got = case(x, labels, ref_emb=x, ref_labels=labels, reduction="none")
    want = case.oracle(x, labels, **case.options, ref_emb=x, ref_labels=labels)
    torch.testing.assert_close(got, want)


@among("supcon", "nt_xent", "fast_ap", "batch_hard", "mined")
@modes
@pytest.mark.parametrize("labels", [[3], [0, 1, 2, 3], [5, 5, 5, 5], [5, 5]], ids=str)
def test_nothing_to_contrast_gives_zero(case, mode, labels, device):
    inputs = [torch.randn(len(labels), 4, device=device), torch.tensor(labels, device=device)]
    with gpuloss.backend(mode):
        value, gradient = value_and_gradients(case, inputs)
    assert value.abs() < 1e-6
    assert gradient.abs().max() < 1e-6


@among("clip_learned", "more_keys", "siglip")
@modes
def test_a_batch_of_one(case, mode, device):
    inputs = [x[:1] if x.dim() else x for x in case.inputs(device=device)]
    with gpuloss.backend(mode):
        got = value_and_gradients(case, inputs)
    torch.testing.assert_close(got, value_and_gradients(case.expected, inputs))


@among(
    "fast_ap_gallery",
    "supcon_gallery",
    "nt_xent_gallery_learned",
    "siglip_bias",
    "mined_gallery",
    "soft_gallery",
)
@modes
@pytest.mark.parametrize("empty", [0, 1])
def test_an_empty_side(case, mode, empty, device):
    inputs = case.inputs(device=device)
    for index in [2 * empty, 2 * empty + 1] if case.has("labelled") else [empty]:
        inputs[index] = inputs[index][:0]
    with gpuloss.backend(mode):
        results = value_and_gradients(case, inputs, reduction="sum")
    assert all(result.eq(0).all() for result in results)


@everything
@modes
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_duplicates_and_a_zero_row(case, mode, dtype, device):
    inputs = case.inputs((12, 5), dtype, device)
    for matrix in [x for x in inputs if x.dim() == 2]:
        matrix[1:4], matrix[0] = matrix[4], 0
    with gpuloss.backend(mode):
        value, *gradients = value_and_gradients(case, inputs)
    assert error(value, case.expected(*map(widened, inputs))) < 1e-5
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert not case.has("labelled") or case.has("unnormalised") or gradients[0][0].eq(0).all()


@everything
@modes
def test_a_nan_in_any_input_gives_nan(case, mode, device):
    for index, tensor in enumerate(case.inputs()):
        if not tensor.is_floating_point():
            continue
        inputs = case.inputs(device=device)
        inputs[index].view(-1)[-1] = torch.nan
        with gpuloss.backend(mode):
            value, gradient, *_ = value_and_gradients(case, inputs)
        assert value.isnan()
        assert gradient.isnan().any()


@among("supcon", "nt_xent", "batch_hard", "mined", "multi_similarity")
@modes
@pytest.mark.parametrize("labels", [[0], [0, 1, 2], [4, 4, 4]], ids=str)
def test_nan_shows_with_nothing_to_contrast(case, mode, labels, device):
    x = torch.randn(len(labels), 3, device=device)
    x[0, 1] = torch.nan
    with gpuloss.backend(mode):
        assert case(x, torch.tensor(labels, device=device)).isnan()


@among(
    "fast_ap_gallery",
    "nt_xent_gallery_learned",
    "more_keys",
    "fewer_keys",
    "siglip",
    "mined_gallery",
    "soft_gallery",
    "more_classes",
)
@modes
@reductions
def test_a_masked_query_may_hold_anything(case, mode, reduction, device):
    inputs, mask = case.inputs(device=device), torch.arange(7, device=device) != 2
    with gpuloss.backend(mode):
        want = value_and_gradients(case, inputs, mask=mask, reduction=reduction)
        inputs[0][2] = torch.nan
        if case.name in ("fewer_keys", "more_classes"):
            inputs[2][2] = -100
        assert_same_bits(value_and_gradients(case, inputs, mask=mask, reduction=reduction), want)


@among("info_nce", "clip_learned", "siglip")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_matrices_that_need_no_copy_are_left_alone(case, dtype, reduction, device):
    inputs = case.inputs((1024, 128) if device.type == "cuda" else (16, 8), dtype, device)
    before = [x.clone() for x in inputs]
    for mask in (None, some_of(len(inputs[0]), device)):
        assert_accurate(case, inputs, reduction=reduction, mask=mask)
    assert_same_bits(inputs, before)


@among("fast_ap_gallery")
@reductions
def test_short_rows_on_either_side(case, reduction, device):
    inputs = case.inputs((300, 6), torch.float64, device)
    inputs[0][[0, 290]] *= 2e-13
    inputs[2][[0, 7, 470]] *= 2e-13
    assert_accurate(case, inputs, reduction=reduction)


@among("more_keys", "clip_learned", "siglip")
def test_logits_far_past_the_range_of_exp(case, device):
    inputs = case.inputs((20, 6), torch.float64, device)
    inputs[0] *= 1000
    assert_accurate(case, inputs)
    assert_accurate(case, [x.float() for x in inputs])


@among("info_nce", "clip")
def test_a_tiny_loss_keeps_its_digits(case, device):
    rows = torch.eye(8, device=device, dtype=torch.float64) * 2
    scale = case.options.get("scale", 20.0)
    inputs = [rows, rows, torch.arange(8, device=device)][: len(case.makers)]
    got = case(*(x.float() if x.is_floating_point() else x for x in inputs))
    assert got.item() == pytest.approx(7 * math.exp(-4 * scale), rel=1e-4, abs=0)


@among("supcon_gallery", "fast_ap_gallery")
@modes
def test_labels_of_two_dtypes(case, mode, device):
    x, labels, others, other_labels = case.inputs((30, 5), device=device)

    def results(*both):
        return value_and_gradients(lambda x, y: case(x, both[0], y, both[1]), [x, others])

    with gpuloss.backend(mode):
        want = results(labels, other_labels)
        torch.testing.assert_close(results(labels.int(), other_labels), want)
        torch.testing.assert_close(results(labels.half(), other_labels), want)
        torch.testing.assert_close(results(labels.cpu(), other_labels.double().cpu()), want)
        unique = results(labels.where(labels != 1, -1), other_labels.where(other_labels != 1, -2))
        with_nan = (y.float().where(y != 1, torch.nan) for y in (labels, other_labels))
        torch.testing.assert_close(results(*with_nan), unique)


def test_a_learned_number_of_any_dtype_shape_and_place(device):
    queries, keys, scale, bias = ALL["siglip"].inputs(device=device)
    want = value_and_gradients(G.siglip_loss, [queries, keys, scale, bias])
    got = value_and_gradients(G.siglip_loss, [queries, keys, scale.double().cpu(), bias[None]])
    assert [x.dtype for x in got[:4]] == [torch.float32] * 3 + [torch.float64]
    assert (got[3].device.type, got[4].shape) == ("cpu", (1,))
    torch.testing.assert_close([*got[:3], got[3].to(scale), got[4][0]], want)


def test_classes_take_a_learned_number_in_either_place(device):
    queries, keys, labels = ALL["info_nce"].inputs(device=device)
    number = torch.nn.Parameter(torch.tensor(0.5, device=device))
    for module, name, inputs in [
        (gpuloss.InfoNCELoss, "scale", (queries, keys)),
        (gpuloss.SupConLoss, "temperature", (queries, labels)),
        (gpuloss.NTXentLoss, "temperature", (queries, labels)),
    ]:
        owner, want = module(**{name: number}), module(**{name: 0.5})(*inputs)
        assert list(owner.state_dict()) == [name]
        for got in (owner(*inputs), module()(*inputs, **{name: number})):
            torch.testing.assert_close(got, want)
            assert torch.autograd.grad(got, number)[0] != 0


X, Y = torch.ones(4, 3), torch.arange(4)


@modes
@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: G.supcon_loss(X, Y[:3]), ValueError, r"labels must have one.*\[3\].*\[4, 3\]"),
        (lambda: G.supcon_loss(X, [0, 1, 2, 3]), TypeError, "labels must be a Tensor, not list"),
        (lambda: G.nt_xent_loss(X, Y, 0), ValueError, "temperature must be positive"),
        (lambda: G.nt_xent_loss(X, Y, X[0]), ValueError, r"temperature must hold one.*\[3\]"),
        (lambda: G.fast_ap_loss(X, Y, ref_emb=X), ValueError, "ref_labels is None"),
        (lambda: G.fast_ap_loss(X, Y, ref_labels=Y), ValueError, "ref_emb is None"),
        (lambda: G.fast_ap_loss(X, Y, ref_emb=X.T, ref_labels=Y), ValueError, "rows of one length"),
        (lambda: G.supcon_loss(X, Y, ref_emb=X, ref_labels=Y[1:]), ValueError, "ref_labels must"),
        (lambda: G.supcon_loss(X, Y, batch_group=0), TypeError, "batch_group must be a Process"),
        (lambda: gpuloss.FastAPLoss()(X, Y, (Y, Y, Y)), ValueError, "indices_tuple must be None"),
        (lambda: gpuloss.NTXentLoss()(X, Y, (Y, Y, Y)), ValueError, "indices_tuple must be None"),
        (lambda: G.info_nce_loss(X, X[:2]), ValueError, r"each query needs its key.*\[2, 3\]"),
        (lambda: G.info_nce_loss(X, X, Y.float()), TypeError, "target must hold indices"),
        (lambda: G.info_nce_loss(X, X, Y + 1), IndexError, "out of bounds"),
        (lambda: G.info_nce_loss(X, X, Y - 1, symmetric=True), IndexError, "out of bounds"),
        (lambda: G.info_nce_loss(X, X, scale="1"), TypeError, "scale must be a number"),
        (lambda: G.info_nce_loss(X, X.to("meta")), RuntimeError, "keys is on meta"),
        (lambda: G.siglip_loss(X, X[0], 1, 0), ValueError, r"keys must be \[N, D\]"),
        (lambda: G.siglip_loss(X, X, 1, X), ValueError, "bias must hold one number"),
    ],
)
def test_bad_arguments(call, kind, message, mode):
    with gpuloss.backend(mode), pytest.raises(kind, match=message):
        call()


def test_auto_takes_the_host_code_for_many_pairs(monkeypatch):
    monkeypatch.setattr(gpuloss._runtime.pairs, "_MOST_WHOLE_CPU_PAIRS", 49)
    x = torch.randn(8, 3, requires_grad=True)
    with gpuloss.backend("auto"):
        assert ran_in_the_core(G.info_nce_loss(x, x))
        assert not ran_in_the_core(G.info_nce_loss(x[1:], x[1:]))


@everything
@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape", [(100, 70), (601, 33), (1100, 9), (1030, 130), (1750, 1029)], ids=str
)
def test_every_way_to_multiply(case, dtype, shape):
    """The core's own kernel, the caller's products in float32 or in a half type, and split ones."""
    inputs, mask = case.inputs(shape, dtype, "cuda"), some_of(shape[0], "cuda")
    decided = is_far_from_jumps(case, inputs)
    mask = mask if decided is None else mask & decided
    assert_accurate(case, inputs, floor=floor_of(case), divisor=16, mask=decided)
    assert_accurate(case, inputs, floor=floor_of(case), reduction="none", mask=mask)


def aligned(rows, depth, dtype, noise=1.0):
    """As late in training: unit rows, each nearest to its partner."""
    shared = torch.randn(rows, depth, device="cuda")
    return [F.normalize(shared + noise * torch.randn_like(shared)).to(dtype) for _ in range(2)]


@among("clip_learned", "more_keys", "siglip")
@pytest.mark.cuda
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    ("rows", "dtype"), [(24000, torch.bfloat16), (16500, torch.float16), (12300, torch.float32)]
)
def test_several_large_strips(case, rows, dtype):
    numbers = [torch.tensor(value, device="cuda") for value in (25.0, -10.0)]
    inputs = [*aligned(rows, 64, dtype), *numbers][: len(case.makers)]
    got = assert_accurate(case, inputs, reduction="sum")
    assert_same_bits(value_and_gradients(case, inputs, reduction="sum"), got)
    assert_accurate(case, inputs, mask=some_of(rows, "cuda"))


@among("clip", "info_nce", "siglip", "supcon", "nt_xent")
@pytest.mark.cuda
@pytest.mark.xdist_group("large")
def test_rows_that_are_nearly_parallel(case):
    """As before training. Most of each product then cancels."""
    inputs = case.inputs((12300, 128), device="cuda")
    assert_accurate(case, [F.normalize(F.normalize(x) + 1) if x.dim() == 2 else x for x in inputs])


@among("clip", "info_nce")
@pytest.mark.cuda
@pytest.mark.parametrize("size", [1e-18, 1e-4, 1e6, 1e18])
def test_split_products_take_any_range(case, size):
    queries, keys, *target = case.inputs((2048, 512), device="cuda")
    assert_accurate(case, [queries * size, keys / size, *target])


@among("info_nce", "siglip")
@pytest.mark.cuda
@pytest.mark.parametrize("size", [1e8, 1e12, 1e30])
def test_a_huge_query_costs_the_other_rows_nothing(case, size):
    inputs = case.inputs((2048, 512), device="cuda")
    inputs[0][0, 0] = size
    got, want = (
        value_and_gradients(lambda *x, f=f: f(*x, reduction="none")[1:], own)
        for f, own in [(case, inputs), (case.expected, [*map(widened, inputs)])]
    )
    assert all(error(a, b) < 1e-4 for a, b in zip(got[:3], want, strict=False))


@among("info_nce", "clip", "siglip")
@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.float16, 6e4)])
@pytest.mark.parametrize("side", [0, 1])
def test_a_huge_row_that_scores_nothing(case, dtype, size, side):
    """It is orthogonal to the other side, so any lost digit shows in the loss."""
    inputs = case.inputs((2048, 512), dtype, "cuda")
    inputs[side][0], inputs[1 - side][:, 0] = 0, 0
    want = value_and_gradients(case, inputs, divisor=4)
    inputs[side][0, 0] = size
    got = value_and_gradients(case, inputs, divisor=4)
    want[2 - side], got[2 - side] = want[2 - side][:, 1:], got[2 - side][:, 1:]
    assert_same_bits(got[:3], want[:3])


@among("clip_learned", "siglip")
@pytest.mark.cuda
def test_float16_products_past_its_range(case):
    inputs = case.inputs((1024, 128), torch.float16, "cuda")
    inputs[:3] = inputs[0] * 2**13, inputs[1] * 2**7, inputs[2].float() / 2**20
    small = [inputs[0] / 2**13, inputs[1] / 2**7, inputs[2] * 2**20, *inputs[3:]]
    got, want = (value_and_gradients(case, x, divisor=1) for x in (inputs, small))
    for a, factor, b in zip(got, (1, 2**13, 2**7, 2**-20), want, strict=False):
        assert error(a.double() * factor, b.double()) < 2e-3


@pytest.mark.cuda
def test_a_setting_may_change_before_backward(monkeypatch):
    inputs = leaves(ALL["clip"].inputs((1024, 128), torch.float16, "cuda"))
    value = ALL["clip"](*inputs)
    want = torch.autograd.grad(value, inputs, retain_graph=True)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert_same_bits(torch.autograd.grad(value, inputs), want)
    assert_accurate(ALL["clip"], inputs)


@pytest.mark.cuda
def test_autocast_narrows_large_products_alone():
    case = ALL["clip"]
    for shape, dtype in [((2048, 512), torch.bfloat16), ((64, 32), torch.float32)]:
        inputs = case.inputs(shape, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            got = value_and_gradients(case, inputs)
        want = value_and_gradients(case, [x.to(dtype) for x in inputs])
        assert_same_bits(got, [x.float() for x in want])


@among("supcon", "nt_xent", "clip", "siglip")
@pytest.mark.cuda
@pytest.mark.xdist_group("large")
def test_memory_is_far_below_the_matrix_of_pairs(case):
    """Half of all pairs are positive."""
    rows = 32768
    inputs = [x if x.is_floating_point() else x % 2 for x in case.inputs((rows, 32), device="cuda")]
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert value_and_gradients(case, inputs)[0].isfinite()
    assert torch.cuda.max_memory_allocated() - before < rows * rows * 4 / 6


@among("fast_ap_gallery", "supcon_gallery", "clip_more_keys", "siglip_bias")
@pytest.mark.parametrize("depth", [0, 1, 5000])
def test_any_depth(case, depth, device):
    inputs = case.inputs((9, depth), torch.float64, device)
    got, want = (value_and_gradients(function, inputs) for function in (case, case.expected))
    torch.testing.assert_close(got, want)


@among("fast_ap_gallery", "supcon_gallery")
@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_few_queries_against_a_huge_gallery(case, dtype):
    """FastAP's fixed-point sums then carry."""
    queries, labels, *_ = case.inputs((9, 6), dtype, "cuda")
    others = torch.randn(2**21 + 3, 6, dtype=dtype, device="cuda")
    inputs = [queries, labels, others, torch.randint(3, others.shape[:1], device="cuda")]
    value, *_ = assert_accurate(case, inputs, floor=floor_of(case))
    assert error(value, case.expected(*map(widened, inputs))) < 1e-5
