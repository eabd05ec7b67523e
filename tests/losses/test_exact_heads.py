"""Heads of halves never round their logits, and keep the digits of easy and of hopeless tokens."""

import math

import pytest
import torch
import torch.nn.functional as F
from compare import assert_same_bits, error, halves, leaves, modes, value_and_gradients, widened
from heads import CROSS_ENTROPY, LOG_PROBS, both_ways, head, in_strips, labels, strips_of

import gpuloss
from gpuloss import functional as G

pytestmark = both_ways


def trained_head(tokens, features, classes, dtype, device):
    """As in a language model: a few logits near 20, and targets that are drawn from the softmax."""
    weight = torch.randn(classes, features, device=device) / features**0.5
    likely = torch.randint(classes, (3, tokens), device=device)
    heights = 20 - 3 * torch.rand(3, tokens, 1, device=device)
    input = (weight[likely] * heights).sum(0) + torch.randn(tokens, features, device=device)
    input, weight = input.to(dtype), weight.to(dtype)
    drawn = torch.multinomial((input.double() @ weight.double().T).softmax(1), 1)[:, 0]
    drawn[::7] = torch.randint(classes, drawn[::7].shape, device=device)
    return [input, weight, weight.new_zeros(classes), drawn]


@halves
@modes
@pytest.mark.parametrize("features", [128, 4096, 8192])
@pytest.mark.parametrize("listed", [False, True])
def test_each_log_probability_is_within_1e_4(dtype, mode, features, listed, device):
    inputs = trained_head(64, features, 500 if device.type == "cpu" else 9001, dtype, device)
    if listed:
        inputs[3] = torch.stack([inputs[3], inputs[3].flip(0)], 1)
    with gpuloss.backend(mode):
        got = LOG_PROBS(*inputs)
    assert (got - LOG_PROBS.expected(*map(widened, inputs))).abs().max() < 1e-4


@halves
def test_every_function_takes_unrounded_logits(dtype, device):
    inputs = trained_head(64, 128, 3000, dtype, device)
    exact = [widened(x) for x in inputs]
    log_p = F.linear(*exact[:3]).log_softmax(1)
    stats = G.linear_token_stats(*inputs[:2], inputs[3])
    assert (stats.entropy + (log_p.exp() * log_p).sum(1)).abs().max() < 1e-4
    assert (stats.logsumexp - F.linear(*exact[:3]).logsumexp(1)).abs().max() < 1e-4
    assert torch.equal(stats.argmax, log_p.argmax(1))
    for reduction in ("none", "mean"):
        got = CROSS_ENTROPY(*inputs, reduction=reduction, out_dtype=torch.float32)
        assert (got - CROSS_ENTROPY.expected(*exact, reduction=reduction)).abs().max() < 1e-4
    teacher = (inputs[0].flip(0), inputs[1])
    got = G.linear_distillation_loss(*inputs[:2], *teacher, reduction="none")
    want = F.kl_div(log_p, log_p.flip(0), reduction="none", log_target=True).sum(1)
    assert (got - want).abs().max() < 1e-4


@pytest.mark.parametrize("strips", [1, 4])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_bfloat16_gradients_are_within_4e_3_for_any_upstream(strips, reduction, device):
    on_gpu = device.type == "cuda"
    tokens, features, classes = (4096, 512, 9001) if on_gpu else (256, 128, 500)
    inputs = trained_head(tokens, features, classes, torch.bfloat16, device)
    upstream = torch.randn(tokens if reduction == "none" else (), device=device)
    keywords = {"reduction": reduction, "upstream": lambda value: upstream.to(value.dtype)}
    options = {"options": strips_of(tokens // strips), "out_dtype": torch.float32}
    got = value_and_gradients(CROSS_ENTROPY, inputs, **keywords, **options)
    want = value_and_gradients(CROSS_ENTROPY.expected, list(map(widened, inputs)), **keywords)
    assert max(map(error, got, want)) < 4e-3


@in_strips
@pytest.mark.parametrize("divisor", [3, 1.99, 1 / 0.5019])
def test_an_untrained_heads_slopes_are_not_all_rounded_one_way(divisor, device):
    inputs = [*head((300,), 64, 3000, torch.bfloat16, device), labels((300,), 3000, device)]
    got = value_and_gradients(CROSS_ENTROPY, inputs, divisor=divisor)
    want = value_and_gradients(CROSS_ENTROPY.expected, list(map(widened, inputs)), divisor=divisor)
    assert max(map(error, got[1:3], want[1:3])) < 4e-3


@halves
def test_no_grad_gives_the_same_log_probabilities(dtype, device):
    """So a policy's first ratio is exactly 1."""
    inputs = trained_head(300, 128, 700, dtype, device)
    input, weight, bias, target = leaves(inputs)
    with torch.no_grad():
        bare = LOG_PROBS(*inputs)
    recorded = [LOG_PROBS(input, w, b, target) for w, b in ((weight, bias), inputs[1:3])]
    assert_same_bits(recorded, [bare, bare])


def of_logits(rows, dtype, device, classes=8):
    """A head that passes its input through, to some columns of several tiles."""
    input = torch.tensor(rows, dtype=dtype, device=device)
    weight, bias = input.new_zeros(classes, 8), input.new_full((classes,), -math.inf)
    columns = torch.arange(8, device=device) * (classes // 8)
    weight[columns], bias[columns] = torch.eye(8, dtype=dtype, device=device), 0
    return [input, weight, bias], columns


@modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("classes", [8, 1000])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_confident_token_keeps_its_digits(mode, dtype, classes, frozen, device):
    (input, weight, bias), columns = of_logits([[0] * 7 + [30]], dtype, device, classes)
    input.requires_grad_(), weight.requires_grad_(not frozen)
    with gpuloss.backend(mode):
        log_prob = LOG_PROBS(input, weight, bias, columns[7:])
    (log_prob * math.exp(30)).sum().backward()
    assert log_prob.item() == pytest.approx(-7 * math.exp(-30), rel=1e-5, abs=0)
    assert input.grad[0].tolist() == pytest.approx([-1] * 7 + [7], rel=1e-2)


@halves
@pytest.mark.parametrize("classes", [8, 1000])
@pytest.mark.parametrize("height", [10, 22, 24, 90, 200, 60000])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_hopeless_token_beside_others(dtype, classes, height, reduction, device):
    rows = [[0, height, 0, 0, 0, 0, height - 1, -height], [1, 2, 3, 4, 0, 0, 0, 0], [height] * 8]
    parts, columns = of_logits(rows, dtype, device, classes)
    inputs, keywords = [*parts, columns[[0, 2, 5]]], {"reduction": reduction}
    got = value_and_gradients(CROSS_ENTROPY, inputs, out_dtype=torch.float32, **keywords)
    want = value_and_gradients(CROSS_ENTROPY.expected, list(map(widened, inputs)), **keywords)
    torch.testing.assert_close(got[0].double(), want[0], rtol=1e-6, atol=1e-5)
    torch.testing.assert_close(got[1].double(), want[1], rtol=1e-2, atol=1e-6)
    if height < 1000:  # past that the weight's gradient leaves float16
        assert max(map(error, got[2:], want[2:])) < 6e-3


@pytest.mark.parametrize("size", [1e6, 1e12, 1e30])
def test_huge_logits(size, device):
    rows = [[size] * 8, [-size] * 8, [size, 0, 0, size, 0, 0, 0, -size]]
    parts, columns = of_logits(rows, torch.bfloat16, device, 1000)
    stats = G.linear_token_stats(*parts[:2], columns[[1, 2, 3]], linear_bias=parts[2])
    want = torch.tensor([8.0, 8, 2], device=device).log()
    torch.testing.assert_close([-stats.log_prob, stats.entropy], [want, want])
    assert stats.argmax.tolist() == [0, 0, 0]


@halves
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_row_spoils_only_itself(dtype, value, device):
    inputs = [*head((300,), classes=500, dtype=dtype, device=device), labels((300,), 500, device)]
    want = value_and_gradients(LOG_PROBS, inputs)
    inputs[0][2, 3] = value
    got, others = value_and_gradients(LOG_PROBS, inputs), torch.arange(300, device=device) != 2
    assert all(x[2].isnan().all() for x in got[:2])
    assert_same_bits([x[others] for x in got[:2]], [x[others] for x in want[:2]])


@halves
def test_the_first_nan_or_else_the_first_largest_is_the_argmax(dtype, device):
    input, weight, bias = (
        torch.zeros(size, dtype=dtype, device=device) for size in ((4, 8), (1000, 8), 1000)
    )
    target = torch.tensor([0, 300, 303, 999], device=device)
    bias[[300, 303, 800]] = 1
    assert G.linear_token_stats(input, weight, target, linear_bias=bias).argmax.eq(300).all()
    bias[[303, 999]] = math.nan
    assert G.linear_token_stats(input, weight, target, linear_bias=bias).argmax.eq(303).all()


@modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 30.0, "logit_scale": 0.5}, {"label_smoothing": 0.1}], ids=str
)
def test_return_stats(mode, dtype, reduction, skip, options, device):
    inputs = trained_head(300, 64, 500, dtype, device)
    inputs[3][::5] = -100
    mask = torch.rand(300, device=device) < 0.8
    keywords = options | {"reduction": reduction, "mask": mask, "skip_ignored": skip}
    with gpuloss.backend(mode):
        loss, accuracy, entropy = CROSS_ENTROPY(*leaves(inputs), return_stats=True, **keywords)
        torch.testing.assert_close(loss, CROSS_ENTROPY(*inputs, **keywords))
    transform = {name: options[name] for name in options if name != "label_smoothing"}
    kept, logits = mask & (inputs[3] >= 0), F.linear(*map(widened, inputs[:3]))
    stats = G.token_stats(logits[kept], inputs[3][kept], **transform)
    assert accuracy.item() == pytest.approx(
        (stats.argmax == inputs[3][kept]).double().mean().item()
    )
    assert entropy.item() == pytest.approx(stats.entropy.mean().item(), rel=1e-4)
    assert [x.requires_grad for x in (loss, accuracy, entropy)] == [True, False, False]


def test_stats_of_a_module_and_of_no_tokens(device):
    module = gpuloss.LinearCrossEntropyLoss(24, 53, device=device, return_stats=True)
    stats = module(head(device=device)[0], torch.full((37,), -100, device=device))
    assert isinstance(stats, gpuloss.LinearCrossEntropyStats)
    assert stats.accuracy == stats.entropy == 0
    with pytest.raises(ValueError, match="return_stats needs class indices"):
        module(head(device=device)[0], torch.ones(37, 53, device=device))
