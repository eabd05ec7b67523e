"""Each engine past 2^31 and 2^32 elements."""

import math

import heads
import pytest
import torch
from compare import error, leaves, value_and_gradients
from table import BY_NAME

from gpuloss import functional as G

pytestmark = [pytest.mark.cuda, pytest.mark.xdist_group("large")]
powers = pytest.mark.parametrize("power", [31, 32])


@pytest.fixture(autouse=True)
def _room():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")


@pytest.mark.parametrize(
    "shape", [(2**16 + 8, 2**16), (2**16 + 9, 2**16 - 1), (9, 16, 2**25), (4, 33, 2**25)], ids=str
)
def test_classes_past_two_to_the_32_elements(shape):
    classes, last = shape[1], (-1, slice(None), -1)[: len(shape)]
    x = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    target = torch.full(x[:, 0].shape, classes - 1, device="cuda")
    x[last] = torch.randn(classes, device="cuda")
    terms = G.cross_entropy(x.requires_grad_(), target, reduction="none", out_dtype=torch.float32)
    terms.sum().backward()
    row = x[last].detach().double().requires_grad_()
    want = -row.log_softmax(0)[-1]
    assert error(terms.flatten()[-1], want) < 1e-6
    assert error(x.grad[last], torch.autograd.grad(want, row)[0]) < 2**-8
    assert terms.flatten()[:-1].sub(math.log(classes)).abs().max() < 1e-5


@pytest.mark.parametrize("width", [2**17, 2**17 - 3])
@powers
def test_a_vocabulary(width, power):
    rows = 2 ** (power - 17) + 9
    marked, target = [0, rows // 2 + 1, rows - 1], torch.full((rows,), width - 1, device="cuda")
    x = torch.zeros(rows, width, dtype=torch.bfloat16, device="cuda")
    x[marked] = torch.randn(3, width, device="cuda").bfloat16()
    exact = [x[marked].double(), target[marked]]
    terms, _ = value_and_gradients(BY_NAME["ce"].expected, exact, reduction="none")
    _, want = value_and_gradients(BY_NAME["ce"].expected, exact, reduction="sum")
    stats = G.token_stats(x, target)
    assert error(-stats.log_prob[marked], terms) < 1e-6
    assert torch.equal(stats.argmax[marked], exact[0].argmax(1))
    for keywords in [{"expect_grad": 1.75}, {"inplace": True}]:
        options = {"reduction": "sum", "out_dtype": torch.float32, **keywords}
        value, gradient = value_and_gradients(G.cross_entropy, [x, target], **options)
        assert error(value, terms.sum() + (rows - 3) * math.log(width)) < 1e-6
        assert error(gradient[marked], want) < 2**-8
        gradient[marked] = gradient[1].clone()
        assert torch.equal(gradient.amin(0), gradient.amax(0))
        del gradient


@pytest.mark.parametrize(
    ("name", "width"),
    [("value", 4096), ("value", 4095), ("chi_square", 4096), ("chi_square", 65535)],
)
@powers
def test_elements_and_divergences(name, width, power):
    case, rows = BY_NAME[name], (2**power // width + 8) | 1
    x, y = (torch.zeros(rows, width, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    marked = [0, rows // 2 + 1, rows - 1]
    x[marked] = torch.randn(3, width, device="cuda").bfloat16()
    (x,) = leaves([x])
    value = case(x, y, reduction="sum")
    value.backward()
    want, gradient, _ = value_and_gradients(
        case.expected, [x[marked].double(), y[marked].double()], reduction="sum"
    )
    assert error(value, want) < 1e-6
    assert error(x.grad[marked] * 1.75, gradient) < 2**-7
    x.grad[marked] = 0
    assert x.grad.min() == x.grad.max() == 0


@powers
def test_a_gradient_summed_over_rows(power):
    case, genes = BY_NAME["negative_binomial"], 4096
    rows = 2**power // genes + 9
    few = case.inputs((2, genes), torch.bfloat16, "cuda")
    log_mean, counts, theta = few[0][:1].repeat(rows, 1), few[1][0], few[2][0].float()
    log_mean[-1] = few[0][1]
    log_mean, theta = leaves([log_mean, theta])
    value = case(log_mean, counts, theta, reduction="sum")
    value.backward()

    exact = leaves([few[0].double(), theta.double()])
    terms = case.terms(exact[0], counts.double(), exact[1]).sum(1)
    want = (rows - 1) * terms[0] + terms[1]
    by_mean, by_theta = torch.autograd.grad(want, exact)
    assert error(value, want) < 1e-6
    assert error(theta.grad, by_theta) < 1e-6
    assert error(log_mean.grad[-1], by_mean[1]) < 2**-8


@powers
def test_one_strip_of_logits(power):
    classes = 2**17
    tokens = 2 ** (power - 17) + 9
    inputs = heads.head((tokens,), 16, classes, torch.bfloat16, "cuda")
    inputs.append(heads.labels((tokens,), classes, "cuda"))
    whole, in_strips = (
        value_and_gradients(heads.CROSS_ENTROPY, inputs, options=heads.strips_of(rows))
        for rows in (tokens, 2048)
    )
    for got, want in [*zip(whole, in_strips, strict=True), (whole[1][-8:], in_strips[1][-8:])]:
        assert error(got, want.double()) < 2**-7


def test_a_strip_past_two_to_the_32_scores():
    keys = torch.randn(2**22 + 8200, 512, dtype=torch.bfloat16, device="cuda")
    target = torch.randint(len(keys), (1024,), device="cuda")
    queries = keys[target] / 64 + torch.randn(1024, 512, device="cuda").bfloat16() / 16

    def results(rows):
        def loss(x):
            return G.info_nce_loss(x, keys, target[rows], scale=1.0, reduction="none")

        x = queries[rows].requires_grad_()
        return loss(x), torch.autograd.grad(loss(x).sum(), x)[0]

    for whole, last in zip(results(slice(None)), results(slice(-8, None)), strict=True):
        assert error(whole[-8:], last.double()) < 1e-2
