"""Streams, devices and peak memory."""

import gc

import pytest
import torch
from compare import (
    assert_accurate,
    assert_same_bits,
    reductions,
    value_and_gradients,
)
from table import BY_NAME, cases

from gpuloss import functional as G

pytestmark = pytest.mark.cuda
SHAPE = (1100, 1024)


def peak_bytes(call):
    """As requested, before the allocator rounds up."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def keywords_for(case):
    mask = torch.rand(case.term_shape(SHAPE), device="cuda") < 0.8
    return {"mask": mask, "divisor": torch.tensor(77, device="cuda")}


@cases(only="sample")
@pytest.mark.parametrize("guess", [None, 1.75, 3.0])
def test_runs_on_the_current_stream_without_waiting(case, guess):
    inputs, keywords = case.inputs(SHAPE, device="cuda"), keywords_for(case)
    if case.engine != "strips" and guess:
        keywords["expect_grad"] = torch.tensor(guess, device="cuda")
    want = value_and_gradients(case, inputs, **keywords)
    late, stream = [torch.zeros_like(x) for x in inputs], torch.cuda.Stream()
    with torch.cuda.stream(stream):
        stream.wait_stream(torch.cuda.default_stream())
        # The first round may wait, to allocate and to load kernels.
        for cycles in (0, 4_000_000_000):
            got = None
            torch._foreach_zero_(late)
            torch.cuda._sleep(cycles)
            torch._foreach_copy_(late, inputs)
            got = value_and_gradients(case, late, **keywords)
    assert not stream.query()
    stream.synchronize()
    assert_same_bits(got, want)


def test_more_streams_than_slots():
    x, y = torch.randn(2, 1 << 20, device="cuda")
    want = G.value_loss(x, y)
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream(priority=priority) for priority in (0, -1, -2) for _ in range(32)]
    assert len({stream.cuda_stream for stream in streams}) > 64
    results = []
    for stream in streams * 2:
        with torch.cuda.stream(stream):
            results.append(G.value_loss(x, y))
    torch.cuda.synchronize()
    assert_same_bits(results, [want] * len(results))


@cases("pointwise", "rowwise")
def test_a_step_allocates_little_but_its_gradient(case):
    """A half prediction with float32 for the rest, some of it broadcast, needs no copy."""
    x, *rest = case.inputs((2048, 2048), device="cuda")
    x = x.bfloat16().requires_grad_()
    assert peak_bytes(lambda: case(x, *rest).backward()) < 1.02 * x.nbytes


@pytest.mark.parametrize(
    ("keywords", "share"), [({"expect_grad": 1.0}, 1.01), ({"inplace": True}, 0.01)], ids=str
)
def test_hints_need_no_further_memory(keywords, share):
    x, target = BY_NAME["ce"].inputs((1024, 50257), torch.bfloat16, "cuda")
    x.requires_grad_()
    assert peak_bytes(lambda: G.cross_entropy(x, target, **keywords).backward()) < share * x.nbytes


@cases(only="images")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_images_are_not_transposed(case, layout):
    inputs, options = case.arguments(case.inputs((2, 128, 128, 40), device="cuda"))
    x, y = (x.contiguous(memory_format=layout) if x.dim() == 4 else x for x in inputs)
    assert (
        peak_bytes(lambda: case.function(x.requires_grad_(), y, **options).backward())
        < 1.1 * x.nbytes
    )


@pytest.mark.parametrize("name", ["poisson", "hinge", "kl_log"])
@reductions
def test_cpu_scalar_beside_a_gpu_tensor(name, reduction):
    case = BY_NAME[name]
    x, y = case.inputs(device="cuda")
    y = y[0, 0].cpu()
    *_, gradient = assert_accurate(case, [x, y], reduction=reduction)
    assert gradient.is_cpu


@cases("pointwise", only="broadcasts")
def test_cpu_scalar_before_a_gpu_scalar(case):
    x, y = (tensor[0, 0] for tensor in case.inputs(device="cuda"))
    assert torch.equal(case(x.cpu(), y), case(x, y))


@cases(only="sample")
def test_tensors_on_different_devices(case):
    x, y, *rest = case.inputs(device="cuda")
    if case.has("labelled"):
        assert case(x, y.cpu(), *rest) == case(x, y, *rest)
    else:
        with pytest.raises(RuntimeError, match=r"same device, but \w+ is on cpu"):
            case(x, y.cpu(), *rest)
    with pytest.raises(RuntimeError, match="mask is on cpu"):
        case(x, y, *rest, mask=torch.ones(case.term_shape()))


@cases(only="sample")
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensor_on_another_gpu(case):
    with torch.cuda.device(0):
        assert_accurate(case, case.inputs((300, 100), device="cuda:1"), floor=1e-2)
        assert torch.cuda.current_device() == 0
