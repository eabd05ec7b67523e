"""What a model's forward may do to its logits, and what its caller may do to those it returns."""

import collections
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from heads import both_ways
from language_models import (
    Outputs,
    assert_same_step,
    batch_of,
    has_no_logits,
    model_of,
    our_warnings,
    step,
)
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutput

import gpuloss
from gpuloss.integrations.transformers import patch_model

CLASSES = 11
Output = collections.namedtuple("Output", ["loss", "logits"])


class Model(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.lm_head, self.loss = torch.nn.Linear(8, CLASSES), loss
        self.bias, self.after = torch.nn.Parameter(torch.randn(CLASSES)), lambda logits: logits

    def forward(self, hidden, labels=None):
        logits = self.after(self.lm_head(hidden))
        return CausalLMOutput(self.loss(logits, labels, self.bias).sum(), logits)


def flat(logits, labels, **keywords):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.flatten(), **keywords)


def written_through_a_view(x, y, _):
    view, before = x[:, 1:], x * 2
    x[..., 3] = -5.0
    return flat(view, y[:, 1:]) + flat(before, y)


def divided_in_place(x, y, _):
    alias = x
    alias /= 3
    return flat(x, y)


def under_autocast(x, y, _):
    with torch.autocast(x.device.type, torch.bfloat16):
        return flat(x, y)


def measured_first(x, y, _):
    with torch.no_grad():
        measure = flat(x / 2, y)
    return measure + flat(x, y)


FUSED = {
    "scaled": lambda x, y, b: flat(2 * (x / 5) * 1.5, y),
    "capped": lambda x, y, b: flat(torch.tanh(x * 3 / 2).float() * 2 / 0.7, y),
    "shifted": lambda x, y, b: flat(x[..., :-1, :].contiguous(), y[:, 1:]),
    "masked": lambda x, y, b: F.cross_entropy(x[y > 2], y[y > 2]),
    "repeated": lambda x, y, b: flat(x[torch.tensor([1, 1, 0])], y[[1, 1, 0]]),
    "apart": lambda x, y, b: flat(x[torch.tensor([1, 0]), None, 2], y[[1, 0], 2]),
    "fewer classes": lambda x, y, b: flat((x + b)[:, :, :-2] + b[:9], y),
    "biased": lambda x, y, b: flat((x * 3 + b[None]).tanh(), y),
    "flattened": lambda x, y, b: F.cross_entropy(x.flatten(0, 1).to(b), y.view(-1)),
    "inferred": lambda x, y, b: F.cross_entropy(x.view((y.numel(), -1)), y.view(-1)),
    "options": lambda x, y, b: flat(
        x, y, weight=b.detach().exp(), ignore_index=1, label_smoothing=0.2
    ),
    "unreduced": lambda x, y, b: flat(x, y, reduction="none") * y.flatten(),
    "twice": lambda x, y, b: flat(x, y) + flat(x[:, 1:], y[:, :-1]),
    "other autocast": under_autocast,
}
REAL = {
    "negated": lambda x, y, b: flat(x * -1, y),
    "by a tensor": lambda x, y, b: flat(x * b[0], y),
    "from the right": lambda x, y, b: flat(b - x, y),
    "capped twice": lambda x, y, b: flat(x.tanh().tanh(), y),
    "biased after the cap": lambda x, y, b: flat(x.tanh() + b, y),
    "a bias for each token": lambda x, y, b: flat(x + b[:5, None], y),
    "later classes": lambda x, y, b: flat(x[..., 1:], y),
    "every other class": lambda x, y, b: flat(x[..., ::2], y // 2),
    "regrouped": lambda x, y, b: F.cross_entropy(x.view(5, -1), y[0]),
    "transposed": lambda x, y, b: F.cross_entropy(x.transpose(1, 2), y),
    "probabilities": lambda x, y, b: F.cross_entropy(x[0], b.softmax(0).expand(5, -1)),
    "in a list": lambda x, y, b: flat(torch.cat([x, x * 2]), y.repeat(2, 1)),
    "used after the loss": lambda x, y, b: flat(x, y) + x.logsumexp(-1).mean(),
    "unused": lambda x, y, b: b.sum(),
    "written": written_through_a_view,
    "in place": divided_in_place,
    "partly under no_grad": measured_first,
    "reshaped by keyword": lambda x, y, b: F.cross_entropy(x.reshape(shape=(10, -1)), y.view(-1)),
    "gpuloss's own": lambda x, y, b: gpuloss.functional.cross_entropy(x[0], y[0]),
}


@both_ways
@pytest.mark.parametrize("name", FUSED | REAL)
def test_the_loss_is_the_models_own(name, device):
    model = Model((FUSED | REAL)[name]).to(device)
    hidden, labels = torch.randn(2, 5, 8, device=device), torch.randint(9, (2, 5), device=device)
    with our_warnings() as messages:
        output, got = step(patch_model(copy.deepcopy(model)), hidden=hidden, labels=labels)
    unpatched, want = step(model, hidden=hidden, labels=labels)
    assert (has_no_logits(output), len(messages)) == (name in FUSED, name in REAL)
    torch.testing.assert_close([output.logits, *got], [unpatched.logits, *want])


@pytest.mark.parametrize("name", ["scaled", "biased"])
def test_the_loss_keeps_its_dtype(name, device):
    model = Model(FUSED[name]).to(device, torch.bfloat16)
    hidden = torch.randn(2, 5, 8, device=device, dtype=torch.bfloat16)
    patched, labels = patch_model(copy.deepcopy(model)), torch.randint(9, (2, 5), device=device)
    for enabled in (False, True):
        with torch.autocast(device.type, torch.bfloat16, enabled):
            got, want = (each(hidden, labels) for each in (patched, model))
        assert (got.loss.dtype, got.logits.dtype) == (want.loss.dtype, want.logits.dtype)
        assert torch.equal(got.logits, want.logits)


def both_outputs(device="cpu"):
    model, batch = model_of("Gemma2ForCausalLM", device), batch_of(device)
    models = patch_model(copy.deepcopy(model)), model
    return models, [each(**batch) for each in models]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.argmax(-1),
        lambda x: torch.stack([x, x]),
        lambda x: x.detach().cpu().numpy(),
        lambda x: x.tolist(),
        lambda x: x.clone().double().mT,
        lambda x: x.data,
        lambda x: [len(x), x.shape, x.is_contiguous(), len(repr(x)) > 100],
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.to("cpu", torch.float16).mul_(2),
    ],
)
def test_logits_on_demand(use, device):
    _, (got, want) = both_outputs(device)
    assert has_no_logits(got)
    torch.testing.assert_close(use(got.logits), use(want.logits))


def test_logits_on_demand_have_a_gradient(device):
    models, outputs = both_outputs(device)
    for output in outputs:
        logits = output.logits.double()
        with torch.no_grad():
            logits.argmax(-1)
        (output.loss + logits.square().mean()).backward()
    got, want = ([x.grad for x in each.parameters()] for each in models)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_what_wrappers_do_to_an_output_computes_nothing():
    logits = both_outputs()[1][0].logits
    with Outputs() as outputs:
        changed = logits.float().to("cpu", torch.float64)
        described = (changed.shape, changed.dtype, changed.requires_grad, changed.dim())
        assert (changed._base, changed.is_leaf, torch.is_complex(changed)) == (None, False, False)
    assert described == (logits.shape, torch.float64, True, 3)
    assert outputs.sizes() == {0}


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_logits_can_be_written_to(name):
    model, batch = model_of(name), batch_of()
    models = patch_model(copy.deepcopy(model)), model
    for each in models:
        logits = each(**batch).logits
        logits[..., 3] = 0.0
        logits.div_(2).square().mean().backward()
    got, want = ([x.grad for x in each.parameters()] for each in models)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_a_copy_is_not_changed_with_its_original():
    _, (got, want) = both_outputs()
    copied = got.logits.double()
    got.logits.detach().zero_()
    torch.testing.assert_close([copied, got.logits], [want.logits.double(), 0 * want.logits])


@pytest.mark.parametrize(
    "change",
    [
        lambda x: torch.optim.SGD([x], lr=0.1).step(),
        lambda x: torch.optim.AdamW([x], fused=True).step(),
        lambda x: x.data.mul_(1.01),
        lambda x: x.detach()[5, 5].zero_(),
        lambda x: x.untyped_storage().resize_(0),
        lambda x: setattr(x, "data", x.new_empty(0)),
    ],
)
def test_logits_of_a_weight_that_has_changed_are_refused(change):
    (model, _), (output, _) = both_outputs()
    output.loss.backward()
    change(model.lm_head.weight)
    with pytest.raises(gpuloss.UnsupportedError, match=r"patch_model .* has changed"):
        output.logits.argmax(-1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluations_logits_outlive_the_weight(mode, device):
    with mode():
        (model, _), (got, want) = both_outputs(device)
        for parameter in model.parameters():
            parameter.zero_()
    assert has_no_logits(got)
    torch.testing.assert_close([got.loss, got.logits], [want.loss, want.logits])


def test_evaluation_of_a_few_tokens_copies_no_weight():
    model, tokens = patch_model(model_of().eval()), torch.randint(9, (1, 6))
    with torch.no_grad(), our_warnings() as messages:
        assert not has_no_logits(model(input_ids=tokens, labels=tokens))
    assert not messages


def through_a_function(use):
    class Tripling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return use(x)

        @staticmethod
        def backward(ctx, gradient):
            return 3 * gradient

    return Tripling.apply


@pytest.mark.parametrize(
    "use",
    [
        through_a_function(torch.neg),
        through_a_function(torch.Tensor.clone),
        through_a_function(torch.Tensor.float),
        lambda x: checkpoint(torch.sin, x, use_reentrant=True),
        lambda x: checkpoint(torch.sin, x, use_reentrant=False),
        lambda x: gpuloss.functional.mse_loss(x, torch.ones(x.shape, device=x.device)),
    ],
)
def test_a_loss_of_the_logits_alone(use, device):
    models, outputs = both_outputs(device)
    for output in outputs:
        use(output.logits).square().mean().backward()
    got, want = ([x.grad for x in each.parameters()] for each in models)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("watch", [lambda x: x.register_hook(print), lambda x: x.retain_grad()])
def test_a_hook_that_would_miss_the_losss_gradient_is_refused(watch):
    with pytest.raises(gpuloss.UnsupportedError, match="does not pass through the logits"):
        watch(both_outputs()[1][0].logits)


def test_a_function_in_the_forward_cannot_lose_its_gradient():
    batch = {"hidden": torch.randn(2, 5, 8), "labels": torch.randint(9, (2, 5))}
    function = through_a_function(torch.neg)
    with pytest.raises(gpuloss.UnsupportedError, match=r"Give it logits\.clone"):
        patch_model(Model(lambda x, y, _: flat(function(x), y)))(**batch)
    model = Model(lambda x, y, _: flat(function(x.clone()), y))
    with our_warnings():
        assert_same_step(patch_model(copy.deepcopy(model)), model, fused=False, **batch)


def test_logits_keep_the_bias_that_was_added():
    model, arguments = Model(FUSED["biased"]), (torch.randn(2, 5, 8), torch.randint(9, (2, 5)))
    model.after = lambda logits: logits + model.bias
    with torch.no_grad():
        want, got = model(*arguments).logits, patch_model(model)(*arguments)
        model.bias.zero_()
    assert has_no_logits(got)
    torch.testing.assert_close(got.logits, want)


def test_stand_ins_leave_a_named_tuple():
    class Plain(Model):
        def forward(self, hidden, labels=None):
            return Output(*super().forward(hidden, labels).values())

    model, arguments = Plain(FUSED["scaled"]), (torch.randn(2, 5, 8), torch.randint(9, (2, 5)))
    want, got = model(*arguments), patch_model(model)(*arguments)
    assert (type(got), has_no_logits(got)) == (Output, True)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    "use", [lambda x: x.shape, lambda x: x[..., 1:], lambda x: F.softmax(x, -1), torch.argmax]
)
def test_missing_logits_name_the_patch(use):
    output = patch_model(model_of())._replicate_for_data_parallel()(**batch_of())
    with pytest.raises(gpuloss.UnsupportedError, match="under patch_model has no logits"):
        use(output.logits)
