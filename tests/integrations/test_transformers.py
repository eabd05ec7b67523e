"""patch_model, on small models with random weights."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module
from compare import error
from heads import both_ways
from language_models import (
    CLASSES,
    Outputs,
    assert_same_step,
    batch_of,
    has_no_logits,
    model_of,
    our_warnings,
    spy_on,
    step,
    with_lora,
)

import gpuloss
from gpuloss.integrations.transformers import patch_loss, patch_model, unpatch_model

FAMILIES = ("Llama", "Gemma2", "Granite", "Mixtral", "Cohere", "Phi")
MODELS = [
    *(f"{x}ForCausalLM" for x in FAMILIES),
    "Gemma3ForConditionalGeneration",
    "GPT2LMHeadModel",
]


@both_ways
@pytest.mark.parametrize("name", MODELS)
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
    assert type(logits) is not torch.Tensor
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
    with torch.no_grad():
        torch.testing.assert_close(compiled.eval()(**batch).logits, model(**batch).logits)


def test_compiled_model_with_a_graph_break():
    torch.compiler.reset()
    model, batch = model_of("Gemma2ForCausalLM"), batch_of()
    model.model.layers[0].register_forward_hook(torch.compiler.disable(lambda *_: None))
    compiled = torch.compile(patch_model(copy.deepcopy(model)), backend="eager")
    assert_same_step(compiled, model, **batch)


def test_under_torch_func():
    model, batch = model_of(), batch_of()
    patched, (_, want) = patch_model(copy.deepcopy(model)), step(model, **batch)
    find = torch.func.grad(lambda x: torch.func.functional_call(patched, x, (), batch).loss)
    with gpuloss.backend("auto"), spy_on("linear_cross_entropy") as fused:
        got = find(dict(patched.named_parameters()))
    assert fused.called
    torch.testing.assert_close(list(got.values()), want[1:], rtol=1e-4, atol=1e-5)


def test_a_compiled_model_that_cannot_be_fused_says_so():
    torch.compiler.reset()
    model, batch = model_of("BertForMaskedLM"), batch_of()
    compiled = torch.compile(patch_model(copy.deepcopy(model)), backend="eager", fullgraph=True)
    with our_warnings() as messages:
        for _ in range(2):
            assert_same_step(compiled, model, fused=False, **batch)
    assert ["torch.compile hides" in message for message in messages] == [True]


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
    assert not {"forward", "train"} & set(vars(patched))
    assert b"gpuloss." not in pickle.dumps(patch_model(patched))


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


@pytest.fixture
def accelerator():
    """Its state is global, and every Trainer leaves one behind."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("first", ["patch", "prepare"])
def test_accelerates_wrapper_survives(first, accelerator):
    model, batch, seen = model_of(), batch_of(), []
    model.model.layers[0].mlp.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    model = accelerator.prepare(patch_model(model) if first == "patch" else model)
    for change, is_fused in ((patch_model, True), (unpatch_model, False), (patch_model, True)):
        assert has_no_logits(change(model)(**batch)) == is_fused
    assert seen == [torch.bfloat16] * 3
    assert has_no_logits(accelerator.unwrap_model(model, keep_fp32_wrapper=False).train()(**batch))


def test_wrappers_and_replicas():
    model, batch = model_of(), batch_of()
    compiled = torch.compile(model, backend="eager")
    patch_model(compiled)
    replica = model._replicate_for_data_parallel()
    replica.lm_head = torch.nn.Linear(32, CLASSES, bias=False)
    output = replica(**batch)
    output.loss.backward()
    assert has_no_logits(output)
    assert model.lm_head.weight.grad is None
    assert replica.lm_head.weight.grad is not None
    unpatch_model(compiled)
    assert not has_no_logits(model(**batch))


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


def replace_forward(head):
    head.forward = lambda x: F.linear(x, head.weight) / 2


def with_own_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: with_lora(m, target_modules=["lm_head"], use_dora=True), "such as DoRA"),
        (lambda m: m.lm_head.register_forward_hook(lambda *x: x[2] * 2), "lm_head has a hook"),
        (lambda m: add_hook_to_module(m.lm_head, Halving()), "lm_head has a hook"),
        (lambda m: replace_forward(m.lm_head), "has been replaced"),
        (lambda m: setattr(m, "lm_head", torch.nn.Sequential(m.lm_head)), "is a torch.nn.modules"),
        (with_own_loss, "loss_function of its own"),
    ],
)
def test_refuses_at_the_patch_and_warns_once_after_it(change, message):
    model = model_of()
    patched, batch = patch_model(copy.deepcopy(model)), batch_of()
    for each in (model, patched):
        torch.manual_seed(0)
        change(each)
    with pytest.raises(gpuloss.UnsupportedError, match=message):
        patch_model(model)
    assert "forward" not in vars(model)
    with our_warnings() as messages:
        for _ in range(2):
            assert_same_step(patched, model, fused=False, **batch)
    assert [message in x for x in messages] == [True]


def test_refuses_a_torchao_head_but_not_the_rest_quantised():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, batch = model_of(), batch_of()
    quantize_(model.model, Int8WeightOnlyConfig())
    with torch.no_grad():
        want, output = model(**batch).loss, patch_model(model)(**batch)
    assert has_no_logits(output)
    torch.testing.assert_close(output.loss, want)
    quantize_(model, Int8WeightOnlyConfig(), lambda _, name: name == "lm_head")
    with pytest.raises(gpuloss.UnsupportedError, match=r"lm_head has a weight of type torchao\."):
        patch_model(model)


def test_refuses_a_model_without_a_head():
    for model in (model_of().model, model_of("LlamaForSequenceClassification"), torch.nn.ReLU()):
        with pytest.raises(gpuloss.UnsupportedError, match="finds no head"):
            patch_model(model)


def test_refuses_a_head_inside_a_module_with_a_hook():
    model = model_of("BertForMaskedLM")
    model.cls.register_forward_hook(print)
    with pytest.raises(gpuloss.UnsupportedError, match="inside a BertOnlyMLMHead that has a hook"):
        patch_model(model)


LORA_HEAD = {"target_modules": ["q_proj", "lm_head"], "lora_alpha": 2, "lora_dropout": 0.3}


@both_ways
@pytest.mark.parametrize("first", ["patch", "adapt"])
@pytest.mark.parametrize(
    "settings",
    [{"modules_to_save": ["embed_tokens", "lm_head"]}, LORA_HEAD, LORA_HEAD | {"lora_bias": True}],
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`", "ignore:Setting `save_embedding_layers`")
def test_peft_on_the_head(settings, first, device):
    base, batch = model_of("PhiForCausalLM", device), batch_of(device)
    models = []
    for each in (
        patch_model(copy.deepcopy(base)) if first == "patch" else copy.deepcopy(base),
        base,
    ):
        torch.manual_seed(0)
        models.append(with_lora(each, **settings))
        with torch.no_grad():  # or a trained copy would equal its original
            for parameter in models[-1].parameters():
                parameter += parameter.requires_grad * torch.randn_like(parameter) / 10
    patched, model = patch_model(models[0]) if first == "adapt" else models[0], models[1]
    assert_same_step(patched, model, **batch)
    with torch.no_grad():
        outputs = [each.eval()(**batch) for each in models]
        with patched.disable_adapter(), model.disable_adapter():
            outputs += [each(**batch) for each in models]
    assert [has_no_logits(x) for x in outputs] == [True, False, True, False]
    results = [(x.loss, x.logits) for x in outputs]
    torch.testing.assert_close(results[::2], results[1::2], rtol=1e-4, atol=1e-5)


def test_several_and_merged_adapters_on_the_head():
    model, batch = with_lora(model_of(), **LORA_HEAD), batch_of()
    model.add_adapter("other", peft.LoraConfig(r=8, init_lora_weights=False, **LORA_HEAD))
    model.base_model.set_adapter(["default", "other"])
    patched = patch_model(copy.deepcopy(model))
    assert_same_step(patched, model, **batch)
    for each in (patched, model):
        each.merge_adapter()
        each.lm_head.base_layer.requires_grad_()
    assert_same_step(patched, model, **batch)


def test_lora_on_a_bfloat16_head(device):
    exact, batch = with_lora(model_of(device=device), target_modules=["lm_head"]), batch_of(device)
    model = copy.deepcopy(exact)
    for parameter in model.parameters():  # PEFT keeps adapters in float32
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    steps = [step(each, **batch) for each in (patch_model(copy.deepcopy(model)), model, exact)]
    assert has_no_logits(steps[0][0])
    for got, eager, want in list(zip(*(x[1] for x in steps), strict=True))[1:]:
        assert error(got, want) <= 2 * error(eager, want)


@pytest.mark.usefixtures("_in_strips")
def test_both_patches_and_torchs_functions_patched():
    for name in ("LlamaForCausalLM", "BertForMaskedLM"):
        model, batch = model_of(name), batch_of()
        patched = patch_model(copy.deepcopy(model))
        if "Causal" in name:
            patch_loss(patched)
        with gpuloss.patch(), Outputs() as outputs:
            output, got = step(patched, **batch)
        assert has_no_logits(output)
        assert batch["labels"].numel() * CLASSES not in outputs.sizes()
        torch.testing.assert_close(got, step(model, **batch)[1], rtol=1e-4, atol=1e-5)


def test_an_error_leaves_the_model_whole():
    model, batch = patch_model(model_of()), batch_of()
    with pytest.raises(ValueError, match=r"labels have shape \[2, 4\]"):
        model(input_ids=batch["input_ids"], labels=batch["labels"][:, :4])
    assert model(input_ids=batch["input_ids"]).logits.shape == (2, 13, CLASSES)


def test_a_call_leaves_no_cycle_that_holds_its_tensors():
    model, hidden = patch_model(model_of()), []
    model.model.norm.register_forward_hook(lambda *call: hidden.append(weakref.ref(call[2])))
    gc.disable()
    try:
        model(**batch_of()).loss.backward()
        assert hidden[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("hooked", [False, True])
def test_several_threads_call_one_model(hooked):
    model, batches = model_of(), [batch_of() for _ in range(4)]
    if hooked:
        model.lm_head.register_forward_pre_hook(lambda *_: None)
    want = [model(**batch) for batch in batches]
    patched, start = patch_model(model), threading.Barrier(4)

    def work(index):
        start.wait()
        for _ in range(20):
            labels = {"labels": None} if index % 2 else {}
            output = patched(**batches[index] | labels)
            assert has_no_logits(output) == (not labels)
            torch.testing.assert_close(output.logits, want[index].logits)
            torch.testing.assert_close(output.loss, None if labels else want[index].loss)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert type(patched.lm_head) is torch.nn.Linear
    assert "forward" not in vars(patched.lm_head)


def replica_of(module):
    """As DataParallel makes one, without its GPUs."""
    replica = module._replicate_for_data_parallel()
    replica._modules.update({name: replica_of(x) for name, x in module._modules.items()})
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.clone())
    return replica


def test_replicas_run_side_by_side():
    model, batches, meeting = model_of(), [batch_of() for _ in range(3)], threading.Barrier(3)
    patched = patch_model(copy.deepcopy(model))

    def meet(*_):
        meeting.wait(60)

    patched.model.register_forward_hook(meet)
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda batch: replica_of(patched)(**batch), batches))
    assert all(has_no_logits(output) for output in outputs)
    sum(output.loss for output in outputs).backward()
    sum(model(**batch).loss for batch in batches).backward()
    got, want = ([x.grad for x in each.parameters()] for each in (patched, model))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.cuda
def test_data_parallel():
    model, batch = model_of(device="cuda", use_cache=False), batch_of("cuda")
    patched = patch_model(copy.deepcopy(model))
    outputs = [torch.nn.DataParallel(each, [0, 0])(**batch) for each in (patched, model)]
    assert has_no_logits(outputs[0])
    for output in outputs:
        output.loss.mean().backward()
    got, want = ([x.grad for x in each.parameters()] for each in (patched, model))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_importing_needs_neither_transformers_nor_trl():
    code = "import sys, gpuloss.integrations.transformers; "
    code += "sys.exit(bool({'transformers', 'trl', 'torch._dynamo'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
