"""Steps beside another stream's kernel, which keeps its multiprocessors as a collective does."""

import contextlib
from functools import partial

import pytest
import torch
from compare import assert_same_bits, value_and_gradients
from heads import CROSS_ENTROPY, head, labels
from table import BY_NAME, cases

pytestmark = pytest.mark.cuda

# It gives up after some seconds, so that a step that waits for it fails rather than hangs.
OCCUPY = """
extern "C" __global__ void occupy(volatile int *flags) {
  flags[1 + blockIdx.x] = 1;
  for (int nap = 0; nap < 100000 && flags[0] == 0; nap++) __nanosleep(100000);
}
"""
HELD = 8


@pytest.fixture(scope="module")
def occupied():
    kernel = torch.cuda._compile_kernel(OCCUPY, "occupy")
    whole = torch.cuda.get_device_properties().shared_memory_per_block_optin
    kernel.set_shared_memory_config(whole)

    @contextlib.contextmanager
    def multiprocessors():
        flags, stream = torch.zeros(1 + HELD, dtype=torch.int32).pin_memory(), torch.cuda.Stream()
        kernel((HELD, 1, 1), (32, 1, 1), [flags], whole, stream)
        while not (flags[1:].all() or stream.query()):
            pass
        try:
            yield stream
        finally:
            flags[0] = 1
            stream.synchronize()

    return multiprocessors


def assert_runs_beside(occupied, function, inputs):
    own = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(own):
        # Loading a kernel waits for the whole GPU, and so may allocating.
        want = [x.cpu() for x in value_and_gradients(function, inputs)]
        with occupied() as other:
            got = value_and_gradients(function, inputs)
            own.synchronize()
            assert not other.query()
    assert_same_bits([x.cpu() for x in got], want)


@pytest.mark.parametrize("name", ["ce", "triplet", "distillation", "js", "chi_square"])
@pytest.mark.parametrize("shape", [(1, 3_000_001), (5, 65_536), (300, 151_936)], ids=str)
@pytest.mark.parametrize("guess", [None, 1.75])
def test_long_rows(name, shape, guess, occupied):
    case = BY_NAME[name]
    inputs = case.inputs((1, shape[1]), torch.bfloat16, "cuda")
    inputs = [torch.cat([x] * shape[0]) for x in inputs]
    assert_runs_beside(occupied, partial(case, expect_grad=guess), inputs)


@cases(only="sample")
def test_every_engine(case, occupied):
    assert_runs_beside(occupied, case, case.inputs((2048, 1024), device="cuda"))


def test_a_head(occupied):
    inputs = [*head((600,), 64, 151_936, torch.bfloat16, "cuda"), labels((600,), 151_936, "cuda")]
    assert_runs_beside(occupied, CROSS_ENTROPY, inputs)
