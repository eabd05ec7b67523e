"""What is particular to ArcFace and CosFace. test_pairs.py has what they share with other pairs."""

import math
import pickle
from dataclasses import replace

import pairs
import pytest
import torch
from compare import assert_accurate, assert_same_bits, error, modes, value_and_gradients, widened
from table import BY_NAME

import gpuloss
from gpuloss import functional as G

both = pytest.mark.parametrize("case", ["arcface", "cosface"], indirect=True)


@pytest.fixture
def case(request):
    return BY_NAME[request.param]


@modes
@pytest.mark.parametrize("angle", [1e-6, 1e-4, 1.0, 2.6, 2.7, 3.0, math.pi - 1e-6])
def test_at_any_angle_to_its_class(angle, mode, device):
    """The rival is the other axis, so that the loss is a function of the angle alone."""
    theta = torch.tensor(angle, dtype=torch.float64, requires_grad=True)
    own = (theta + 0.5).cos() if angle <= math.pi - 0.5 else theta.cos() - 0.5 * math.sin(0.5)
    want = (4 * (theta.sin() - own)).exp().log1p()
    (slope,) = torch.autograd.grad(want, theta)
    x = torch.tensor([[math.cos(angle), math.sin(angle)]], device=device)
    inputs = [x, torch.eye(2, device=device), torch.tensor([0], device=device)]
    with gpuloss.backend(mode):
        got = value_and_gradients(G.arcface_loss, inputs, torch.ones_like, scale=4.0)
    assert got[0].item() == pytest.approx(want.item(), rel=1e-5)
    assert error(got[1].cpu(), slope * torch.tensor([[-math.sin(angle), math.cos(angle)]])) < 1e-5


@both
@modes
@pytest.mark.parametrize("factor", [1, 3, -1, -0.3])
def test_a_row_along_its_class_has_only_its_rivals_gradient(case, factor, mode, device):
    _, weight, labels = case.inputs(dtype=torch.float64, device=device)
    margin, scale = (0.5, 8.0) if case.name == "arcface" else (0.2, 5.0)
    arc = math.cos(margin) if factor > 0 else -1 - margin * math.sin(margin)
    own = arc if case.name == "arcface" else math.copysign(1, factor) - margin

    def with_a_constant(x, weight, labels):
        cosines = torch.cosine_similarity(x[:, None], weight, dim=2)
        return torch.nn.functional.cross_entropy(
            scale * cosines.scatter(1, labels[:, None], own), labels
        )

    inputs = [weight[labels] * factor, weight, labels]
    with gpuloss.backend(mode):
        got = value_and_gradients(case, inputs)
    torch.testing.assert_close(got, value_and_gradients(with_a_constant, inputs))


@both
@modes
@pytest.mark.parametrize("size", [1, 1e20])
def test_float32_rows_beside_their_classes(case, size, mode, device):
    weight, noise = torch.randn(2, 50, 4, device=device)
    inputs = [(weight + 1e-6 * noise) * size, weight, torch.arange(50, device=device)]
    want = value_and_gradients(case, [*map(widened, inputs)])
    with gpuloss.backend(mode):
        got = value_and_gradients(case, inputs)
    assert all(error(a, b) < 1e-5 for a, b in zip(got, want, strict=True))


@both
@modes
def test_one_class_gives_zero(case, mode, device):
    x, weight, labels = case.inputs(device=device)
    with gpuloss.backend(mode):
        results = value_and_gradients(case, [x, weight[:1], labels * 0])
    assert all(result.eq(0).all() for result in results)


@both
@modes
def test_rows_too_short_to_normalise(case, mode, device):
    inputs = case.inputs((30, 6), torch.float64, device)
    inputs[0][[0, 29]] *= 1e-13
    inputs[1][inputs[2][:2]] *= 1e-13
    with gpuloss.backend(mode):
        assert_accurate(case, inputs)


@both
def test_many_rows_of_few_classes(case, device):
    x, weight, labels = case.inputs((4500, 133), device=device)
    inputs = [x, weight[:3].T.contiguous().T, labels % 3]
    assert_same_bits(assert_accurate(case, inputs), value_and_gradients(case, inputs))


@both
@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("noise", [0.03, 1.0])
def test_autocast_rounds_neither_the_weight_nor_the_angle(case, noise, dtype):
    weight = torch.randn(70001, 128, device="cuda")
    labels = torch.randint(len(weight), (300,), device="cuda")
    inputs = [
        (weight[labels] + noise * torch.randn(300, 128, device="cuda")).to(dtype),
        weight,
        labels,
    ]
    want = value_and_gradients(case.expected, [*map(widened, inputs)], reduction="sum")
    with torch.autocast("cuda", dtype):
        got = value_and_gradients(case, inputs, reduction="sum")
    assert [x.dtype for x in got] == [torch.float32, dtype, torch.float32]
    assert error(got[0], want[0]) < 1e-4
    assert all(error(a, b) < torch.finfo(dtype).eps for a, b in zip(got, want, strict=True))


@both
@pytest.mark.cuda
@pytest.mark.parametrize("scale", [8.0, 64.0, 500.0])
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_rivals_near_and_far_in_bfloat16(case, scale, reduction):
    """Some rows have a rival as near as their class, and a large scale spreads the rest. Rows of
    1024 signs lose nothing to bfloat16 as they are normalised."""

    def flipped(rows, share):
        return torch.where(torch.rand(rows.shape, device="cuda") < share, -rows, rows)

    weight = flipped(torch.ones(9001, 1024, device="cuda", dtype=torch.bfloat16), 0.5)
    labels = torch.arange(700, device="cuda") * 11
    weight[labels[::3] + 1] = flipped(weight[labels[::3]], 0.1)
    x = flipped(weight[labels], 0.05 + 0.45 * torch.rand(700, 1, device="cuda"))
    sharp, keywords = (
        replace(case, options={"scale": scale}),
        {"reduction": reduction, "mask": labels % 5 != 0},
    )
    got = value_and_gradients(sharp, [x, weight, labels], **keywords)
    want = value_and_gradients(sharp.expected, [x.double(), weight.double(), labels], **keywords)
    assert error(got[0], want[0]) < 1e-5
    assert all(error(a, b) < 2**-7 for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize(
    ("module", "oracle"),
    [(gpuloss.ArcFaceLoss, pairs.arcface), (gpuloss.CosFaceLoss, pairs.cosface)],
)
@pytest.mark.parametrize("options", [(), (0.1, 3.0)], ids=str)
def test_a_class_owns_the_weight(module, oracle, options, device):
    criterion = module(9, 4, *options, reduction="none", device=device, dtype=torch.float64)
    x, labels = torch.randn(5, 4, dtype=torch.float64).to(device), torch.arange(5, device=device)
    assert {name: x.shape for name, x in criterion.state_dict().items()} == {"weight": (9, 4)}
    got = pickle.loads(pickle.dumps(criterion))(x, labels)
    torch.testing.assert_close(got, oracle(x, criterion.weight, labels, *options))
    criterion(x, labels, mask=labels > 0).sum().backward()
    assert criterion.weight.grad.ne(0).any()


X, Y = torch.ones(4, 3), torch.arange(4)


@modes
@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: G.arcface_loss(X, X, Y, 28.6), ValueError, "margin must be from 0 to pi"),
        (lambda: G.cosface_loss(X, X, Y, math.nan), ValueError, "margin must be finite"),
        (lambda: G.cosface_loss(X, X, Y, scale=0), ValueError, "scale must be from"),
        (lambda: G.arcface_loss(X, X.T, Y), ValueError, "rows of one length"),
        (lambda: G.arcface_loss(X, X, Y.float()), TypeError, "labels must hold indices of classes"),
        (lambda: G.arcface_loss(X, X, Y + 1), IndexError, "out of bounds"),
        (lambda: G.cosface_loss(X, X, Y - 1), IndexError, "out of bounds"),
        (lambda: G.arcface_loss(X, X, Y, vocab_start=0), ValueError, "no vocab_group"),
    ],
)
def test_bad_arguments(call, kind, message, mode):
    with gpuloss.backend(mode), pytest.raises(kind, match=message):
        call()
