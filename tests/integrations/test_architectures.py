"""patch_model on every class of transformers that can be built tiny."""

import collections
import re
from pathlib import Path

import pytest
import torch
import transformers
from language_models import has_no_logits, our_warnings
from tiny_models import FAMILIES, batch_for, build, names_in

import gpuloss
from gpuloss.integrations.transformers import patch_model

DOCS = Path(__file__).parents[2] / "docs" / "trainers.md"


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """Some classes would ask the hub for a kernel or a configuration."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def step(model, batch):
    torch.manual_seed(1)
    model.zero_grad()
    output = model(**batch)
    output.loss.sum().backward()
    return output, {"loss": output.loss, **{name: x.grad for name, x in model.named_parameters()}}


def outcome_of(name):
    torch.manual_seed(0)
    try:
        model = build(name)
        batch = batch_for(model)
        unpatched, want = step(model, batch)
    except Exception:  # whatever transformers makes of the shrunk settings
        return "not built"
    try:
        patch_model(model)
    except gpuloss.UnsupportedError:
        return "refused"
    with our_warnings() as messages:
        step(model, batch)
        output, got = step(model, batch)
    assert len(messages) == (not has_no_logits(output)), name
    got["logits"], want["logits"] = output.logits, unpatched.logits
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4, msg=lambda why: f"{name}: {why}")
    return "warned" if messages else "fused"


@pytest.mark.parametrize("family", FAMILIES)
def test_every_class_keeps_its_loss_and_gradients(family):
    outcomes = collections.Counter(outcome_of(name) for name in names_in(family))
    built = outcomes.total() - outcomes["not built"]
    print(f"| {family} | {outcomes.total()} | {built} | {outcomes['fused']} |")
    assert built >= 0.6 * outcomes.total()
    assert outcomes["fused"] >= 0.9 * built
    docs = DOCS.read_text()
    if f"of transformers {transformers.__version__} " in docs:
        listed = re.search(rf"\| {family} \| (\d+) \| (\d+) \| (\d+) \|", docs).groups()
        assert tuple(map(int, listed)) == (outcomes.total(), built, outcomes["fused"])


def test_whisper():
    model = build("WhisperForConditionalGeneration")
    frames = 2 * model.config.max_source_positions
    batch = {"input_features": torch.randn(1, 80, frames), "labels": torch.randint(9, 99, (1, 7))}
    want = step(model, batch)[1]
    output, got = step(patch_model(model), batch)
    assert has_no_logits(output)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
