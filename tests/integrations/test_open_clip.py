"""The swaps for open_clip's losses, against the library's own."""

import open_clip
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from compare import error, value_and_gradients
from ranks import spawn

import gpuloss
from gpuloss.integrations import open_clip as ours

NAMES = ["ClipLoss", "SigLipLoss"]


def features(device="cpu"):
    images, texts = (F.normalize(torch.randn(12, 16, device=device)) for _ in range(2))
    return [images, texts, *torch.tensor([14.3, -4.0], device=device)]


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients(name, device):
    inputs = features(device)
    got, want = (value_and_gradients(getattr(x, name)(), inputs) for x in (ours, open_clip.loss))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("name", NAMES)
def test_a_models_output_and_gradients(name, device):
    vision = {"image_size": 16, "patch_size": 8, "width": 32, "head_width": 16, "layers": 1}
    text = {"context_length": 6, "vocab_size": 50, "width": 32, "heads": 2, "layers": 1}
    bias = -3.0 if name == "SigLipLoss" else None
    model = open_clip.CLIP(16, vision, text, init_logit_bias=bias, output_dict=True).to(device)
    batch = torch.randn(10, 3, 16, 16, device=device), torch.randint(50, (10, 6), device=device)

    def results(library):
        ((key, loss),) = getattr(library, name)()(**model(*batch), output_dict=True).items()
        assert key == "contrastive_loss"
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        return loss, torch.cat([gradient.flatten() for gradient in gradients])

    for got, want in zip(results(ours), results(open_clip.loss), strict=True):
        assert error(got, want) < 1e-4


def work(_device):
    torch.manual_seed(dist.get_rank())
    inputs, place = features(), {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    for name, options in [
        ("ClipLoss", {}),
        ("ClipLoss", {"local_loss": True}),
        ("ClipLoss", {"gather_with_grad": True}),
        ("ClipLoss", {"gather_with_grad": True, "local_loss": True}),
        ("SigLipLoss", {"dist_impl": "shift"}),
    ]:
        with gpuloss.backend("native"):
            got, want = (
                value_and_gradients(getattr(library, name)(**options, **place), inputs)
                for library in (ours, open_clip.loss)
            )
        for results in (got, want):  # as DDP and a logger would
            for index in (0, 3, 4):
                dist.all_reduce(results[index])
        torch.testing.assert_close(got, want)


def test_two_ranks(tmp_path):
    spawn(work, 2, "gloo", "cpu", tmp_path)


def test_refuses_what_it_cannot_honour():
    images, *rest = features()
    for name in NAMES:
        with pytest.raises(ValueError, match="as many rows"):
            getattr(ours, name)()(images[1:], *rest)
        with pytest.raises(ValueError, match="bias must hold one number"):
            getattr(ours, name)()(images, *rest[:2], torch.randn(12))
        relabelled = type("Relabelled", (getattr(ours, name),), {"get_ground_truth": torch.zeros})
        with pytest.raises(gpuloss.UnsupportedError, match="defines get_ground_truth"):
            relabelled()(images, *rest)
    with pytest.raises(ValueError, match=r"world_size is 2, but torch\.distributed has 0"):
        ours.SigLipLoss(world_size=2)(*features())
