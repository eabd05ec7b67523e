"""patch_model under DistributedDataParallel, FSDP2 and DeepSpeed."""

import copy

import pytest
import torch
import torch.distributed as dist
from language_models import CLASSES, Outputs, batch_of, has_no_logits, model_of, with_lora
from ranks import spawn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gpuloss
from gpuloss._runtime.heads import dispatch
from gpuloss.integrations.transformers import patch_model


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def check_parallel(wrap, model, loss_of=lambda output: output.loss):
    size = dist.get_world_size()
    batches = [batch_of(model.device) for _ in range(size)]
    own, parallel = batches[dist.get_rank()], wrap(copy.deepcopy(model))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, parallel)]
    for _ in range(2):
        with torch.no_grad():
            evaluated = [each(**own) for each in (parallel, model)]
        for batch in batches:
            (loss_of(model(**batch)) / size).backward()
        with Outputs() as outputs:
            output = parallel(**own)
        assert own["labels"].numel() * CLASSES not in outputs.sizes()
        loss_of(output).backward()
        got, want = ([whole(x.grad) for x in each.parameters()] for each in (parallel, model))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert has_no_logits(evaluated[0])
        torch.testing.assert_close(*[(x.loss, x.logits) for x in evaluated], rtol=1e-4, atol=1e-4)
    return parallel


def work(device):
    torch.manual_seed(0)
    dispatch._MOST_WHOLE_CUDA_LOGITS = -1
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    def granite(**settings):
        return model_of("GraniteForCausalLM", device, **settings)

    def sharded(model, *parts):
        for module in (*model.model.layers, *parts, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        return model

    with gpuloss.backend("native"):
        for tied in (False, True):
            check_parallel(
                lambda m, tied=tied: DistributedDataParallel(
                    patch_model(m), find_unused_parameters=tied
                ),
                granite(tie_word_embeddings=tied),
            )
            check_parallel(lambda m: sharded(patch_model(m)), granite(tie_word_embeddings=tied))
        for wrap in (
            lambda m: DistributedDataParallel(patch_model(m), static_graph=True),
            lambda m: fully_shard(patch_model(m), mesh=mesh),
        ):
            check_parallel(wrap, granite(), lambda output: output.logits.square().mean())
        check_parallel(lambda m: sharded(patch_model(m), [m.model.norm, m.lm_head]), granite())
        for settings in ({"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}):
            adapted = with_lora(granite(), **settings).get_base_model()
            check_parallel(lambda m: patch_model(sharded(m, m.lm_head)), adapted)
        model = check_parallel(lambda m: patch_model(sharded(m, m.lm_head)), granite())
        with pytest.raises(gpuloss.UnsupportedError, match=r"patch_model .* sharded"):
            model(**batch_of(device)).logits.sum()


@pytest.mark.parametrize(
    ("size", "backend", "place"),
    [(2, "gloo", "cpu"), pytest.param(1, "nccl", "cuda", marks=pytest.mark.cuda)],
)
def test_ddp_and_fsdp2(size, backend, place, tmp_path):
    spawn(work, size, backend, place, tmp_path)
