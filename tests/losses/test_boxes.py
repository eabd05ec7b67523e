"""The IoU losses of boxes."""

import pickle
from functools import partial

import pytest
import torch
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
)
from detection import BOXES
from layouts import LAYOUTS
from torchvision import ops
from two_passes import in_two_passes

import gpuloss
from gpuloss import functional as G

kinds = pytest.mark.parametrize("case", BOXES, ids=lambda case: case.name)
COMPLETE, WEIGHTED = BOXES[-2:]


@kinds
@floats
@reductions
def test_accuracy(case, dtype, reduction, device):
    for shape in [(4,), (3001, 4), (5, 3, 4)]:
        inputs = case.inputs(shape, dtype, device)
        assert_accurate(case, inputs, reduction=reduction)
        assert_accurate(case, inputs, in_two_passes(case), reduction=reduction)


@kinds
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_with_a_mask_that_hides_nan(case, layout, device):
    inputs, mask = case.inputs((301, 4), device=device), torch.rand(301, device=device) < 0.7
    want = assert_accurate(case, inputs, mask=mask)
    inputs[0][~mask] = torch.nan
    got = value_and_gradients(case, [*map(LAYOUTS[layout], inputs)], mask=mask)
    torch.testing.assert_close(got, want)


@kinds
def test_torch_ops_agree_and_auto_takes_the_core_on_a_gpu(case, device):
    inputs = case.inputs((200, 4), torch.float64, device)
    with gpuloss.backend("torch"):
        assert_accurate(case, inputs, reduction="none")
    with gpuloss.backend("auto"):
        assert_accurate(case, inputs)
        assert ran_in_the_core(case(*leaves(inputs))) == (device.type == "cuda")


@pytest.mark.parametrize("name", ["generalized", "distance", "complete"])
@pytest.mark.parametrize("format", ["xyxy", "xywh", "cxcywh"])
@reductions
@modes
def test_torchvision(name, format, reduction, mode, device):
    def theirs(*boxes):
        corners = (ops.box_convert(x, format, "xyxy") for x in boxes)
        return getattr(ops, f"{name}_box_iou_loss")(*corners, reduction)

    ours = partial(getattr(G, f"{name}_box_iou_loss"), reduction=reduction, eps=1e-7, format=format)
    corners = [(4 * x).ceil() for x in COMPLETE.inputs((500, 4), torch.float64, device)]
    # On a grid, edges tie and boxes touch.
    inputs = [ops.box_convert(x + x.new_tensor([0, 0, 1, 1]), "xyxy", format) for x in corners]
    with gpuloss.backend(mode):
        got = value_and_gradients(ours, inputs)
    torch.testing.assert_close(got, value_and_gradients(theirs, inputs), rtol=1e-11, atol=1e-12)


@modes
@pytest.mark.parametrize(("box", "want"), [([1.0, 1, 3, 1], 1.08125), ([1.0, 1, 1, 1], 1.1125)])
def test_a_flat_box_and_a_point(box, want, mode, device):
    inputs = [torch.tensor([x], device=device) for x in (box, [0.0, 0, 4, 4])]
    native = value_and_gradients(COMPLETE, inputs)
    with gpuloss.backend(mode):
        got = value_and_gradients(COMPLETE, inputs)
    assert got[0].item() == pytest.approx(want)
    torch.testing.assert_close(got, native)


@pytest.mark.parametrize("case", BOXES[:2] + BOXES[3:4], ids=lambda case: case.name)
@modes
def test_the_size_of_boxes_cancels(case, mode, device):
    inputs = case.inputs((100, 4), device=device)
    want = value_and_gradients(case.expected, [x.double() for x in inputs])
    for size in (2.0**-100, 2.0**100):
        with gpuloss.backend(mode):
            value, *gradients = value_and_gradients(case, [x * size for x in inputs])
            assert case(inputs[0] * size, inputs[0] * size).abs() < 1e-12
        got = [value, *(x * size for x in gradients)]
        assert max(map(error, got, want)) < 1e-6


@kinds
@modes
def test_two_points_and_nan(case, mode, device):
    inputs = case.inputs((2, 4), device=device)
    inputs[0][0] = inputs[1][0] = 3
    inputs[0][1, 2] = torch.nan
    with gpuloss.backend(mode):
        terms, *gradients = value_and_gradients(case, inputs, reduction="none")
    assert terms[0] == (inputs[2][0] if case.named else 1)
    assert terms[1].isnan()
    assert not gradients[0][0].any()


def test_float16_boxes_of_an_images_size(device):
    inputs = [(x * 1000 + 2000).half() for x in COMPLETE.inputs((300, 4), device=device)]
    got = value_and_gradients(COMPLETE, inputs, reduction="sum")
    want = value_and_gradients(COMPLETE.expected, [x.double() for x in inputs], reduction="sum")
    assert got[0].dtype == torch.float32
    assert error(got[0], want[0]) < 1e-6
    assert error(got[1], want[1]) < 2**-10


def test_one_box_for_all_integer_boxes_and_none(device):
    first, second, weight = WEIGHTED.inputs((6, 5, 4), device=device)
    assert_accurate(WEIGHTED, [first, second[0, 0], weight[:, :1]])
    assert_accurate(WEIGHTED, [first, second, weight[0, 0]])
    pixels = (40 * second).long() + torch.tensor([0, 0, 1, 1], device=device)
    torch.testing.assert_close(COMPLETE(40 * first, pixels), COMPLETE(40 * first, pixels.float()))
    value, *gradients = value_and_gradients(COMPLETE, [first[:0], second[:0]], reduction="sum")
    assert value == 0
    assert gradients[0].shape == (0, 5, 4)


@kinds
def test_the_class_a_shortcut_and_compiled_code_agree(case, device):
    inputs = case.inputs((50, 4), device=device)
    module = pickle.loads(pickle.dumps(case.module(**case.options)))
    compiled = torch.compile(case.function, fullgraph=True, backend="aot_eager")
    want = value_and_gradients(case, inputs)
    for function in (
        *[case] * 3,
        lambda a, b, *weight: module(a, b, **dict(zip(case.named, weight, strict=True))),
        lambda *inputs: case.call(compiled, inputs),
    ):
        assert_same_bits(value_and_gradients(function, inputs), want)


def test_second_derivatives(device):
    inputs = leaves(BOXES[2].inputs((5, 4), torch.float64, device))
    assert torch.autograd.gradgradcheck(BOXES[2], inputs)


@pytest.mark.parametrize(
    ("shapes", "keywords", "cause"),
    [
        ([(3, 5), (3, 5)], {}, r"boxes1 must have the shape \[..., 4\], but has \[3, 5\]"),
        ([(3, 4), (3, 1)], {}, "boxes2 must have the shape"),
        ([(3, 4), (2, 4)], {}, r"boxes1 \[3, 4\] and boxes2 \[2, 4\]"),
        ([(3, 4), (3, 4)], {"format": "yxyx"}, "format must be .* but is 'yxyx'"),
        ([(3, 4), (3, 4)], {"eps": -1}, "eps must be at least 0"),
        ([(3, 4), (3, 4)], {"weight": torch.ones(3, 1)}, r"weight has shape \[3, 1\]"),
    ],
)
def test_bad_arguments(shapes, keywords, cause):
    with pytest.raises((ValueError, RuntimeError), match=cause):
        G.box_iou_loss(*map(torch.ones, shapes), **keywords)
