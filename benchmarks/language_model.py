"""Times a training step of a billion-parameter model, with and without gpuloss."""

from functools import partial
from typing import Any

import torch
import transformers
from transformers.loss.loss_utils import ForCausalLMLoss

from benchmarks import timing
from gpuloss.integrations.transformers import causal_lm_loss, patch_model, unpatch_model

BATCH = (4, 2048)
# The sizes of Llama 3.2 1B.
SIZES: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "use_cache": False,
}
WAYS = ("unpatched", "causal_lm_loss", "patch_model")


def main() -> None:
    timing.require_gpu()
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**SIZES)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, BATCH)
    # Without a learning rate, every way sees the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

    def step(way: str) -> torch.Tensor:
        model.loss_function = causal_lm_loss if way == "causal_lm_loss" else ForCausalLMLoss
        (patch_model if way == "patch_model" else unpatch_model)(model)
        loss: torch.Tensor = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    steps = {way: partial(step, way) for way in WAYS}
    times = timing.microseconds(steps, loops=5)
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers "
        f"{transformers.__version__}, {model.num_parameters() / 1e9:.2f} billion parameters\n"
    )
    print("| Loss | Step, ms | Peak GiB | Value |\n| --- | --: | --: | --: |")
    for way, call in steps.items():
        peak = torch.cuda.memory_allocated() / 2**30 + timing.peak_mebibytes(call) / 2**10
        print(f"| {way} | {times[way] / 1e3:.1f} | {peak:.1f} | {call():.5f} |")


if __name__ == "__main__":
    main()
