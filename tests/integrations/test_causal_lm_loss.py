"""causal_lm_loss and patch_loss, which leave the head as it is."""

import pickle

import peft
import pytest
import torch
import transformers
from compare import ran_in_the_core
from language_models import CLASSES, SMALL, Outputs, batch_of, model_of, step
from transformers.loss.loss_utils import ForCausalLMLoss

import gpuloss
from gpuloss.integrations.transformers import causal_lm_loss, patch_loss, patch_model


@pytest.mark.parametrize(
    "keywords", [{}, {"num_items_in_batch": torch.tensor([40])}, {"shift": True, "other": 1}]
)
def test_causal_lm_loss(keywords, device):
    labels = batch_of(device)["labels"]
    logits = torch.randn(2, 13, CLASSES, device=device, dtype=torch.bfloat16, requires_grad=True)
    if "shift" in keywords:
        keywords = keywords | {"shift_labels": labels}
    want = ForCausalLMLoss(logits, labels, CLASSES, **keywords).reshape(())
    with Outputs() as outputs:
        got = causal_lm_loss(logits, labels, CLASSES, **keywords)
        gradient = torch.autograd.grad(got, logits)
    torch.testing.assert_close([got, gradient], [want, torch.autograd.grad(want, logits)])
    assert (logits.numel(), torch.bfloat16) in outputs.seen
    assert (logits.numel(), torch.float32) not in outputs.seen


def test_causal_lm_loss_assigned_to_a_causal_model(device):
    model, batch = model_of("PhiForCausalLM", device), batch_of(device)
    want = step(model, **batch)[1]
    model.loss_function = causal_lm_loss
    torch.testing.assert_close(step(pickle.loads(pickle.dumps(model)), **batch)[1], want)


@pytest.mark.parametrize("name", ["PhiForCausalLM", "GPT2LMHeadModel"])
@pytest.mark.parametrize("adapted", [False, True])
def test_patch_loss(name, adapted, device):
    model, batch = model_of(name, device), batch_of(device)
    if adapted:
        settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        model = peft.get_peft_model(model, settings)
    want = step(model, **batch)[1]
    assert patch_loss(model) is model
    got = step(model, **batch)[1]
    assert ran_in_the_core(got[0])
    torch.testing.assert_close(got, want)


def unshifted_model(name):
    if name != "T5Gemma2ForConditionalGeneration":
        return model_of(name)
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    encoder = {"text_config": SMALL, "vision_config": vision | {"intermediate_size": 16}}
    return getattr(transformers, name)(transformers.T5Gemma2Config(encoder=encoder, decoder=SMALL))


@pytest.mark.parametrize(
    "name", ["ModernBertForMaskedLM", "EuroBertForMaskedLM", "T5Gemma2ForConditionalGeneration"]
)
def test_a_model_that_does_not_shift_its_labels_is_refused(name):
    model, batch = unshifted_model(name), batch_of()
    with pytest.raises(gpuloss.UnsupportedError, match="its loss is ForMaskedLMLoss"):
        patch_loss(model)
    model.loss_function = causal_lm_loss
    with pytest.raises(gpuloss.UnsupportedError, match=r"a loss_function of its own\.$"):
        patch_model(model)
    with pytest.raises(gpuloss.UnsupportedError, match=f"the loss of {name} is ForMaskedLMLoss"):
        model(input_ids=batch["input_ids"], labels=batch["labels"])


def test_patch_loss_is_advised_only_where_it_works():
    hooked, own = model_of("PhiForCausalLM"), model_of("PhiForCausalLM")
    bart = model_of("BartForCausalLM", decoder_layers=1)
    for model in (hooked, bart):
        model.lm_head.register_forward_hook(print)
    with pytest.raises(gpuloss.UnsupportedError, match="patch_loss needs no fusion"):
        patch_model(hooked)
    own.loss_function = lambda *_, **__: None
    for model, cause in [
        (bart, "does not call loss_function"),
        (torch.nn.Linear(1, 1), "does not call loss_function"),
        (own, "a loss_function of its own"),
    ]:
        with pytest.raises(gpuloss.UnsupportedError, match=cause):
            patch_loss(model)
        with pytest.raises(gpuloss.UnsupportedError) as refusal:
            patch_model(model)
        assert "patch_loss" not in str(refusal.value)
