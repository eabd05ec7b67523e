"""Times whole steps of TRL's SFT and DPO trainers, with and without gpuloss and Liger."""

import argparse
import gc
import importlib.util
import statistics
import tempfile
import time
from typing import Any

import torch
import transformers

from benchmarks import language_model, timing
from gpuloss.integrations import trl as integration

LENGTH, PROMPT = 2048, 256
WARMING = 2  # steps of each way
MODELS: dict[str, dict[str, Any]] = {
    "Qwen 0.5B": language_model.SIZES
    | {
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
    },
    "Llama 1B": language_model.SIZES | {"model_type": "llama"},
}
WORDS = [f"w{index}" for index in range(5000)]


class Alternating(transformers.TrainerCallback):
    """Odd steps have the patch, so a drifting machine affects both ways alike."""

    def __init__(self) -> None:
        self.steps: list[tuple[float, int]] = []
        self.start = 0.0

    def on_step_begin(self, *_arguments: Any, **_keywords: Any) -> None:
        if len(self.steps) % 2:
            integration.patch()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        self.start = time.perf_counter()

    def on_step_end(self, *_arguments: Any, **_keywords: Any) -> None:
        torch.cuda.synchronize()
        self.steps.append((time.perf_counter() - self.start, torch.cuda.max_memory_allocated()))
        integration.unpatch()

    def cells(self) -> list[str]:
        ways = [zip(*self.steps[2 * WARMING + way :: 2], strict=True) for way in (0, 1)]
        return [f"{1e3 * statistics.median(x):.0f}, {max(peaks) / 2**30:.1f}" for x, peaks in ways]


def _tokenizer() -> Any:
    import tokenizers

    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>"
    )


def _texts(count: int, length: int) -> list[str]:
    rows = torch.randint(len(WORDS), (count, length)).tolist()
    return ["".join(f"{WORDS[index]} " for index in row) for row in rows]


def _model(name: str) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**MODELS[name])
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _measure(kind: str, name: str, with_liger: bool, rows: int, steps: int) -> list[str]:
    import datasets
    import trl

    answers = ("completion",) if kind == "SFT" else ("chosen", "rejected")
    lengths = {"prompt": PROMPT, **dict.fromkeys(answers, LENGTH - PROMPT - 1)}
    columns = {column: _texts(2 * rows, length) for column, length in lengths.items()}
    timer = Alternating()
    with tempfile.TemporaryDirectory() as folder:
        arguments = getattr(trl, f"{kind}Config")(
            output_dir=folder,
            max_steps=2 * (WARMING + steps),
            max_length=LENGTH,
            per_device_train_batch_size=rows // len(answers),
            use_liger_kernel=with_liger,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        trainer = getattr(trl, f"{kind}Trainer")(
            _model(name),
            args=arguments,
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=_tokenizer(),
            callbacks=[timer],
            **({"ref_model": _model(name)} if kind == "DPO" else {}),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return timer.cells()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trainers", description=__doc__)
    parser.add_argument("--rows", type=int, default=4, help="a pair of DPO counts as two")
    parser.add_argument("--steps", type=int, default=5, help="that are timed, of each way")
    options = parser.parse_args()
    timing.require_gpu()
    versions = [f"{x} {importlib.import_module(x).__version__}" for x in ("transformers", "trl")]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {', '.join(versions)}\n")
    rows: dict[tuple[str, str], list[str]] = {(x, y): [] for x in ("SFT", "DPO") for y in MODELS}
    # Liger comes last, since it replaces functions of transformers for good.
    for with_liger in (False, True) if importlib.util.find_spec("liger_kernel") else (False,):
        for (kind, name), cells in rows.items():
            gc.collect()
            cells += _measure(kind, name, with_liger, options.rows, options.steps)
            print(f"{kind}, {name}: {'; '.join(cells)}", flush=True)
    print("\n| Step in ms, peak in GiB | TRL | With gpuloss | With Liger | With both |")
    print("| --- | --: | --: | --: | --: |")
    for (kind, name), cells in rows.items():
        print(f"| {kind}, {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
