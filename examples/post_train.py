"""Trains SmolLM2-135M with TRL and LoRA, by SFT and then DPO, with and without the fused head.

Needs `pip install gpuloss[trl] peft`. The task is to explain a topic of Python's language
reference, and a rejected answer explains another.
"""

import argparse
import tempfile
from pydoc_data.topics import topics
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import gpuloss
import gpuloss.integrations.trl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def questions() -> Any:
    answers = [" " + " ".join(text.split("\n\n", 1)[-1].split()[:20]) for text in topics.values()]
    prompts = [f"Explain Python's {name}.\n" for name in topics]
    rejected = answers[1:] + answers[:1]
    return datasets.Dataset.from_dict({"prompt": prompts, "chosen": answers, "rejected": rejected})


def losses_of(trainer: Any) -> list[float]:
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def post_train(steps: int) -> list[float]:
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
    pairs = questions()
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {
            "output_dir": folder,
            "max_steps": steps,
            "per_device_train_batch_size": 2,
            "learning_rate": 5e-4,
            "bf16": torch.cuda.is_available(),
            "use_cpu": not torch.cuda.is_available(),
            "gradient_checkpointing": False,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        answers = pairs.remove_columns("rejected").rename_column("chosen", "completion")
        sft = trl.SFTTrainer(
            model, args=trl.SFTConfig(**settings), train_dataset=answers, peft_config=lora
        )
        losses = losses_of(sft)
        dpo = trl.DPOTrainer(sft.model, args=trl.DPOConfig(**settings), train_dataset=pairs)
        return losses + losses_of(dpo)


def curves(steps: int) -> tuple[list[float], list[float]]:
    plain = post_train(steps)
    # A CPU would otherwise compute so few logits whole.
    with gpuloss.integrations.trl.patch(), gpuloss.backend("native"):
        return plain, post_train(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10, help="of each trainer")
    steps = parser.parse_args().steps
    plain, fused = curves(steps)
    print("    step  unpatched    patched")
    for index, (first, second) in enumerate(zip(plain, fused, strict=True)):
        trainer = "SFT" if index < steps else "DPO"
        print(f"{trainer} {index % steps + 1:4}  {first:9.5f}  {second:9.5f}")
    print(f"Largest difference: {max(abs(a - b) for a, b in zip(plain, fused, strict=True)):.1e}")


if __name__ == "__main__":
    main()
