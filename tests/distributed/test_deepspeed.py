"""The fused head under ZeRO-3, on DeepSpeed's CPU accelerator."""

import contextlib
import copy
import os

import pytest
import torch
import torch.distributed as dist
from language_models import CLASSES, Outputs, batch_of, model_of, our_warnings, with_lora
from ranks import spawn

import gpuloss
from gpuloss.integrations import trl as integration
from gpuloss.integrations.transformers import patch_model

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "reduce_bucket_size": 10**5,
    },
}


def optimizer_of(model):
    return torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.5)


def check(model, prepare=patch_model, context=contextlib.nullcontext, **keywords):
    import deepspeed

    size, sharded = dist.get_world_size(), copy.deepcopy(model)
    batches = [batch_of() | keywords for _ in range(size)]
    engine = deepspeed.initialize(model=sharded, optimizer=optimizer_of(sharded), config=CONFIG)[0]
    prepare(engine)
    own, optimizer = batches[dist.get_rank()], optimizer_of(model)
    for _ in range(3):  # the first records the order of the modules, and later ones prefetch
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("transformers.integrations.deepspeed.is_deepspeed_zero3_enabled", bool)
            for batch in batches:
                (model(**batch).loss / size).backward()
        optimizer.step(), optimizer.zero_grad()
        with context(), our_warnings() as messages, Outputs() as outputs:
            loss = engine(**own).loss
        assert not messages
        assert not {rows * CLASSES for rows in (2 * 12, 2 * 13)} & outputs.sizes()
        engine.backward(loss), engine.step()
    if not keywords:
        with torch.no_grad():
            got, want = (each(**own) for each in (engine, model))
        torch.testing.assert_close(got.logits, want.logits, rtol=1e-3, atol=1e-3)
    with deepspeed.zero.GatheredParameters(list(sharded.parameters())):
        got, want = ([x.detach() for x in each.parameters()] for each in (sharded, model))
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


def work(_device):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig
    from trl.trainer.utils import add_fused_lm_head

    deepspeed.ops.__compatible_ops__.clear()  # or it compiles its collectives, for half a minute
    torch.manual_seed(0)
    with gpuloss.backend("native"):
        check(model_of("PhiForCausalLM"))
        check(model_of(tie_word_embeddings=True))
        check(model_of("BertForMaskedLM"))
        check(with_lora(model_of(), target_modules=["lm_head"]))
        model = model_of("PhiForCausalLM")
        add_fused_lm_head(model)
        _announced = HfDeepSpeedConfig(CONFIG)  # TRL gathers the head while this lives
        check(model, lambda _: None, integration.patch, fused_lm_head=True)


def test_zero_3(tmp_path):
    spawn(work, 2, "gloo", "cpu", tmp_path)
