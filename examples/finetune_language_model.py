"""Fine-tunes distilgpt2 with Trainer twice, with and without a fused head, and compares the losses.

Needs `pip install gpuloss[transformers] accelerate`. The text is Python's own language reference.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import gpuloss
from gpuloss.integrations.transformers import patch_model

MODEL = "distilbert/distilgpt2"


def loss_curve(
    model: Any, rows: Sequence[dict[str, Any]], collate: Callable[..., Any], **settings: Any
) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=4,
            learning_rate=2e-4,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **settings,
        )
        trainer = transformers.Trainer(model, arguments, collate, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def curves(steps: int) -> tuple[list[float], list[float]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")]
    # Rows differ in length, so the batches that are accumulated differ in their number of tokens.
    rows = [
        tokenizer(text, truncation=True, max_length=64) for text in paragraphs if len(text) > 80
    ]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    plain = loss_curve(model, rows, collate, max_steps=steps)

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with gpuloss.backend("native"):  # or else a CPU would compute so few logits whole
        fused = loss_curve(patch_model(model), rows, collate, max_steps=steps)
    return plain, fused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    plain, fused = curves(parser.parse_args().steps)
    print("step  unpatched    patched")
    for step, (first, second) in enumerate(zip(plain, fused, strict=True), 1):
        print(f"{step:4}  {first:9.5f}  {second:9.5f}")
    print(f"Largest difference: {max(abs(a - b) for a, b in zip(plain, fused, strict=True)):.1e}")


if __name__ == "__main__":
    main()
