"""Strides, offsets and broadcasting."""

import pytest
import torch
from compare import assert_accurate, leaves, reductions
from layouts import LAYOUTS
from table import BY_NAME, cases, channels_first, chi_square

from gpuloss import functional as G


@cases(only="sample")
@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_every_pair_of_layouts(case, first, dtype, device):
    for second in LAYOUTS:
        for width, reduction in [(72, "mean"), (70, "none")]:
            x, *rest = case.inputs((13, width), dtype, device)
            inputs = [LAYOUTS[first](x), *map(LAYOUTS[second], rest)]
            assert_accurate(case, inputs, reduction=reduction)


@cases()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(case, layout, device):
    inputs = case.inputs((16, 72), device=device)
    assert_accurate(case, [LAYOUTS[layout](x) for x in inputs], reduction="none")


@cases(only="sample")
@pytest.mark.parametrize("layout", [*LAYOUTS, "expanded"])
def test_upstream_layouts(case, layout, device):
    inputs = leaves(case.inputs((13, 72), device=device))
    terms = case(*inputs, reduction="none")
    upstream = torch.randn_like(terms)
    arranged = (
        upstream[:1].expand(terms.shape) if layout == "expanded" else LAYOUTS[layout](upstream)
    )
    got = torch.autograd.grad(terms, inputs[0], arranged, retain_graph=True)
    torch.testing.assert_close(got, torch.autograd.grad(terms, inputs[0], arranged.contiguous()))


@cases("pointwise", only="broadcasts")
@reductions
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_broadcasting(case, reduction, dtype, device):
    for shapes in [
        ((6, 520), (520,)),
        ((6, 520), (6, 1)),
        ((6, 1), (1, 37)),
        ((3, 5, 8), (3, 1, 8)),
        ((2, 3, 4, 5, 6), (2, 1, 4, 1, 6)),
        # One number's gradient is a sum that may cancel, which only float64 can be held to.
        *([((50,), (1,)), ((1,), (50,))] if dtype == torch.float64 else []),
    ]:
        inputs = [case.inputs(shape, dtype, device)[i] for i, shape in enumerate(shapes)]
        assert_accurate(case, inputs, reduction=reduction)


@reductions
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("chi_square", [(6, 40), (40,)]),
        ("chi_square", [(1, 40), (6, 40)]),
        ("chi_square", [(3, 1, 9), (4, 9)]),
        ("multilabel_soft", [(6, 40), (40,)]),
        ("multilabel_soft", [(6, 1), (6, 40)]),
        ("multilabel_soft", [(40,), (6, 40)]),
        ("cosine", [(1, 40), (6, 40), (6, 40)]),
        ("cosine", [(1, 40), (1, 40), (6, 40)]),
        ("cosine", [(6, 40), (6, 40), (1, 40)]),
        ("triplet", [(6, 1, 40), (1, 5, 40), (6, 5, 40)]),
        ("triplet_p3_swap", [(6, 1), (6, 40), (1, 40)]),
    ],
    ids=str,
)
def test_rows_broadcast(name, reduction, shapes, device):
    case = BY_NAME[name]
    inputs = [case.inputs(shape, device=device)[i] for i, shape in enumerate(shapes)]
    assert_accurate(case, inputs, reduction=reduction)


@cases("pointwise", "rowwise", without="matrix")
def test_channels_last_stays_channels_last(case, device):
    made = case.inputs((2, 8, 3, 5), device=device)
    inputs = [x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in made]
    value, gradient, *_ = assert_accurate(case, inputs, reduction="none")
    assert gradient.stride() == inputs[0].stride()
    assert case.engine == "rowwise" or value.stride() == inputs[0].stride()


@cases("pointwise", "rowwise", only="sample", without="matrix")
@pytest.mark.parametrize("rank", [8, 9, 11])
def test_many_axes_that_do_not_merge(case, rank, device):
    x, y, *rest = case.inputs((2,) * rank, torch.float64, device)
    mask = torch.rand(case.term_shape(x.shape), device=device) < 0.8
    assert_accurate(
        case, [x, y.permute(*reversed(range(y.dim()))), *rest], reduction="none", mask=mask
    )


@cases(only="images")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
def test_images(case, dtype, channels_last, device):
    """Classes around a tile's eight, and pixels that do and do not fill packets."""
    shapes = [
        (3, 4, 6, 2),
        (3, 8, 7),
        (2, 40, 8),
        (5, 12, 9),
        (2, 20, 16, 19),
        (2, 5, 7, 21),
        (3, 8, 70),
        (3, 3, 4, 32),
        (2, 2, 3, 4, 33),
    ]
    if device.type == "cuda":
        shapes += [
            (2, 128, 160, 150),
            (3, 512, 300, 19),
            (3, 301, 511, 5),
            (4, 53, 51, 31),
            (2, 90, 91, 2),
            (2, 8, 600),
        ]
    for shape in shapes:
        inputs = case.inputs(shape, dtype, device)
        if not channels_last:
            inputs = channels_first(inputs)
        mask = torch.rand(shape[:-1], device=device) < 0.8
        _, gradient, *_ = assert_accurate(case, inputs)
        assert gradient.stride() == inputs[0].stride()
        assert_accurate(case, inputs, reduction="none", mask=mask)
        assert_accurate(case, [x[1:, 1:] if x.dim() > 1 else x for x in inputs], mask=mask[1:, 1:])


@pytest.mark.parametrize("length", [0, 31, 32, 33, 64, 100, 700])
@pytest.mark.parametrize("width", [700, 701, 4200])
def test_long_class_lists(length, width, device):
    case = BY_NAME["multilabel_margin"]
    lists = torch.randint(width, (5, width), device=device)
    lists[:, length : length + 1] = -1
    assert_accurate(case, [torch.randn(5, width, device=device), lists], reduction="none")


@pytest.mark.parametrize("shape", [(5, 6, 7), (3, 19, 4000)], ids=str)
@pytest.mark.parametrize("dim", [0, 1, 2, -2])
def test_class_axis(shape, dim, device):
    case = BY_NAME["chi_square"]
    along = type(case)(**{**vars(case), "options": {"dim": dim}})
    inputs = case.inputs(shape, device=device)
    mask = torch.rand(chi_square(*inputs, dim=dim).shape, device=device) < 0.8
    assert_accurate(along, inputs, reduction="none")
    assert_accurate(along, inputs, mask=mask)


@pytest.mark.parametrize(
    "shapes", [((9, 1), (9,)), ((9,), (9, 1)), ((1, 3, 1, 4), (3, 4, 1))], ids=str
)
def test_value_loss_pairs_across_axes_of_size_one(shapes, device):
    values, returns = (torch.randn(shape, device=device) for shape in shapes)
    want = (values.flatten() - returns.flatten()).square().reshape(values.shape)
    torch.testing.assert_close(G.value_loss(values, returns, reduction="none"), want)


@cases("pointwise", "rowwise", without="matrix")
def test_backward_with_inputs_restored_in_another_layout(case, device):
    inputs = [
        x.transpose(0, 1) if x.dim() > 1 else x for x in case.inputs((4, 5, 6), device=device)
    ]
    with torch.autograd.graph.save_on_cpu(pin_memory=device.type == "cuda"):
        assert_accurate(case, inputs, reduction="none")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        assert_accurate(case, inputs, reduction="none")


@cases("pointwise")
def test_lazily_negated_input(case, device):
    x, *rest = case.inputs(device=device)
    torch.testing.assert_close(case(torch._neg_view(-x), *rest), case(x, *rest))
