"""What is particular to the focal losses. The table has the rest."""

import itertools
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compare import assert_accurate, error, floats, modes, reductions, value_and_gradients
from detection import ANCHORS, SOFT_FOCAL, soft_focal
from layouts import LAYOUTS, channels_at
from table import BY_NAME
from torch._dynamo.testing import CompileCounterWithBackend
from torchvision import ops
from two_passes import in_two_passes

import gpuloss
from gpuloss import functional as G

gammas = pytest.mark.parametrize("gamma", [0, 0.25, 1, 2, 3.5])


@gammas
@pytest.mark.parametrize("alpha", [-1, 0, 0.25])
@reductions
@modes
def test_torchvision(alpha, gamma, reduction, mode, device):
    x, soft = BY_NAME["sigmoid_focal"].inputs((30, 20), torch.float64, device)
    for y in (soft, soft.round()):
        with gpuloss.backend(mode):
            got, want = (
                value_and_gradients(f, [x, y], alpha=alpha, gamma=gamma, reduction=reduction)
                for f in (G.sigmoid_focal_loss, ops.sigmoid_focal_loss)
            )
        assert max(map(error, got, want)) < 1e-12


@floats
@reductions
def test_classes_stand_for_their_one_hot(dtype, reduction, device):
    for shape in [(7,), (301, 1), (301, 80), (3, 50, 91), (5, 4099)]:
        inputs = ANCHORS.inputs(shape, dtype, device)
        assert_accurate(ANCHORS, inputs, reduction=reduction)
        assert_accurate(ANCHORS, inputs, in_two_passes(ANCHORS), reduction=reduction)


@gammas
@reductions
@pytest.mark.parametrize("mask", [(), (1,), (9,), (6, 1), (6, 9)], ids=str)
def test_classes_with_any_mask_and_logits(gamma, reduction, mask, device):
    x, classes = ANCHORS.inputs((6, 9), device=device)
    x[:4] *= torch.tensor([[30], [95], [1e30], [math.inf]], device=device)
    options = {"gamma": gamma, "reduction": reduction, "mask": torch.rand(mask).to(device) < 0.8}
    one_hot = F.one_hot(classes, 10)[:, :9].bool()
    for rows in (slice(3), slice(6)):
        own = options | {"mask": options["mask"][rows]} if len(mask) == 2 else options
        got, want = (
            value_and_gradients(G.sigmoid_focal_loss, [x[rows], y[rows]], **own)
            for y in (classes, one_hot)
        )
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("layout", LAYOUTS)
@modes
def test_a_masked_anchor_may_hold_anything(layout, mode, device):
    x, classes = ANCHORS.inputs((200, 12), device=device)
    kept = torch.rand(200, device=device) < 0.7
    want = assert_accurate(ANCHORS, [x, classes], mask=kept[:, None], divisor=7)
    x[~kept], classes[~kept] = torch.nan, -1
    inputs = [LAYOUTS[layout](x), classes.to(torch.int16)]
    with gpuloss.backend(mode):
        got = value_and_gradients(ANCHORS, inputs, mask=kept[:, None], divisor=7)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("bad", [-1, 13, 2**32 + 1])
@reductions
@modes
def test_a_class_past_the_background(bad, reduction, mode):
    x, classes = ANCHORS.inputs((5, 12))
    classes[3] = bad
    with gpuloss.backend(mode), pytest.raises(IndexError, match="class index in targets is out"):
        ANCHORS(x, classes, reduction=reduction)


@gammas
@pytest.mark.parametrize("size", [30, 95, 200, 1e30])
@modes
def test_saturated_logits(size, gamma, mode, device):
    x = torch.tensor([-1.0, -1, 1, 1], device=device) * size
    y = torch.tensor([0.0, 1, 0, 1], device=device)
    logits, classes = torch.stack([torch.zeros_like(x), x], 1), y.long()
    for function, input in [
        (partial(G.sigmoid_focal_loss, targets=y, alpha=-1), x),
        (partial(G.focal_loss, target=classes), logits),
        (partial(G.focal_loss, target=F.one_hot(classes).float()), logits),
    ]:
        with gpuloss.backend(mode):
            value, slopes = value_and_gradients(
                function, [input], torch.ones_like, gamma=gamma, reduction="sum"
            )
        assert value.item() == pytest.approx(2 * size)
        assert slopes.view(4, -1)[:, -1].tolist() == pytest.approx([0, -1, 1, 0], abs=1e-6)


def test_easy_float16_negatives_survive_a_loss_scale(device):
    x, classes = torch.full((4, 8), -9.5, device=device), torch.full((4,), 8, device=device)
    got, want = (
        value_and_gradients(lambda x, f=f: f(x, classes, reduction="sum") * 2.0**30, [x.to(dtype)])
        for f, dtype in [(ANCHORS, torch.float16), (ANCHORS.expected, torch.float64)]
    )
    assert error(got[1], want[1]) < 2**-10


def test_any_number_of_classes_compiles_once(device):
    counter, compilations = CompileCounterWithBackend("aot_eager"), set()
    compiled = torch.compile(G.sigmoid_focal_loss, backend=counter, dynamic=True, fullgraph=True)
    for count in range(2, 6):
        inputs = ANCHORS.inputs((9, count), device=device)
        torch.testing.assert_close(compiled(*inputs), ANCHORS.terms(*inputs))
        compilations.add(counter.frame_count)
    assert len(compilations) == 1


@pytest.mark.parametrize("alpha", [-1, 0.25])
@modes
def test_terms_have_torchvisions_strides(alpha, mode, device):
    x, y = torch.rand(2, 2, 3, 4, 5, device=device)
    for moved in itertools.product(*[(t, channels_at(1, t)) for t in (x, y)]):
        with gpuloss.backend(mode):
            got = G.sigmoid_focal_loss(*moved, alpha)
            assert G.sigmoid_focal_loss(moved[0], y[..., 0].long(), alpha).is_contiguous()
        assert got.stride() == ops.sigmoid_focal_loss(*moved, alpha).stride()


@gammas
@modes
def test_a_class_that_is_ruled_out(gamma, mode, device):
    x, y = BY_NAME["focal_soft"].inputs((6, 5), device=device)
    wider = [F.pad(x, (0, 1), value=-math.inf), F.pad(y, (0, 1))]
    for narrow, wide in [(y, wider[1]), (y.argmax(1), y.argmax(1))]:
        with gpuloss.backend(mode):
            got = value_and_gradients(partial(G.focal_loss, target=wide, gamma=gamma), wider[:1])
        want = value_and_gradients(partial(G.focal_loss, target=narrow, gamma=gamma), [x])
        torch.testing.assert_close(got, [want[0], F.pad(want[1], (0, 1))])
    with gpuloss.backend(mode):
        by_weight = value_and_gradients(partial(G.focal_loss, *wider), [x.new_ones(6)])[1]
    assert by_weight[-1] == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_an_easy_example_keeps_its_digits(dtype, device):
    x = torch.tensor([-4.5, -12.0], dtype=dtype, device=device)
    p = x.double().sigmoid()
    want = -p * p * (-p).log1p()
    logits, first = torch.stack([torch.zeros_like(x), x], 1), torch.zeros(2, device=device).long()
    for got in (
        G.sigmoid_focal_loss(x, torch.zeros_like(x), -1),
        G.focal_loss(logits, first, reduction="none"),
    ):
        torch.testing.assert_close(got.double(), want, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["focal", "focal_soft_weighted"])
@reductions
def test_a_gamma_of_zero_is_cross_entropy(name, reduction, device):
    *inputs, weight = BY_NAME[name].inputs((40, 9), device=device)
    got, want = (
        value_and_gradients(function, inputs, weight=weight, reduction=reduction)
        for function in (partial(G.focal_loss, gamma=0), F.cross_entropy)
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("targets", "keywords", "cause"),
    [
        (torch.zeros(3), {}, r"integer classes in the shape \[3\], but it is torch.float32"),
        (torch.zeros(3, 1).long(), {}, r"inputs has shape \[3, 5\].* in the shape \[3, 1\]"),
        (torch.zeros(3, 5), {"alpha": 1.5}, "alpha must be from 0 to 1, or -1"),
        (torch.zeros(3, 5), {"gamma": -1}, "gamma must be from 0 to 1e18"),
        (torch.zeros(3, 5), {"gamma": math.nan}, "gamma must be from 0 to 1e18"),
    ],
)
def test_bad_arguments(targets, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        G.sigmoid_focal_loss(torch.zeros(3, 5), targets, **keywords)


@floats
@pytest.mark.parametrize("signed", [False, True])
@modes
def test_the_adapters_misses_of_a_soft_target(dtype, signed, mode, device):
    case = replace(SOFT_FOCAL, options={"signed": signed})
    x, y = case.inputs((40, 52), dtype, device)
    far = torch.tensor([-1e4, -95, -30, 30, 95, 1e4], device=device).repeat(2).to(dtype)
    hard = [far, (torch.arange(12, device=device) < 6).to(dtype)]
    with gpuloss.backend(mode):
        assert_accurate(case, [x, y])
        got = value_and_gradients(case, hard, reduction="none")
    want = value_and_gradients(G.sigmoid_focal_loss, hard, gamma=1.5)
    torch.testing.assert_close(got[:2], want[:2])


@pytest.mark.parametrize("size", [80, 87.5, 95, 200])
@pytest.mark.parametrize("gamma", [0, 0.02])
@pytest.mark.parametrize("miss", ["plain", "unsigned", "signed"])
@modes
def test_a_targets_gradient_outlasts_its_miss(size, gamma, miss, mode, device):
    x, y = torch.tensor([[-size, size], [0.0, 1]], device=device)
    function = G.sigmoid_focal_loss
    if miss != "plain":
        function = partial(soft_focal, signed=miss == "signed")
    with gpuloss.backend(mode):
        got = value_and_gradients(function, [x, y], torch.ones_like, gamma=gamma, reduction="sum")
    slope = math.exp(-gamma * size) * (size + gamma * {"plain": 1, "unsigned": size}.get(miss, 0))
    assert got[2].tolist() == pytest.approx([0.75 * slope, -0.25 * slope], rel=1e-5)
