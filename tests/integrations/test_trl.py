"""gpuloss.integrations.trl, against TRL's own functions and trainers."""

import copy

import datasets
import peft
import pytest
import torch
import transformers
import trl
from heads import both_ways, head, products
from language_models import CLASSES, model_of, our_warnings, tokenizer, trainer_settings
from torch.utils._python_dispatch import TorchDispatchMode
from trl.trainer import distillation_trainer, utils

import gpuloss
from examples import post_train
from gpuloss.integrations import trl as integration
from gpuloss.integrations.transformers import patch_model

OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def results_of(function, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    outputs = function(*leaves)
    generator = torch.Generator().manual_seed(0)
    trained = [x for x in outputs if x is not None and x.requires_grad]
    upstream = [torch.randn(x.shape, generator=generator).to(x) for x in trained]
    tracked = [x is not None and x.requires_grad for x in outputs]
    return *outputs, tracked, *torch.autograd.grad(trained, leaves, upstream)


def assert_as_trl(function, tensors):
    want = results_of(function, tensors)
    with integration.patch():
        got = results_of(function, tensors)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-5)


def log_probs(*arguments):
    return utils._ChunkedLogProbFunction.apply(*arguments)


@both_ways
@pytest.mark.parametrize("transform", [(1.0, None, 1.0), (0.7, None, 0.4), (1.3, 2.0, 1.5)])
@pytest.mark.parametrize("supported", [False, True])
@pytest.mark.parametrize("scored", [False, True])
def test_every_output_and_gradient(transform, supported, scored, device):
    tensors, targets = head(device=device), torch.randint(53, (37,), device=device)
    targets[::3] = torch.nn.functional.linear(*tensors).argmax(-1)[::3]
    support = torch.randint(53, (37, 9), device=device)  # with classes that come twice
    support[:, 2], support[::2, 5:] = targets, -1
    support[4] = torch.where(support[4] == targets[4], targets[4], -1)
    ids = (support if supported else None, support[:, 1:7] if scored else None)
    temperature, *rest = transform
    assert_as_trl(lambda *x: log_probs(*x, targets, temperature, 16, *rest, OUTPUTS, *ids), tensors)


@pytest.mark.parametrize("outputs", [(), ("entropy",), ("log_probs", "is_top1", "mean_logits")])
@pytest.mark.parametrize("tokens", [0, 37])
def test_some_outputs(outputs, tokens, device):
    tensors = head((tokens,), device=device)[:2]
    targets = torch.randint(53, (tokens,), device=device)
    assert_as_trl(lambda *x: log_probs(*x, None, targets, 1.0, 16, None, 1.0, outputs), tensors)


def test_a_confident_token_keeps_its_digits_within_its_support():
    hidden, weight, targets = torch.tensor([[20.0, 0.0]]), torch.eye(3, 2), torch.tensor([0])
    with integration.patch():
        got = log_probs(
            hidden, weight, None, targets, 1.0, 8, None, 1.0, (), torch.tensor([[0, 2]])
        )
    assert got[0].item() == pytest.approx(-2.0611536e-9, rel=1e-5)


@pytest.mark.parametrize(("trained", "count"), [(True, 3), (False, 2)])
def test_what_dpo_reads_costs_no_further_product(trained, count):
    hidden, weight, _ = head()
    hidden.requires_grad_(), weight.requires_grad_(trained)
    arguments = (None, torch.randint(53, (37,)), 1.0, 16, None, 1.0, OUTPUTS[:1] + OUTPUTS[2:])
    with integration.patch():
        assert products(lambda: log_probs(hidden, weight, *arguments)[0].sum().backward()) == count


@both_ways
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("items", [None, 50])
@pytest.mark.parametrize("share", [0.0, 0.7])
def test_distillation(beta, items, share, device):
    student, teacher = head((3, 5), device=device), head((3, 5), 16, device=device)
    teacher = [x.requires_grad_() for x in teacher]
    mask = (torch.rand(3, 5, device=device) < share).long()

    def loss(hidden, weight, bias):
        tensors = (hidden, teacher[0], weight, teacher[1], mask)
        value, entropy, count = distillation_trainer._chunked_divergence_loss(
            *tensors, beta, items, bias, teacher[2], 0.8, 1.2, 3.0, None, 1.4
        )
        return value, entropy, count

    assert_as_trl(loss, student)
    with integration.patch():
        value = loss(*(x.requires_grad_() for x in student))[0]
    assert torch.autograd.grad(value, teacher, allow_unused=True) == (None,) * 3


@pytest.mark.parametrize("kind", ["log_probs", "distillation"])
def test_a_padded_head_as_in_trl_1_21(kind, device):
    tensors, teacher = head(device=device), head((37,), 16, device=device)
    targets = torch.randint(48, (37,), device=device)

    def call(rows, hidden, weight, bias, *last):
        weight, bias = weight[:rows], bias[:rows]
        if kind == "log_probs":
            rest = (1.0, 16, None, 1.0, OUTPUTS, None, None)
            return log_probs(hidden, weight, bias, targets, *rest, *last)
        given = (hidden, teacher[0], weight, teacher[1][:rows], targets > 9, 0.5, None, bias)
        rest = (teacher[2][:rows], 1.0, 1.0, None, None, 1.0)
        return distillation_trainer._chunked_divergence_loss(*given, *rest, *last)

    want = results_of(lambda *x: call(48, *x), tensors)
    with integration.patch():
        got = results_of(lambda *x: call(None, *x, 48), tensors)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-5)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.ours += str(function).startswith("gpuloss.")
        return function(*args, **(kwargs or {}))


def words(row, start, count):
    return "".join(f" w{3 + (start + 7 * row + 3 * i) % (CLASSES - 3)}" for i in range(count))


def data_for(kind):
    prompts = [words(row, 0, 2 + row % 3) for row in range(8)]
    good, bad = ([words(row, start, 2 + row % 4) + " " for row in range(8)] for start in (50, 90))
    columns = {
        "SFT": {"completion": good},
        "DPO": {"chosen": good, "rejected": bad},
        "KTO": {"completion": good, "label": [True, False] * 4},
    }
    return datasets.Dataset.from_dict({"prompt": prompts, **columns.get(kind, {})})


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 11) for text in completions]


def trainer_of(kind, model, folder, device, lora=False, **settings):
    torch.manual_seed(1)
    other = model_of(type(model).__name__)
    given = {
        "DPO": {"ref_model": other},
        "KTO": {"ref_model": other},
        "GRPO": {"reward_funcs": reward},
        "RLOO": {"reward_funcs": reward},
        "Distillation": {"teacher_model": other},
    }.get(kind, {})
    if lora:
        given.pop("ref_model", None)
        given["peft_config"] = peft.LoraConfig(
            task_type="CAUSAL_LM", r=2, target_modules="all-linear"
        )
    if kind in ("GRPO", "RLOO", "Distillation"):
        settings |= {"max_completion_length": 5}
    if kind in ("GRPO", "RLOO"):
        settings = {"num_generations": 2, "beta": 0.0} | settings
    arguments = getattr(trl, f"{kind}Config")(
        output_dir=folder,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.05,
        **trainer_settings(device),
        **{"bf16": False} | settings,
    )
    return getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=data_for(kind), processing_class=tokenizer(), **given
    )


def metrics_of(trainer):
    trainer.train()
    return {
        f"{step} {name}": value
        for step, entry in enumerate(trainer.state.log_history[:-1])
        for name, value in entry.items()
        if "time" not in name and "second" not in name
    }


@pytest.mark.usefixtures("_in_strips")
@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        ("SFT", "Llama", {}),
        ("SFT", "Granite", {"lora": True, "loss_type": "dft"}),
        ("SFT", "Llama", {"bf16": True}),
        ("DPO", "Llama", {}),
        ("DPO", "Gemma2", {"lora": True, "use_weighting": True}),
        ("KTO", "Cohere", {}),
        ("GRPO", "Llama", {"temperature": 0.8}),
        ("GRPO", "Llama", {"lora": True, "beta": 0.1, "entropy_coef": 0.1, "top_k": 20}),
        ("RLOO", "Llama", {}),
        ("Distillation", "Gemma2", {"beta": 0.5}),
    ],
)
def test_a_trainer_logs_what_it_does_unpatched(kind, family, settings, device, tmp_path):
    model = model_of(f"{family}ForCausalLM")
    want = metrics_of(trainer_of(kind, copy.deepcopy(model), tmp_path, device, **settings))
    trainer = trainer_of(kind, model, tmp_path, device, **settings)
    with integration.patch(), Ops() as ops:
        got = metrics_of(trainer)
    assert ops.ours >= 3 * 2
    assert want["2 grad_norm"] > 0
    assert got == pytest.approx(want, rel=3e-2 if "bf16" in settings else 1e-3, abs=1e-4)


@pytest.mark.parametrize("first", ["patch", "trainer"])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "Distillation"])
def test_patch_model_says_what_to_call(kind, first, tmp_path):
    model, device = model_of(), torch.device("cpu")
    trainer = trainer_of(kind, patch_model(model) if first == "patch" else model, tmp_path, device)
    if first == "trainer":
        patch_model(trainer.model)
    with our_warnings() as messages, integration.patch(), Ops() as ops:
        trainer.train()
    assert ops.ours
    assert not messages
    with our_warnings() as messages:
        trainer.train()
    assert ["Call gpuloss.integrations.trl.patch()" in x for x in messages] == [True]


def test_handles():
    own = utils._ChunkedLogProbFunction
    first, second = integration.patch(), integration.patch()
    first.undo(), first.undo()
    assert utils._ChunkedLogProbFunction is not own
    second.undo()
    assert utils._ChunkedLogProbFunction is own
    integration.patch(), integration.patch(), integration.unpatch()
    assert (utils._ChunkedLogProbFunction, integration.is_patched()) == (own, False)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda patch: patch.delattr(utils, "_ChunkedLogProbFunction"), "it has no trl.trainer"),
        (
            lambda patch: patch.setattr(distillation_trainer, "_chunked_divergence_loss", words),
            "takes other arguments",
        ),
    ],
)
def test_a_version_that_does_not_fit_is_named(change, cause, monkeypatch):
    change(monkeypatch)
    before = dict(vars(utils))
    with pytest.raises(gpuloss.UnsupportedError, match=f"TRL {trl.__version__}: .*{cause}"):
        integration.patch()
    assert (vars(utils), integration.is_patched()) == (before, False)


def test_example_on_smollm2():
    try:
        transformers.AutoConfig.from_pretrained(post_train.MODEL)
    except OSError:
        pytest.skip("cannot download the model")
    want, got = post_train.curves(steps=1)
    assert 1 < want[0] < 7  # a trained model: chance is 10.8
    assert got == pytest.approx(want, rel=2e-2 if torch.cuda.is_available() else 1e-4)
