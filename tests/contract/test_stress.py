"""Concurrency, repetition and running out of memory, for each kind of kernel."""

import contextlib
import gc
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import every_kernel
import heads
import pytest
import torch
from compare import assert_same_bits, leaves, upstream_for, value_and_gradients
from table import BY_NAME, CASES

import gpuloss
from gpuloss._runtime.extension import core

SHAPE = (1100, 1024)
on_gpu = pytest.mark.cuda


def of_case(case, shape, device, **keywords):
    mask = torch.rand(case.term_shape(shape), device=device) < 0.8
    keywords |= {"mask": mask, "divisor": torch.tensor(77, device=device)}
    return partial(case, **keywords), case.inputs(shape, device=device)


def with_summed_gradient(shape, device):
    function, (x, counts, theta) = of_case(BY_NAME["negative_binomial"], shape, device)
    return function, [x, counts, theta[0]]


def with_head(shape, device):
    inputs = [
        *heads.head(shape[:1], 24, shape[1], device=device),
        heads.labels(shape[:1], shape[1], device),
    ]
    return partial(heads.CROSS_ENTROPY, options=heads.strips_of(shape[0] // 2)), inputs


def in_few_long_rows(name, shape, device, **keywords):
    return of_case(BY_NAME[name], (4, shape[0] * shape[1] // 4), device, **keywords)


# Each makes a function and its inputs.
WITH_PRODUCTS = {
    **{name: partial(of_case, BY_NAME[name]) for name in ("fast_ap", "siglip", "clip")},
    "linear": with_head,
}
JOBS = {
    **{case.name: partial(of_case, case) for case in CASES if case.has("sample")},
    "summed_gradient": with_summed_gradient,
    "expected_gradient": partial(of_case, BY_NAME["poisson"], expect_grad=1.75),
    "shared_rows": partial(in_few_long_rows, "js"),
    "shared_rows_in_one_pass": partial(in_few_long_rows, "ce", expect_grad=1.75),
    **WITH_PRODUCTS,
}
jobs = pytest.mark.parametrize("job", JOBS)


@on_gpu
@jobs
def test_graphs_captured_on_one_stream_replay_on_two(job):
    graphs = []
    for _ in range(2):
        (function, inputs), graph = JOBS[job](SHAPE, "cuda"), torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            value_and_gradients(function, inputs)
        # cuBLAS keeps its workspace per stream, so graphs with products must not share one.
        with torch.cuda.graph(graph, stream=stream if job in WITH_PRODUCTS else None):
            results = value_and_gradients(function, inputs)
        graphs.append((graph, stream, function, inputs, results))
    for _ in range(10):
        for *_, inputs, _ in graphs:
            inputs[0].mul_(1.01)
        torch.cuda.synchronize()
        for graph, stream, *_ in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for *_, function, inputs, results in graphs:
            assert_same_bits(results, value_and_gradients(function, inputs))


@on_gpu
@jobs
@pytest.mark.parametrize("stream_count", [8, 4])
def test_eight_threads_give_the_bits_of_one(job, stream_count):
    calls = [JOBS[job](SHAPE, "cuda") for _ in range(8)]
    wants = [value_and_gradients(*call) for call in calls]
    streams = [torch.cuda.Stream() for _ in range(stream_count)]
    torch.cuda.synchronize()

    def work(index):
        with gpuloss.backend("native"), torch.cuda.stream(streams[index % stream_count]):
            return [value_and_gradients(*calls[index]) for _ in range(10)]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(8)))
    torch.cuda.synchronize()
    for repeats, want in zip(results, wants, strict=True):
        for got in repeats:
            assert_same_bits(got, want)


def stepper(function, inputs):
    """value_and_gradients, without what need not be repeated."""
    inputs = leaves(inputs)
    wanted, upstream = [x for x in inputs if x.requires_grad], upstream_for(function(*inputs))

    def step():
        value = function(*inputs)
        return value.detach(), *torch.autograd.grad(value, wanted, upstream, materialize_grads=True)

    return step


@on_gpu
@jobs
def test_a_thousand_repeats_give_the_same_bits(job):
    step = stepper(*JOBS[job](SHAPE, "cuda"))
    first, differs = step(), torch.tensor(False, device="cuda")
    for _ in range(1000):
        for got, want in zip(step(), first, strict=True):
            differs |= (got.view(torch.int32) != want.view(torch.int32)).any()
    assert not differs


def memory_in_use(device):
    """The bytes of tensors on a GPU, the process's resident bytes, and Python's objects."""
    gc.collect()
    on_device = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    resident = re.search(r"VmRSS:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return on_device, int(resident[1]) * 1024, len(gc.get_objects())


@pytest.mark.parametrize("job", ["value", "ce", "expected_gradient", "fast_ap", "linear"])
def test_ten_thousand_steps_leak_nothing(job, device):
    step = stepper(*JOBS[job]((16, 16), device))
    readings = []
    for _ in range(5):
        for _ in range(2499):
            step()
        # On a GPU, autograd's own thread may let go of a step's tensors after the call returns.
        with torch.autograd.set_multithreading_enabled(False):
            step()
        time.sleep(0.05 * (device.type == "cuda"))  # and it needs the interpreter's lock for that
        readings.append(memory_in_use(device))
    tensors, resident, objects = torch.tensor(readings).diff(dim=0).T
    assert not tensors.any()
    # Allocators grow now and then, but a leak would show in every round.
    assert resident.min() < 2500 * 16
    assert objects.sum() < 100


def fill_reserved_memory():
    """Earlier tests may leave gaps in it that would hold a whole step."""
    blocks = []
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    with contextlib.suppress(torch.OutOfMemoryError):
        while True:
            blocks.append(torch.empty(2**21, dtype=torch.uint8, device="cuda"))
    return blocks


@on_gpu
@jobs
def test_a_call_works_after_running_out_of_memory(job):
    """The allowance grows, so that one allocation after another is the one that fails."""
    step = stepper(*JOBS[job]((8192, 2048), "cuda"))
    want, total, failures = [x.cpu() for x in step()], torch.cuda.mem_get_info()[1], 0
    for mebibytes in (0, 24, 80, 160, 320):
        gc.collect()
        torch.cuda.empty_cache()
        try:
            filling = fill_reserved_memory()
            allowance = torch.cuda.memory_reserved() + mebibytes * 2**20
            torch.cuda.set_per_process_memory_fraction(allowance / total)
            step()
        except torch.OutOfMemoryError:
            failures += 1
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        filling.clear()
        assert_same_bits([x.cpu() for x in step()], want)
    assert failures > 0


def output_of(*command):
    return subprocess.run(command, capture_output=True, encoding="latin-1", check=True).stdout


def kernels_of_the_build():
    """The CUDA runtime is told each one's mangled name."""
    constants = output_of(
        "readelf",
        "--wide",
        "--string-dump=.rodata",
        Path(core.__file__).with_name("libgpuloss.so.1"),
    )
    return output_of("c++filt", *re.findall(r"_Z\d+\w+", constants)).splitlines()


@on_gpu
def test_the_sanitizers_calls_reach_every_kernel():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("older cards leave some kernels unused")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        every_kernel.main()
    launched = {event.name.replace(" ", "") for event in profile.events()}
    kernels = kernels_of_the_build()
    assert len(kernels) > 300
    assert [name for name in kernels if name.replace(" ", "") not in launched] == []
