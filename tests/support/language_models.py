"""Small models of transformers with random weights, and their steps."""

import contextlib
import warnings
from unittest import mock

import peft
import tokenizers
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from gpuloss import functional
from gpuloss.integrations.transformers._outputs import LazyLogits, MissingLogits

CLASSES = 211
SMALL = {
    "vocab_size": CLASSES,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
SETTINGS = {
    "Gemma2": {"final_logit_softcapping": 2.0},
    "Granite": {"logits_scaling": 4.0},
    "Mixtral": {"num_local_experts": 4, **EXPERTS},
    "Cohere": {"logit_scale": 0.3},
    "GPT2LMHeadModel": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "BertForMaskedLM": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


def model_of(name="LlamaForCausalLM", device="cpu", **settings):
    kind = getattr(transformers, name)
    settings = SMALL | SETTINGS.get(name.removesuffix("ForCausalLM"), {}) | settings
    if name.endswith("ForConditionalGeneration"):
        vision = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        }
        settings = {"text_config": settings, "vision_config": vision}
    return kind(kind.config_class(**settings)).to(device).train()


def batch_of(device="cpu"):
    tokens = torch.randint(3, CLASSES, (2, 13), device=device)
    labels = tokens.clone()
    labels[0, :5] = -100
    return {"input_ids": tokens, "token_type_ids": torch.zeros_like(tokens), "labels": labels}


def step(model, **batch):
    model.zero_grad()
    output = model(**batch)
    output.loss.backward()
    return output, [
        output.loss,
        *(p.grad.clone() for p in model.parameters() if p.grad is not None),
    ]


def has_no_logits(output):
    return isinstance(output.logits, LazyLogits | MissingLogits)


def assert_same_step(patched, model, fused=True, **batch):
    results = []
    for each in (patched, model):
        torch.manual_seed(1)  # for dropout
        results.append(step(each, **batch))
    (output, got), (_, want) = results
    assert has_no_logits(output) == fused
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def with_lora(model, **settings):
    usual = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**(usual | {"r": 3} | settings)))


@contextlib.contextmanager
def our_warnings():
    """A list, which is filled as the block ends."""
    messages = []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield messages
    messages += [str(x.message) for x in seen if "patch_model" in str(x.message)]


def spy_on(name):
    return mock.patch.object(functional, name, wraps=getattr(functional, name))


class Outputs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in result if isinstance(result, list | tuple) else [result]:
            if isinstance(x, torch.Tensor):
                self.seen.add((x.numel(), x.dtype))
        return result

    def sizes(self):
        return {size for size, _ in self.seen}


def trainer_settings(device):
    """Every step is logged, and nothing is saved."""
    return {
        "optim": "sgd",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "use_cpu": device.type == "cpu",
    }


def tokenizer():
    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, CLASSES))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w3")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
