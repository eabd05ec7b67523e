"""Errors against float64 of a real model's head in bfloat16, on Python's language reference."""

from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuloss
from benchmarks import timing

MODEL, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", (4, 512)
LogProbs = Callable[[Tensor, Tensor, Tensor], Tensor]


def real_head() -> tuple[Tensor, Tensor, Tensor]:
    """The hidden states, the weight and the next tokens."""
    import transformers

    text = " ".join(" ".join(topics.values()).split()[:4000])
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    tokens = tokens[0, : BATCH[0] * (BATCH[1] + 1)].view(BATCH[0], -1)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        hidden = model.model(tokens[:, :-1]).last_hidden_state.flatten(0, 1)
    return hidden.bfloat16(), model.lm_head.weight.detach().bfloat16(), tokens[:, 1:].flatten()


def _eager(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logits = F.linear(hidden, weight)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return -F.cross_entropy(wide, target, reduction="none")


def _results(function: LogProbs, hidden: Tensor, weight: Tensor, target: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in (hidden, weight)]
    log_probs = function(leaves[0], leaves[1], target)
    upstream = torch.randn(len(target), generator=torch.Generator().manual_seed(0)).to(log_probs)
    return [log_probs.detach(), *torch.autograd.grad(log_probs, leaves, upstream)]


def compare(hidden: Tensor, weight: Tensor, target: Tensor) -> None:
    exact = _results(_eager, hidden.double(), weight.double(), target)
    print("| | Worst log-probability | Input's gradient | Weight's gradient |")
    print("| --- | --: | --: | --: |")
    for name, function in (("gpuloss", gpuloss.functional.linear_log_probs), ("eager", _eager)):
        got = _results(function, hidden, weight, target)
        errors = [(got[0] - exact[0]).abs().max()]
        errors += [(a - b).norm() / b.norm() for a, b in zip(got[1:], exact[1:], strict=True)]
        print(f"| {name} | {' | '.join(f'{error:.1e}' for error in errors)} |")


def main() -> None:
    timing.require_gpu()
    compare(*(x.cuda() for x in real_head()))


if __name__ == "__main__":
    main()
