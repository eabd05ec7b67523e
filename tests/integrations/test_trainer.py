"""patch_model in transformers' Trainer."""

import copy
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from language_models import (
    CLASSES,
    Outputs,
    model_of,
    our_warnings,
    spy_on,
    trainer_settings,
    with_lora,
)
from tiny_models import build

from examples import finetune_language_model
from gpuloss.integrations.transformers import patch_model, unpatch_model

pytestmark = pytest.mark.usefixtures("_in_strips")
ROWS, LENGTH = 2, 12


def rows_of_tokens():
    tokens = torch.randint(3, 20, (64, LENGTH))
    ignored = torch.arange(LENGTH) < torch.randint(LENGTH - 1, (64, 1))
    return [
        {"input_ids": x, "labels": y, "decoder_input_ids": x}
        for x, y in zip(tokens, tokens.masked_fill(ignored, -100), strict=True)
    ]


def trainer_of(model, folder, device, kind=transformers.Trainer, given=(), **settings):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=ROWS,
        per_device_eval_batch_size=ROWS,
        gradient_accumulation_steps=3,
        max_steps=3,
        learning_rate=0.1,
        **trainer_settings(device),
        **settings,
    )
    torch.manual_seed(0)
    rows = rows_of_tokens()
    return kind(model, arguments, train_dataset=rows, eval_dataset=rows[:4], **dict(given))


def history_of(trainer):
    trainer.train()
    log = [(x["loss"], x["grad_norm"]) for x in trainer.state.log_history if "loss" in x]
    return [*(number for entry in log for number in entry), trainer.evaluate()["eval_loss"]]


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize(
    ("make", "precision"),
    [
        (lambda: model_of("Qwen2ForCausalLM"), {}),
        (lambda: model_of("Qwen2ForCausalLM"), {"bf16": True}),
        (lambda: model_of("MixtralForCausalLM"), {}),  # smoothing leaves its routers' loss out
        (lambda: with_lora(model_of(), modules_to_save=["lm_head"]), {}),
        (lambda: model_of("BertForMaskedLM"), {}),
        (lambda: build("T5ForConditionalGeneration"), {}),
    ],
    ids=["causal", "bfloat16", "experts", "lora", "masked", "encoder-decoder"],
)
def test_training_and_evaluation_hold_no_logits(make, precision, smoothing, device, tmp_path):
    model, settings = make(), {"label_smoothing_factor": smoothing, **precision}
    trainer = trainer_of(copy.deepcopy(model), tmp_path, device, **settings)
    patch_model(trainer.model)
    with our_warnings() as messages, Outputs() as outputs, spy_on("linear_cross_entropy") as fused:
        got = history_of(trainer)
    assert (fused.call_count, messages) == (3 * 3 + 2, [])
    assert not {ROWS * length * CLASSES for length in (LENGTH, LENGTH - 1)} & outputs.sizes()
    want = history_of(trainer_of(model, tmp_path, device, **settings))
    assert got == pytest.approx(want, rel=2e-2 if precision else 1e-4)


@pytest.mark.parametrize("settings", [{}, {"bf16": True}, {"label_smoothing_factor": 0.1}])
def test_compute_metrics_gets_the_logits(settings, device, tmp_path):
    model, seen = model_of("Gemma2ForCausalLM"), []
    given = {"compute_metrics": lambda result: seen.append(result.predictions) or {}}
    for each in (patch_model(copy.deepcopy(model)), model):
        trainer_of(each, tmp_path, device, given=given, **settings).evaluate()
    assert seen[0].shape == (4, LENGTH, CLASSES)
    torch.testing.assert_close(*seen)


def test_smoothing_shifts_only_where_trainer_does(device, tmp_path):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(model_of(), config)
    got, want = (
        history_of(trainer_of(each, tmp_path, device, label_smoothing_factor=0.1))
        for each in (patch_model(copy.deepcopy(model)), model)
    )
    assert got == pytest.approx(want, rel=1e-4)


def test_sequence_parallelism_does_not_smooth(device, tmp_path, monkeypatch):
    model = patch_model(model_of())
    trainer = trainer_of(model, tmp_path, device, label_smoothing_factor=0.1)
    trainer.evaluate()  # where the patch meets the trainer
    parallelism = SimpleNamespace(sp_backend="deepspeed", sp_enabled=True)
    monkeypatch.setattr(type(trainer.accelerator), "parallelism_config", parallelism)
    monkeypatch.setattr(
        "transformers.trainer.deepspeed_sp_compute_loss",
        lambda _, model, inputs, *rest: model(**inputs).loss,
    )
    tokens = torch.randint(3, 20, (ROWS, LENGTH), device=device)
    inputs = {"input_ids": tokens, "labels": tokens}
    torch.testing.assert_close(trainer.compute_loss(model.train(), inputs), model(**inputs).loss)


def test_smoothing_that_is_turned_off(device, tmp_path):
    model = model_of()
    want = trainer_of(model, tmp_path, device).evaluate()["eval_loss"]
    trainer = trainer_of(patch_model(model), tmp_path, device, label_smoothing_factor=0.1)
    assert trainer.evaluate()["eval_loss"] != pytest.approx(want)
    trainer.label_smoother = None
    assert trainer.evaluate()["eval_loss"] == pytest.approx(want)


def test_smoothing_after_unpatching(device, tmp_path):
    trainer = trainer_of(patch_model(model_of()), tmp_path, device, label_smoothing_factor=0.1)
    want = trainer.evaluate()["eval_loss"]
    unpatch_model(trainer.model)
    with spy_on("linear_cross_entropy") as fused:
        assert trainer.evaluate()["eval_loss"] == pytest.approx(want)
    assert not fused.called


def test_a_loss_of_the_trainers_own_gets_a_warning(device, tmp_path):
    given = {"compute_loss_func": lambda outputs, *_, **__: outputs.logits.square().mean()}
    with our_warnings() as messages:
        trainer_of(patch_model(model_of()), tmp_path, device, given=given).train()
    assert ["keeps the labels from the model" in x for x in messages] == [True]


class Regularising(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + outputs.logits.logsumexp(-1).square().mean()
        return (loss, outputs) if return_outputs else loss


def test_a_trainer_that_reads_the_logits(device, tmp_path):
    model = model_of()
    got, want = (
        history_of(trainer_of(each, tmp_path, device, Regularising))
        for each in (patch_model(copy.deepcopy(model)), model)
    )
    assert got == pytest.approx(want, rel=1e-4)


def test_example_on_distilgpt2():
    try:
        transformers.AutoConfig.from_pretrained(finetune_language_model.MODEL)
    except OSError:
        pytest.skip("cannot download the model")
    want, got = finetune_language_model.curves(steps=2)
    assert 2 < want[0] < 7  # a trained model: chance is 10.8
    assert got == pytest.approx(want, rel=1e-4)  # torch's float32 gradient is off by 1e-5 here
