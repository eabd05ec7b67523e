"""linear_cross_entropy and its class."""

import copy
import math
import pickle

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
from heads import (
    CROSS_ENTROPY,
    both_ways,
    fused_cross_entropy,
    head,
    in_strips,
    labels,
    products,
    strips_of,
)
from torch import nn

import gpuloss
from gpuloss import functional as G

pytestmark = both_ways

OPTIONS = {
    "plain": {},
    "smoothed": {"label_smoothing": 0.2},
    "weighted": {"weight": True},
    "capped": {"softcap": 3.0, "logit_scale": 1.7},
    "all": {
        "weight": True,
        "label_smoothing": 0.1,
        "softcap": 4.0,
        "logit_scale": 0.5,
        "z_loss": 0.01,
    },
}
torch_has_it = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs torch 2.13")


def keywords_of(name, device, dtype=torch.float32):
    keywords = dict(OPTIONS[name])
    if "weight" in keywords:
        keywords["weight"] = torch.randint(1, 9, (53,), device=device).to(dtype) / 4
    return keywords


@floats
@reductions
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("rows", [None, 10, 3])
def test_accuracy(dtype, reduction, name, soft, rows, device):
    target = (
        torch.randn(37, 53, device=device).softmax(1).to(dtype) if soft else labels(device=device)
    )
    inputs = [*head(dtype=dtype, device=device), target]
    keywords = keywords_of(name, device, dtype) | {
        "reduction": reduction,
        "options": strips_of(rows),
    }
    value, *_ = assert_accurate(CROSS_ENTROPY, inputs, **keywords)
    assert value.dtype == dtype


@modes
@reductions
@pytest.mark.parametrize("tokens", [(), (1,), (4, 5), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("skip", [False, True])
def test_token_axes_and_masks(mode, reduction, tokens, soft, skip, device):
    target = torch.rand(*tokens, 53, device=device) / 20 if soft else labels(tokens, device=device)
    mask = torch.arange(tokens[-1] if tokens else 1, device=device).reshape(tokens[-1:]) % 3 != 2
    inputs = [*head(tokens, device=device), target]
    keywords = {"reduction": reduction, "skip_ignored": skip, "options": strips_of(7)}
    with gpuloss.backend(mode):
        assert_accurate(CROSS_ENTROPY, inputs, **keywords)
        assert_accurate(CROSS_ENTROPY, inputs, mask=mask, **keywords, **keywords_of("all", device))


@floats
@pytest.mark.parametrize(
    ("features", "classes"), [(1, 9), (9, 2), (7, 31), (64, 64), (16, 4099), (8, 1025)]
)
def test_sizes(dtype, features, classes, device):
    inputs = [*head((300,), features, classes, dtype, device), labels((300,), classes, device)]
    assert_accurate(CROSS_ENTROPY, inputs)
    assert_accurate(CROSS_ENTROPY, inputs, options=strips_of(8))


def test_strided_tensors(device):
    input, weight, bias = head((74,), 48, 106, device=device)
    inputs = [
        input[::2, 1::2],
        weight.T.contiguous().T[3:56, :24],
        bias[::2],
        labels((74,), device=device)[::2],
    ]
    assert_accurate(CROSS_ENTROPY, inputs, options=strips_of(10))


def test_weight_that_starts_within_an_element():
    """As safetensors maps some files."""
    input, weight, bias = head()
    file = bytearray(b"-") + weight.numpy().tobytes()
    mapped = torch.frombuffer(file, dtype=weight.dtype, offset=1).view_as(weight)
    assert mapped.data_ptr() % 4 != 0
    assert_accurate(CROSS_ENTROPY, [input, mapped, bias, labels()])


@pytest.mark.parametrize("divisor", [5, 2.5, "tensor", "cpu"])
def test_divisor(divisor, device):
    if isinstance(divisor, str):
        divisor = torch.tensor(7, device="cpu" if divisor == "cpu" else device)
    assert_accurate(CROSS_ENTROPY, [*head(device=device), labels(device=device)], divisor=divisor)


def test_gradients_of_a_divisor_and_of_a_soft_targets_weight(device):
    inputs = [*head(dtype=torch.float64, device=device), torch.rand(37, 53, device=device).double()]
    inputs += [torch.rand(53, device=device).double(), torch.tensor(3.0, device=device).double()]
    got, want = (
        value_and_gradients(
            lambda *x, f=f: f(*x[:4], weight=x[4], divisor=x[5], options=strips_of(8)), inputs
        )
        for f in (CROSS_ENTROPY, CROSS_ENTROPY.expected)
    )
    torch.testing.assert_close(got, want)


@in_strips
@pytest.mark.parametrize(
    ("trained", "reduction", "count"),
    [
        ("xw", "mean", 3),
        ("xw", "sum", 3),
        ("x", "mean", 2),
        ("w", "mean", 2),
        ("", "mean", 1),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_number_of_products(trained, reduction, count, dtype, device):
    input, weight, _ = head(dtype=dtype, device=device)
    input.requires_grad_("x" in trained), weight.requires_grad_("w" in trained)
    target, keywords = labels(device=device), keywords_of("all", device)

    def step():
        loss = G.linear_cross_entropy(input, weight, target, reduction=reduction, **keywords)
        if trained:
            (loss.sum() * 0.3).backward()

    assert products(step) == count
    with torch.no_grad():
        assert products(lambda: G.linear_cross_entropy(input, weight, target)) == 1


@pytest.mark.parametrize("rows", [4, 512, None])
def test_many_small_terms_survive_in_bfloat16(rows, device):
    tokens, classes = 2048, 500
    input = torch.ones(tokens, 8, dtype=torch.bfloat16, device=device)
    weight, bias = leaves([input.new_zeros(classes, 8), input.new_zeros(classes)])
    target = torch.zeros(tokens, dtype=torch.int64, device=device)
    fused_cross_entropy(input, weight, bias, target, options=strips_of(rows)).backward()
    want = torch.full((classes,), 1 / classes, device=device)
    want[0] -= 1
    torch.testing.assert_close(weight.grad[:, 0].float(), want, rtol=2**-7, atol=0)
    torch.testing.assert_close(bias.grad.float(), want, rtol=2**-7, atol=0)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["plain", "weighted", "soft"])
def test_float16_gradients_wait_for_the_loss_scale(autocast, name, device):
    """Without the scale, most of these gradients are under float16's smallest number."""
    input, weight, bias = head((64,), 16, 2000, torch.float16, device)
    target, keywords = labels((64,), 1000, device), {"divisor": 2**20}
    if name == "weighted":
        keywords["weight"] = torch.full((2000,), 3000.0, device=device)
        keywords["divisor"] *= 3000
    elif name == "soft":
        target = F.one_hot(target.clamp_min(0), 2000).float() * 500
        keywords["divisor"] *= 500
    exact = leaves([x.double() for x in (input, weight, bias)])
    want = torch.autograd.grad(CROSS_ENTROPY.expected(*exact, target, **keywords) * 2**20, exact)
    own = leaves([x.float() if autocast else x for x in (input, weight, bias)])
    with torch.autocast(device.type, torch.float16, autocast):
        loss = fused_cross_entropy(*own, target, out_dtype=torch.float32, **keywords)
    got = torch.autograd.grad(loss * 2**20, own)
    assert error(got[0], want[0]) < 2e-3
    assert error(got[1][1000:], want[1][1000:]) < 3e-3  # classes that are never the label
    assert error(got[2][1000:], want[2][1000:]) < 3e-3


def test_float16_z_loss_of_huge_logits(device):
    inputs = [(torch.randn(rows, 4, device=device) * 60).half() for rows in (6, 5)]
    target = torch.arange(6, device=device) % 5

    def gradients(inputs):
        loss = G.linear_cross_entropy(*inputs, target, z_loss=0.01, out_dtype=torch.float32)
        return torch.autograd.grad(loss / 1024, inputs)

    wants = gradients(leaves([x.double() for x in inputs]))
    assert max(map(error, gradients(leaves(inputs)), wants)) < 2e-3


@reductions
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_float32_weight_under_autocast(reduction, input_dtype, device):
    input, weight, bias = head((200,), device=device)
    inputs = [input.to(input_dtype), weight, bias, labels((200,), device=device)]
    want = value_and_gradients(
        CROSS_ENTROPY.expected, [x.double() for x in inputs[:3]] + inputs[3:], reduction=reduction
    )
    results = []
    for function in (CROSS_ENTROPY, CROSS_ENTROPY.expected):
        under_autocast = torch.autocast(device.type, torch.bfloat16)(function)
        results.append(
            value_and_gradients(under_autocast, inputs, reduction=reduction, options=strips_of(199))
        )
    for got, eager, exact in zip(*results, want, strict=True):
        assert got.dtype == eager.dtype
        assert error(got, exact) <= max(2 * error(eager, exact), 2**-12)


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float64, torch.float16)], ids=str
)
def test_mixed_dtypes_meet_in_the_wider(dtypes, device):
    input, weight, bias = head(device=device)
    inputs = [input.to(dtypes[0]), weight.to(dtypes[1]), bias.to(dtypes[1]), labels(device=device)]
    assert assert_accurate(CROSS_ENTROPY, inputs)[0].dtype == torch.promote_types(*dtypes)


@pytest.mark.parametrize("guess", [1.75, "tensor", -3, 0, 1e-40, math.inf, math.nan])
def test_the_result_does_not_depend_on_the_guess(guess, device):
    guess = torch.tensor(1.75, device=device, dtype=torch.float64) if guess == "tensor" else guess
    assert_accurate(CROSS_ENTROPY, [*head(device=device), labels(device=device)], expect_grad=guess)


def test_a_right_guess_spares_a_rounding(device):
    inputs = [*head((512,), 32, 300, torch.bfloat16, device)[:2], labels((512,), 300, device)]
    wants = value_and_gradients(G.linear_cross_entropy, [widened(x) for x in inputs])
    options = {"options": strips_of(512)}
    guessed = value_and_gradients(G.linear_cross_entropy, inputs, expect_grad=1.75, **options)
    scaled = value_and_gradients(G.linear_cross_entropy, inputs, **options)
    for once, twice, want in zip(guessed[1:], scaled[1:], wants[1:], strict=True):
        assert error(once, want) < error(twice, want) < 2**-8


def test_tied_embedding_and_accumulation(device):
    tokens, target = torch.randint(53, (2, 37), device=device), labels((2, 37), device=device)
    embedding = nn.Embedding(53, 24, device=device, dtype=torch.float64)
    whole = CROSS_ENTROPY.expected(embedding(tokens).tanh(), embedding.weight, None, target)
    (want,) = torch.autograd.grad(whole, embedding.weight)
    for half in range(2):
        hidden = embedding(tokens[half]).tanh()
        loss = G.linear_cross_entropy(
            hidden, embedding.weight, target[half], divisor=(target >= 0).sum()
        )
        loss *= 2  # as Trainer does, in place
        (loss / 2).backward()
    torch.testing.assert_close(embedding.weight.grad, want)


@modes
@reductions
@pytest.mark.parametrize("skip", [False, True])
def test_dropped_tokens_may_hold_nan(mode, reduction, skip, device):
    inputs = [*head(device=device), labels(device=device)]
    mask = torch.arange(37, device=device) % 5 != 0
    keywords = {"mask": mask, "reduction": reduction, "skip_ignored": skip, "options": strips_of(8)}
    with gpuloss.backend(mode):
        want = value_and_gradients(CROSS_ENTROPY, inputs, **keywords)
        inputs[0][(inputs[3] < 0) | ~mask] = math.nan
        assert_same_bits(value_and_gradients(CROSS_ENTROPY, inputs, **keywords), want)


@pytest.mark.parametrize("mode", ["native", "auto"])
@pytest.mark.parametrize("more_axes", [(), (2,)], ids=str)
def test_ignored_nan_beside_a_frozen_weight_or_more_axes(mode, more_axes, device):
    input, bias = leaves(
        [torch.randn(3, 4, device=device), torch.randn(5, *more_axes, device=device)]
    )
    weight = torch.randn(5, *more_axes, 4, device=device, requires_grad=bool(more_axes))
    target = torch.ones(3, *more_axes, dtype=torch.int64, device=device)
    input.data[0], target[0] = math.nan, -100
    with gpuloss.backend(mode):
        fused_cross_entropy(input, weight, bias, target).backward()
    assert all(x.grad.isfinite().all() for x in (input, weight, bias) if x.requires_grad)


def test_a_kept_nan_spoils_only_its_own_input_gradient(device):
    inputs = [*head(device=device), labels(device=device)]
    want = value_and_gradients(CROSS_ENTROPY, inputs)[1]
    inputs[0][0, 0] = math.nan
    value, got, *_ = value_and_gradients(CROSS_ENTROPY, inputs)
    assert value.isnan() & got[0].isnan().all()
    assert torch.equal(got[1:], want[1:])


@modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("way", ["empty", "ignored", "masked", "weightless"])
@pytest.mark.parametrize("skip", [False, True])
def test_mean_of_nothing(mode, dtype, way, skip, device):
    tokens = (0 if way == "empty" else 9,)
    target = torch.full(tokens, -100 if way == "ignored" else 1, device=device)
    keywords = {"skip_ignored": skip, "options": strips_of(4)}
    if way in ("masked", "weightless"):
        keywords["mask"] = torch.full(tokens, way == "weightless", device=device)
    if way == "weightless":
        keywords["weight"] = torch.zeros(53, device=device)
    with gpuloss.backend(mode):
        value, *gradients = value_and_gradients(
            CROSS_ENTROPY, [*head(tokens, dtype=dtype, device=device), target], **keywords
        )
    assert value == 0 if "mask" in keywords else value.isnan()
    assert all((gradient == 0).all() for gradient in gradients)


def test_mean_of_terms_whose_sum_overflows(device):
    input, weight, bias = head((64,), classes=8, device=device)
    bias[4:] = torch.finfo(bias.dtype).min
    inputs = [input, weight, bias, labels((64,), 4, device)]
    assert assert_accurate(CROSS_ENTROPY, inputs, label_smoothing=0.1)[0].isfinite()


def test_inputs_stay_whole_and_bits_repeat(device):
    inputs = [*head((700,), 32, 3001, torch.bfloat16, device), labels((700,), 3001, device)]
    copies = [x.clone() for x in inputs]
    first, second = (
        value_and_gradients(CROSS_ENTROPY, inputs, options=strips_of(100)) for _ in range(2)
    )
    assert_same_bits(first, second)
    assert_same_bits(inputs, copies)


def test_ignore_index_of_a_real_class(device):
    input, weight, bias = head(device=device)
    target = torch.arange(37, device=device) % 4
    want = F.cross_entropy(F.linear(input, weight, bias), target, ignore_index=2)
    for same in (target, target.byte()):
        torch.testing.assert_close(
            fused_cross_entropy(input, weight, bias, same, ignore_index=2), want
        )


@reductions
@pytest.mark.parametrize("soft", [False, True])
def test_weight_with_more_axes(reduction, soft, device):
    module = gpuloss.LinearCrossEntropyLoss(
        6, 5, out_features=(4, 3), bias=True, reduction=reduction, device=device
    )
    input = torch.randn(7, 6, device=device)
    target = (
        torch.rand(7, 5, 4, 3, device=device)
        if soft
        else torch.randint(5, (7, 4, 3), device=device)
    )
    want = F.cross_entropy(module.linear(input).view(7, 5, 4, 3), target, reduction=reduction)
    torch.testing.assert_close(module(input, target), want)


def test_class_equals_function_and_is_stored_whole(device):
    keywords = keywords_of("all", device) | {
        "skip_ignored": True,
        "out_dtype": torch.float64,
        "ignore_index": 3,
    }
    module = gpuloss.LinearCrossEntropyLoss(24, 53, bias=True, device=device, **keywords)
    assert list(module.state_dict()) == ["weight", "linear.weight", "linear.bias"]
    input, target = head(device=device)[0], torch.arange(37, device=device)
    given = {"mask": target % 2 == 1, "divisor": 4}
    want = fused_cross_entropy(input, *module.linear.parameters(), target, **keywords, **given)
    for same in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(same(input, target, **given), want)
    assert b"gpuloss._" not in pickle.dumps(module)


@in_strips
@torch_has_it
@pytest.mark.parametrize("chunk", [None, 8])
def test_beside_torchs_class(chunk, device):
    keywords = {"bias": True, "device": device, "weight": torch.rand(53, device=device)}
    keywords["options"] = nn.LinearCrossEntropyOptions(batch_chunk_size=chunk)
    ours, theirs = (space.LinearCrossEntropyLoss(24, 53, **keywords) for space in (gpuloss, nn))
    ours.load_state_dict(theirs.state_dict())
    assert repr(ours) == repr(theirs)
    inputs = [head(device=device)[0], labels(device=device)]
    torch.testing.assert_close(
        value_and_gradients(ours, inputs), value_and_gradients(theirs, inputs)
    )
    with gpuloss.patch():
        assert ran_in_the_core(theirs(*inputs))


X, W, T = torch.ones(4, 3), torch.ones(5, 3), torch.zeros(4, dtype=torch.int64)


@modes
@pytest.mark.parametrize(
    ("arguments", "keywords", "exception", "message"),
    [
        ((X, W.T, T), {}, RuntimeError, "last dimensions.*got 3 and 5"),
        ((X, W[0], T), {}, RuntimeError, "linear_weight with dimensionality at least 2, got 1"),
        ((X[0, 0], W, T), {}, RuntimeError, "input with dimensionality at least 1"),
        ((X, W, T[:3]), {}, ValueError, r"batch_size \(4\).*\(3\)"),
        ((X.view(2, 2, 3), W, T), {}, ValueError, r"target must have shape \[2, 2\]"),
        ((X, W, T.int()), {}, RuntimeError, "expected scalar type Long"),
        ((X, W, T + 5), {}, IndexError, "out of bounds"),
        ((X, W, T - 1), {"skip_ignored": True}, IndexError, "out of bounds"),
        ((X.long(), W, T), {}, RuntimeError, "input must be floating-point, not torch.int64"),
        ((X, [1.0], T), {}, TypeError, "linear_weight must be a Tensor, not list"),
        ((X, W, [0]), {}, TypeError, "target must be a Tensor, not list"),
        ((X, W.to("meta"), T), {}, RuntimeError, "linear_weight is on meta"),
        ((X, W, T.to("meta")), {}, RuntimeError, "target is on meta"),
        ((X, W, T), {"linear_bias": X[0]}, RuntimeError, r"linear_bias shape \(5,\), got \(3,\)"),
        ((X, W, T), {"weight": X[0]}, RuntimeError, "for all 5 classes"),
        (
            (X, W, T),
            {"weight": W[:, 0].clone().requires_grad_()},
            RuntimeError,
            "not differentiable",
        ),
        ((X, W, X @ W.T), {"ignore_index": -1}, RuntimeError, "ignore_index cannot be specified"),
        (
            (X, W, T),
            {"options": 8},
            TypeError,
            "options must be LinearCrossEntropyOptions, not int",
        ),
        ((X, W, T), {"mask": T[:3]}, RuntimeError, r"mask has shape \[3\]"),
        ((X, W, T), {"divisor": 2, "reduction": "sum"}, ValueError, "divisor needs"),
        ((X, W, T), {"softcap": 0}, ValueError, "softcap must be positive"),
        ((X, W, T), {"vocab_start": 0}, ValueError, "no vocab_group"),
        ((X, W, T), {"vocab_group": 0}, TypeError, "vocab_group must be a ProcessGroup"),
        ((X[0], W[:, None], T[:1]), {}, RuntimeError, "requires batched input"),
    ],
)
def test_bad_arguments(mode, arguments, keywords, exception, message):
    with gpuloss.backend(mode), pytest.raises(exception, match=message):
        G.linear_cross_entropy(*arguments, **keywords)
