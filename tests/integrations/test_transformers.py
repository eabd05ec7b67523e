"""gpuloss.integrations.transformers, on small models with random weights."""

import copy
import inspect
import pickle
import subprocess
import sys

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module
from compare import error, ran_in_the_core
from heads import both_ways
from ranks import spawn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.loss.loss_utils import ForCausalLMLoss

import gpuloss
from examples import finetune_language_model
from gpuloss._runtime.heads import dispatch
from gpuloss.integrations.transformers import causal_lm_loss, patch_loss, patch_model, unpatch_model
from gpuloss.integrations.transformers._logits import PendingLogits
from gpuloss.integrations.transformers._support import ARCHITECTURES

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
QWEN_EXPERTS = {
    "num_experts": 4,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
SETTINGS = {
    "Gemma2": {"final_logit_softcapping": 2.0},
    "Gemma3": {"final_logit_softcapping": 1.5},
    "Granite": {"logits_scaling": 4.0},
    "GraniteMoe": {"logits_scaling": 3.0, "num_local_experts": 4},
    "Mixtral": {"num_local_experts": 4, **EXPERTS},
    "Qwen2Moe": QWEN_EXPERTS | EXPERTS,
    "Qwen3Moe": QWEN_EXPERTS | EXPERTS,
    "Cohere": {"logit_scale": 0.3},
    "Cohere2": {"logit_scale": 0.4},
    "GPT2LMHeadModel": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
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


def assert_same_step(patched, model, **batch):
    (output, got), (_, want) = step(patched, **batch), step(model, **batch)
    assert output.logits is None
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@both_ways
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_patched_model_trains_and_infers_alike(name, device):
    model, batch = model_of(name, device), batch_of(device)
    patched = patch_model(copy.deepcopy(model))
    assert_same_step(patched, model, **batch)
    assert_same_step(patched, model, **batch, num_items_in_batch=torch.tensor(50))
    assert patched.state_dict().keys() == model.state_dict().keys()
    unlabelled = {name: value for name, value in batch.items() if name != "labels"}
    assert torch.equal(patched(**unlabelled).logits, model(**unlabelled).logits)
    got, want = patched.eval()(**batch), model.eval()(**batch)
    assert torch.equal(got.logits, want.logits) & torch.equal(got.loss, want.loss)
    for each in (patched, model):
        each.config.output_router_logits = False
    texts = [
        each.generate(batch["input_ids"], max_new_tokens=3, do_sample=False)
        for each in (patched, model)
    ]
    assert torch.equal(*texts)


@pytest.mark.parametrize("skip", [False, True])
def test_other_ways_to_call(skip, device):
    model, batch = model_of(device=device, tie_word_embeddings=True), batch_of(device)
    patched = patch_model(copy.deepcopy(model), skip_ignored=skip)
    assert_same_step(
        patched, model, **batch, shift_labels=batch["labels"].flip(1), num_items_in_batch=7
    )
    assert_same_step(
        patched,
        model,
        input_ids=batch["input_ids"],
        labels=batch["labels"][:, -4:],
        logits_to_keep=4,
    )
    assert_same_step(
        patched, model, input_ids=batch["input_ids"], labels=batch["input_ids"] % 3, ignore_index=1
    )
    loss, logits, *_ = patched(
        batch["input_ids"], None, None, None, None, batch["labels"], return_dict=False
    )
    assert logits is None
    torch.testing.assert_close(loss, model(**batch).loss)
    assert inspect.signature(patched.forward) == inspect.signature(model.forward)
    for each in (patched, model):
        each.gradient_checkpointing_enable()
    assert_same_step(patched, model, **batch)


def test_autocast(device):
    model, batch = model_of("Gemma2ForCausalLM", device), batch_of(device)
    patched, (_, want) = patch_model(copy.deepcopy(model)), step(model, **batch)
    for each in (patched, model):
        each.forward = torch.autocast(device.type, torch.bfloat16)(each.forward)
    (_, got), (_, eager) = step(patched, **batch), step(model, **batch)
    got, eager, want = (torch.cat([x.flatten() for x in each]) for each in (got, eager, want))
    assert error(got, want) <= 2 * error(eager, want)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Gemma2ForCausalLM"])
def test_compiled_model(name, device):
    torch.compiler.reset()
    model, batch = model_of(name, device), batch_of(device)
    compiled = torch.compile(patch_model(copy.deepcopy(model)), backend="aot_eager", fullgraph=True)
    assert_same_step(compiled, model, **batch)
    assert_same_step(compiled, model, **batch)


def test_copies_and_files(tmp_path):
    model, batch = model_of(), batch_of()
    patched = patch_model(patch_model(copy.deepcopy(model)))
    assert_same_step(copy.deepcopy(patched), model, **batch)
    assert all(parameter.grad is None for parameter in patched.parameters())
    patched.save_pretrained(tmp_path)
    stored = [
        pickle.loads(pickle.dumps(patched)),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
    ]
    for same in (*stored, unpatch_model(patched)):
        torch.testing.assert_close(same.train()(**batch).logits, model(**batch).logits)
    assert "forward" not in vars(patched)


def test_lora_beside_the_head_and_a_device_map(device):
    config = peft.LoraConfig(
        target_modules=["q_proj"], task_type="CAUSAL_LM", init_lora_weights=False
    )
    model, batch = peft.get_peft_model(model_of(device=device), config), batch_of(device)
    patched = copy.deepcopy(model)
    for module in (patched.get_base_model(), patched.lm_head):
        add_hook_to_module(
            module, AlignDevicesHook(device, io_same_device=module is not patched.lm_head)
        )
    assert_same_step(patch_model(patched), model, **batch)


@pytest.mark.parametrize("first", ["patch", "prepare"])
def test_accelerates_wrapper_survives(first):
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    try:
        model, batch, seen = model_of(), batch_of(), []
        model.model.layers[0].mlp.register_forward_hook(lambda *call: seen.append(call[2].dtype))
        model = accelerator.prepare(patch_model(model) if first == "patch" else model)
        for change, is_fused in ((patch_model, True), (unpatch_model, False), (patch_model, True)):
            assert (change(model)(**batch).logits is None) == is_fused
        assert seen == [torch.bfloat16] * 3
        assert accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**batch).loss.isfinite()
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_wrappers_and_replicas():
    model, batch = model_of(), batch_of()
    compiled = torch.compile(model, backend="eager")
    patch_model(compiled)
    replica = model._replicate_for_data_parallel()
    replica.lm_head = torch.nn.Linear(32, CLASSES, bias=False)
    output = replica(**batch)
    output.loss.backward()
    assert (output.logits, model.lm_head.weight.grad) == (None, None)
    assert replica.lm_head.weight.grad is not None
    unpatch_model(compiled)
    assert model(**batch).logits is not None


class Halving(ModelHook):
    def post_forward(self, module, output):
        return output / 2


def test_refuses_a_global_hook_and_an_adapter_that_reads_the_logits():
    hook = torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
    with hook, pytest.raises(gpuloss.UnsupportedError, match="has a hook"):
        patch_model(model_of())
    config = peft.CPTConfig(
        task_type="CAUSAL_LM", cpt_token_ids=[3], cpt_mask=[1], cpt_tokens_type_mask=[1]
    )
    with pytest.raises(gpuloss.UnsupportedError, match="its own loss"):
        patch_model(peft.get_peft_model(model_of(), config))


def with_lora_head(model):
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))


def with_trained_copy_of_head(model):
    peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_lora_head, "lm_head is a peft.tuners.lora"),
        (with_trained_copy_of_head, "ModulesToSaveWrapper"),
        (lambda model: model.lm_head.register_forward_hook(lambda *x: x[2] * 2), "has a hook"),
        (lambda model: add_hook_to_module(model.lm_head, Halving()), "has a hook"),
        (lambda model: setattr(model.lm_head, "forward", torch.sin), "has been replaced"),
        (lambda model: setattr(model, "loss_function", print), "loss_function of its own"),
    ],
)
def test_refuses_before_and_after_patching(change, message):
    before, after = model_of(), patch_model(model_of())
    change(before), change(after)
    with pytest.raises(gpuloss.UnsupportedError, match=message):
        patch_model(before)
    assert "forward" not in vars(before)
    with pytest.raises(gpuloss.UnsupportedError, match=message):
        after(**batch_of())


def test_refuses_an_unknown_forward():
    class LlamaForCausalLM(transformers.LlamaForCausalLM):
        def forward(self, labels=None):
            return labels

    for model in (
        model_of("PhiForCausalLM"),
        LlamaForCausalLM(model_of().config),
        model_of().model,
    ):
        with pytest.raises(gpuloss.UnsupportedError, match="its forward is not that of Llama"):
            patch_model(model)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x[..., 1:],
        lambda x: x.view(-1),
        torch.sigmoid,
        lambda x: x * -1,
        lambda x: x.tanh().tanh(),
    ],
)
def test_refuses_any_other_use_of_the_logits(use):
    with pytest.raises(gpuloss.UnsupportedError, match="to the logits"):
        use(PendingLogits(torch.ones(2)))


def test_an_error_leaves_the_model_whole():
    model, batch = patch_model(model_of()), batch_of()
    with pytest.raises(ValueError, match=r"labels have shape \[2, 4\]"):
        model(input_ids=batch["input_ids"], labels=batch["labels"][:, :4])
    assert model(input_ids=batch["input_ids"]).logits.shape == (2, 13, CLASSES)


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
    with pytest.raises(gpuloss.UnsupportedError) as refusal:
        patch_model(model)
    assert "patch_loss" not in str(refusal.value)
    model.loss_function = causal_lm_loss
    with pytest.raises(gpuloss.UnsupportedError, match=f"the loss of {name} is ForMaskedLMLoss"):
        model(input_ids=batch["input_ids"], labels=batch["labels"])


def test_patch_loss_is_advised_only_where_it_works():
    with pytest.raises(gpuloss.UnsupportedError, match="patch_loss needs no fusion"):
        patch_model(model_of("PhiForCausalLM"))
    own = model_of("PhiForCausalLM")
    own.loss_function = lambda *_, **__: None
    for model, cause in [
        (model_of("BartForCausalLM", decoder_layers=1), "does not call loss_function"),
        (torch.nn.Linear(1, 1), "does not call loss_function"),
        (own, "a loss_function of its own"),
    ]:
        with pytest.raises(gpuloss.UnsupportedError, match=cause):
            patch_loss(model)
        with pytest.raises(gpuloss.UnsupportedError) as refusal:
            patch_model(model)
        assert "patch_loss" not in str(refusal.value)


def test_importing_needs_no_transformers():
    code = "import sys, gpuloss.integrations.transformers; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def check_parallel(wrap, device, **settings):
    model, size = model_of("GraniteForCausalLM", device, **settings), dist.get_world_size()
    batches = [batch_of(device) for _ in range(size)]
    parallel = wrap(copy.deepcopy(model))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, parallel)]
    for _ in range(2):
        for batch in batches:
            (model(**batch).loss / size).backward()
        output = parallel(**batches[dist.get_rank()])
        assert output.logits is None
        output.loss.backward()
        for ours, theirs in zip(parallel.parameters(), model.parameters(), strict=True):
            whole = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
            torch.testing.assert_close(whole, theirs.grad, rtol=1e-4, atol=1e-5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def work(device):
    torch.manual_seed(0)
    dispatch._MOST_WHOLE_CUDA_LOGITS = -1
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    def sharded(model, *parts):
        for module in (*model.model.layers, *parts, model):
            fully_shard(module, mesh=mesh)
        return model

    with gpuloss.backend("native"):
        for tied in (False, True):
            check_parallel(
                lambda m: torch.nn.parallel.DistributedDataParallel(patch_model(m)),
                device,
                tie_word_embeddings=tied,
            )
            check_parallel(lambda m: sharded(patch_model(m)), device, tie_word_embeddings=tied)
        check_parallel(lambda m: patch_model(sharded(m, m.lm_head)), device)
        check_parallel(lambda m: sharded(patch_model(m), [m.model.norm, m.lm_head]), device)


@pytest.mark.parametrize(
    ("size", "backend", "place"),
    [(2, "gloo", "cpu"), pytest.param(1, "nccl", "cuda", marks=pytest.mark.cuda)],
)
def test_ddp_and_fsdp2(size, backend, place, tmp_path):
    spawn(work, size, backend, place, tmp_path)


@pytest.mark.parametrize("precision", [{}, {"bf16": True}])
def test_trainer_with_accumulation(precision, device):
    model = model_of("Qwen2ForCausalLM")
    tokens = torch.randint(3, 20, (64, 12))
    ignored = torch.arange(12) < torch.randint(11, (64, 1))
    rows = [
        {"input_ids": x, "labels": y}
        for x, y in zip(tokens, tokens.masked_fill(ignored, -100), strict=True)
    ]
    settings = {"max_steps": 6, "use_cpu": device.type == "cpu", **precision}
    got, want = (
        finetune_language_model.loss_curve(
            each, rows, transformers.default_data_collator, **settings
        )
        for each in (patch_model(copy.deepcopy(model)), model)
    )
    assert len(got) == 6
    assert got == pytest.approx(want, rel=2e-3 if precision else 1e-5)


def test_example_on_distilgpt2():
    try:
        transformers.AutoConfig.from_pretrained(finetune_language_model.MODEL)
    except OSError:
        pytest.skip("cannot download the model")
    want, got = finetune_language_model.curves(steps=2)
    assert 2 < want[0] < 7  # a trained model: chance is 10.8
    assert got == pytest.approx(want, rel=1e-4)  # torch's float32 gradient is off by 1e-5 here
