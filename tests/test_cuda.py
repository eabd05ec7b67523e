"""Streams, graphs, threads, memory and 64-bit sizes."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compare import (
    assert_accurate,
    assert_same_bits,
    error,
    leaves,
    reductions,
    value_and_gradients,
)
from table import BY_NAME, cases

import gpuloss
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


def require_30_gib():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")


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


@cases(only="sample")
def test_graphs_captured_on_one_stream_replay_on_two(case):
    keywords, graphs = keywords_for(case), []
    for _ in range(2):
        inputs, graph = case.inputs(SHAPE, device="cuda"), torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            value_and_gradients(case, inputs, **keywords)
        # cuBLAS keeps its workspace per stream, so graphs with products must not share one.
        with torch.cuda.graph(graph, stream=stream if case.engine == "strips" else None):
            results = value_and_gradients(case, inputs, **keywords)
        graphs.append((graph, stream, inputs, results))
    for _ in range(10):
        for _, _, inputs, _ in graphs:
            inputs[0].mul_(1.01)
        torch.cuda.synchronize()
        for graph, stream, _, _ in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for _, _, inputs, results in graphs:
            assert_same_bits(results, value_and_gradients(case, inputs, **keywords))


@cases(only="sample")
def test_threads_on_their_own_and_on_shared_streams(case):
    jobs = [case.inputs(SHAPE, device="cuda") for _ in range(8)]
    wants = [value_and_gradients(case, inputs) for inputs in jobs]
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()

    def work(index):
        with gpuloss.backend("native"), torch.cuda.stream(streams[index % 4]):
            return [value_and_gradients(case, jobs[index]) for _ in range(10)]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(8)))
    torch.cuda.synchronize()
    for repeats, want in zip(results, wants, strict=True):
        for got in repeats:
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


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    "shape", [(2**16 + 8, 2**16), (2**16 + 9, 2**16 - 1), (9, 16, 2**25)], ids=str
)
def test_classes_past_two_to_the_32_elements(shape):
    require_30_gib()
    classes, last = shape[1], (-1, slice(None), -1)[: len(shape)]
    x = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    target = torch.full(x[:, 0].shape, classes - 1, device="cuda")
    x[last] = torch.randn(classes, device="cuda")
    terms = G.cross_entropy(x.requires_grad_(), target, reduction="none", out_dtype=torch.float32)
    terms.sum().backward()
    row = x[last].detach().double().requires_grad_()
    want = -row.log_softmax(0)[-1]
    assert error(terms.flatten()[-1], want) < 1e-6
    assert error(x.grad[last], torch.autograd.grad(want, row)[0]) < 2**-8
    assert terms.flatten()[:-1].sub(math.log(classes)).abs().max() < 1e-5
    del x, terms, target
    torch.cuda.empty_cache()


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("width", [2**17, 2**17 - 3])
def test_a_vocabulary_past_two_to_the_32_elements(width):
    require_30_gib()
    rows = 2**15 + 9
    marked, target = [0, rows // 2 + 1, rows - 1], torch.full((rows,), width - 1, device="cuda")
    x = torch.zeros(rows, width, dtype=torch.bfloat16, device="cuda")
    x[marked] = torch.randn(3, width, device="cuda").bfloat16()
    exact = [x[marked].double(), target[marked]]
    terms, _ = value_and_gradients(BY_NAME["ce"].expected, exact, reduction="none")
    _, want = value_and_gradients(BY_NAME["ce"].expected, exact, reduction="sum")
    stats = G.token_stats(x, target)
    assert error(-stats.log_prob[marked], terms) < 1e-6
    assert torch.equal(stats.argmax[marked], exact[0].argmax(1))
    for keywords in [{"expect_grad": 1.75}, {"inplace": True}]:
        options = {"reduction": "sum", "out_dtype": torch.float32, **keywords}
        value, gradient = value_and_gradients(G.cross_entropy, [x, target], **options)
        assert error(value, terms.sum() + (rows - 3) * math.log(width)) < 1e-6
        assert error(gradient[marked], want) < 2**-8
        gradient[marked] = gradient[1].clone()
        assert torch.equal(gradient.amin(0), gradient.amax(0))
        del gradient
    del x
    torch.cuda.empty_cache()


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    ("name", "width"),
    [("value", 4096), ("value", 4095), ("chi_square", 4096), ("chi_square", 65535)],
)
def test_past_two_to_the_32_elements(name, width):
    require_30_gib()
    case, rows = BY_NAME[name], (2**32 // width + 8) | 1
    x, y = (torch.zeros(rows, width, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    marked = [0, rows // 2 + 1, rows - 1]
    x[marked] = torch.randn(3, width, device="cuda").bfloat16()
    (x,) = leaves([x])
    value = case(x, y, reduction="sum")
    value.backward()
    want, gradient, _ = value_and_gradients(
        case.expected, [x[marked].double(), y[marked].double()], reduction="sum"
    )
    assert error(value, want) < 1e-6
    assert error(x.grad[marked] * 1.75, gradient) < 2**-7
    x.grad[marked] = 0
    assert x.grad.min() == x.grad.max() == 0
    del x, y, value
    torch.cuda.empty_cache()
