"""token_stats, against torch ops in float64."""

import functools
import math
import pickle

import pytest
import torch
from compare import FLOOR, assert_same_bits, error, floats, modes, upstream_for
from heads import transformed

import gpuloss
from gpuloss import functional as G


def written_out(logits, target, temperature=1.0, mask=True, **transform):
    kept = (target != -100) & mask
    scaled = transformed(logits, **transform) / temperature
    log_p = scaled.log_softmax(-1)
    stats = [
        log_p.gather(-1, (target * kept)[..., None])[..., 0],
        -(log_p.exp() * log_p.nan_to_num(neginf=0)).sum(-1),
        scaled.logsumexp(-1),
        logits.argmax(-1),
    ]
    return [torch.where(kept, x, 0) for x in stats]


def with_gradient(function, logits, target, factors=(1, -0.5, 0.25), **options):
    logits = logits.detach().requires_grad_()
    stats = function(logits, target, **options)
    pairs = [
        (x, upstream_for(x) * factor) for x, factor in zip(stats, factors, strict=False) if factor
    ]
    outputs, upstreams = zip(*pairs, strict=True)
    return [*(x.detach() for x in stats), torch.autograd.grad(outputs, logits, upstreams)[0]]


def assert_right(logits, target, function=G.token_stats, **options):
    gots = with_gradient(function, logits, target, **options)
    wants = with_gradient(written_out, logits.double(), target, **options)
    for got, want in zip(gots, wants, strict=True):
        assert got.shape == want.shape
        if got.is_floating_point():
            assert error(got, want) <= max(FLOOR[got.dtype], 1.01 * error(want.to(got.dtype), want))
        else:
            assert torch.equal(got, want)


def tokens(shape, dtype=torch.float32, device="cpu"):
    target = torch.randint(shape[-1], shape[:-1], device=device)
    target.view(-1)[1::5] = -100
    return torch.randn(shape, device=device, dtype=torch.float64).to(dtype), target


@modes
@floats
@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("shape", [(11,), (33, 2), (3, 7, 50), (9, 4096), (6, 50257)], ids=str)
def test_values_and_gradient(mode, dtype, temperature, shape, device):
    if mode == "torch" and shape[-1] > 1000 and dtype != torch.float64:
        pytest.skip("torch's float32 sums are too coarse to hold to the kernels' bound")
    with gpuloss.backend(mode):
        assert_right(*tokens(shape, dtype, device), temperature=temperature)


@pytest.mark.parametrize("factors", [(1, 0, 0), (0, 1, 0), (0, 0, 1)], ids=str)
def test_gradient_of_each_alone(factors, device):
    assert_right(*tokens((12, 300), device=device), factors=factors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_layouts_and_mask(dtype, device):
    logits, target = tokens((4, 9, 1030), dtype, device)
    mask = torch.rand(4, 1, device=device) < 2
    mask[2] = False
    assert_right(logits[:, :-1, :1027], target[:, 1:].clamp_max(1026), mask=mask)
    assert_right(logits[..., 3:], target.clamp_max(1026))
    assert_right(logits.mT.contiguous().mT, target)
    assert_right(*tokens((2,) * 10, dtype, device))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(2, 1_000_003), (900, 32_000), (70_001, 19)], ids=str)
def test_large(dtype, shape):
    assert_right(*tokens(shape, dtype, "cuda"))


def test_more_classes_than_float32_can_count(device):
    logits = torch.zeros(2**24 + 4, dtype=torch.bfloat16, device=device)
    logits[-1] = 1
    stats = G.token_stats(logits, torch.tensor(0, device=device))
    assert stats.argmax == 2**24 + 3
    assert stats.entropy.dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [5, 67, 301, 1029, 200_003])
def test_argmax_is_the_first_of_equals(dtype, width, device):
    # Enough on a GPU for a warp to take several short rows.
    rows = max(40, 2**25 // width) if device.type == "cuda" else 40 if width < 2000 else 3
    logits = torch.zeros(rows, width, dtype=dtype, device=device)
    logits.scatter_(1, torch.randint(width, (rows, 3), device=device), 2.0)
    logits[0], logits[1, -1], logits[2, 0] = -math.inf, math.nan, 2
    stats = G.token_stats(logits, torch.zeros(rows, dtype=torch.int64, device=device))
    assert torch.equal(stats.argmax, logits.argmax(-1))
    assert all(x[1].isnan() for x in stats[:3])


@modes
def test_filtered_and_huge_logits(mode, device):
    logits, target = tokens((6, 20_000), device=device)
    logits, target = logits[:, -50:].mul(2).round() * 256, torch.full_like(target, 19_990)
    filtered = torch.cat([logits.new_full((6, 19_950), -math.inf), logits], 1)
    with gpuloss.backend(mode):
        assert_right(filtered, target, temperature=500.0)
        assert_right(filtered + 3e9, target, temperature=512.0)


@modes
def test_dropped_tokens_reach_nothing(mode, device):
    logits, target = tokens((10, 40), device=device)
    mask = torch.arange(10, device=device) != 3
    spoiled = torch.where((mask & (target != -100))[:, None], logits, math.nan)
    with gpuloss.backend(mode):
        got, want = (with_gradient(G.token_stats, x, target, mask=mask) for x in (spoiled, logits))
    assert_same_bits(got, want)
    assert all(x[[1, 3, 6]].eq(0).all() for x in got)


def test_results_are_tensors_of_their_own(device):
    logits, target = tokens((10, 40), torch.bfloat16, device)
    stats = G.token_stats(logits.requires_grad_(), target)
    assert stats._fields == ("log_prob", "entropy", "logsumexp", "argmax")
    assert [x.dtype for x in stats] == [torch.float32] * 3 + [torch.int64]
    assert all(x.is_contiguous() for x in stats)
    penalty = stats.entropy.square().sum()
    stats.log_prob.mul_(2)
    (penalty + stats.log_prob.sum()).backward()
    assert G.token_stats(logits, target, out_dtype=torch.float16).entropy.dtype == torch.float16
    assert b"gpuloss.functional._" not in pickle.dumps(gpuloss.TokenStats(1, 2, 3, 4))
    assert G.token_stats(logits[:0], target[:0]).argmax.shape == (0,)


def test_transforms(device):
    logits, target = tokens((5, 6), torch.float64, device)

    def function(x):
        return G.token_stats(x, target, temperature=0.8)[:3]

    leaf = logits.clone().requires_grad_()
    assert torch.autograd.gradcheck(function, leaf, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, leaf)
    torch.testing.assert_close(
        torch.func.vmap(G.token_stats)(logits, target), G.token_stats(logits, target)
    )
    assert G.token_stats(logits.to("meta"), target.to("meta")).entropy.shape == (5,)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile(backend, device):
    torch._dynamo.reset()
    compiled = torch.compile(G.token_stats, fullgraph=True, backend=backend, dynamic=True)
    for shape in [(3, 7, 50), (4, 5, 61)]:
        assert_right(*tokens(shape, device=device), compiled)


X, Y = torch.ones(4, 3), torch.zeros(4, dtype=torch.int64)


@modes
@pytest.mark.parametrize(
    ("call", "exception", "message"),
    [
        (functools.partial(G.token_stats, X, Y[:3]), ValueError, r"shape \[4\].*has shape \[3\]"),
        (functools.partial(G.token_stats, X[:, :0], Y), ValueError, "a last axis of classes"),
        (functools.partial(G.token_stats, X, Y.float()), RuntimeError, "class indices"),
        (functools.partial(G.token_stats, X.long(), Y), NotImplementedError, "floating-point"),
        (functools.partial(G.token_stats, X, Y + 3), IndexError, "out of bounds"),
        (functools.partial(G.token_stats, X, Y, temperature=-1), ValueError, "temperature must"),
        (functools.partial(G.token_stats, X, Y, mask=X), RuntimeError, "mask has shape"),
    ],
)
def test_bad_arguments(mode, call, exception, message):
    with gpuloss.backend(mode), pytest.raises(exception, match=message):
        call()


@modes
@floats
@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("shape", [(33, 50), (9, 1000)], ids=str)
def test_scale_then_cap_then_temperature(mode, dtype, softcap, shape, device):
    with gpuloss.backend(mode):
        options = {"temperature": 0.7, "logit_scale": 0.5, "softcap": softcap}
        assert_right(*tokens(shape, dtype, device), **options)


@modes
@pytest.mark.parametrize("classes", [2, 300, 4096, 50257])
def test_a_confident_token_keeps_its_digits(mode, classes, device):
    logits, target = tokens((40, classes), device=device)
    target = target.clamp_min(0)
    logits.scatter_(1, target[:, None], 40.0)
    with gpuloss.backend(mode):
        log_prob, *_, gradient = with_gradient(G.token_stats, logits, target, (1,))
    others = (logits.double() - 40).exp().scatter(1, target[:, None], 0)
    slopes = (-others).scatter(1, target[:, None], others.sum(1, keepdim=True))
    assert error(log_prob, -others.sum(1)) < 1e-5
    assert error(gradient, slopes * upstream_for(log_prob)[:, None]) < 1e-5
