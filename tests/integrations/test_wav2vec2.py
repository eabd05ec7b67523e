"""transformers' speech models call torch's CTC, which `patch` reaches."""

import copy

import pytest
import torch
from compare import error, ran_in_the_core
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

import gpuloss


def fine_tuning_step(model, batch):
    loss = model(**batch).loss
    loss.backward()
    gradients = torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    return loss, gradients, model(**batch).loss


@pytest.mark.parametrize("mode", ["native", "auto"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_fine_tuning_step_matches_the_unpatched_one(reduction, mode, device):
    dropouts = ("hidden", "activation", "attention", "final")
    config = Wav2Vec2Config(
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        conv_dim=(16,) * 7,
        num_conv_pos_embeddings=8,
        layerdrop=0.0,
        apply_spec_augment=False,
        ctc_loss_reduction=reduction,
        ctc_zero_infinity=True,
        **{f"{name}_dropout": 0.0 for name in dropouts},
    )
    model = Wav2Vec2ForCTC(config).to(device)
    model.freeze_feature_encoder()
    samples = torch.tensor([[16000], [12000], [2000]])  # the last is too short for its text
    letters = torch.tensor([[14], [3], [9]])
    batch = {
        "input_values": torch.randn(3, 16000),
        "attention_mask": (torch.arange(16000) < samples).long(),
        "labels": torch.where(torch.arange(14) < letters, torch.randint(1, 32, (3, 14)), -100),
    }
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    with torch.backends.cudnn.flags(enabled=False):  # whose convolutions may round to TF32
        want = fine_tuning_step(copy.deepcopy(model), batch)
        with gpuloss.patch(), gpuloss.backend(mode):
            got = fine_tuning_step(model, batch)
    assert ran_in_the_core(got[0])
    assert got[2] < got[0]
    assert all(error(own, theirs) < 1e-4 for own, theirs in zip(got, want, strict=True))
