"""Heads and pairs under each of torch's settings for matrix products."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
from compare import assert_accurate, error, value_and_gradients, widened
from heads import CROSS_ENTROPY, head, labels, strips_of
from table import BY_NAME
from torch.backends import cuda

from gpuloss._runtime import hooks


@contextlib.contextmanager
def chosen(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def flag(owner, name, value):
    return chosen(partial(getattr, owner, name), partial(setattr, owner, name), value)


def library(name):
    return chosen(cuda.preferred_blas_library, cuda.preferred_blas_library, name)


def precision(name):
    return chosen(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, name)


def reductions(value):
    names = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
    return [flag(cuda.matmul, name, value) for name in names]


def float16_sums():
    return flag(cuda.matmul, "allow_fp16_accumulation", True)


def deterministic():
    read, write = torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
    return chosen(read, write, True)


def tunable():
    tunable = torch.cuda.tunable
    return [
        chosen(tunable.tuning_is_enabled, tunable.tuning_enable, False),
        chosen(tunable.is_enabled, tunable.enable, True),
    ]


SETTINGS = {
    "float16_sums": lambda: [float16_sums()],
    "float16_sums_lt": lambda: [float16_sums(), library("cublaslt")],
    "float16_sums_tf32": lambda: [float16_sums(), precision("high")],
    "high": lambda: [precision("high")],
    "medium": lambda: [precision("medium")],
    "allow_tf32": lambda: [flag(cuda.matmul, "allow_tf32", True)],
    "fp32_precision": lambda: [flag(cuda.matmul, "fp32_precision", "tf32")],
    "wide_reductions": lambda: reductions(False),
    "no_split_k": lambda: [library("cublaslt"), *reductions((False, False))],
    "lt": lambda: [library("cublaslt")],
    "deterministic": lambda: [deterministic()],
    "tunable": tunable,
    "before_ampere": lambda: [mock.patch.object(hooks, "_is_from_ampere", return_value=False)],
}
BOUNDS = {torch.float16: 4e-3, torch.bfloat16: 1e-2, torch.float32: 2e-3}  # the last for TF32
dtypes = pytest.mark.parametrize("dtype", BOUNDS, ids=str)


@pytest.fixture(params=SETTINGS)
def _setting(request, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with contextlib.ExitStack() as stack:
        for change in SETTINGS[request.param]():
            stack.enter_context(change)
        yield


def assert_within(bound, case, inputs, **keywords):
    wants = value_and_gradients(case.expected, [widened(x) for x in inputs], **keywords)
    for got, want in zip(value_and_gradients(case, inputs, **keywords), wants, strict=True):
        assert error(got, want) < bound


@pytest.mark.cuda
@pytest.mark.usefixtures("_setting")
@dtypes
def test_heads(dtype):
    inputs = [*head((700,), 64, 4099, dtype, "cuda"), labels((700,), 4099, "cuda")]
    for rows in (None, 100, 699):
        options = strips_of(rows)
        assert_within(BOUNDS[dtype], CROSS_ENTROPY, inputs, options=options, divisor=4)
        assert_within(BOUNDS[dtype], CROSS_ENTROPY, inputs, options=options, reduction="none")


@pytest.mark.cuda
@pytest.mark.usefixtures("_setting")
@dtypes
@pytest.mark.parametrize("name", ["clip", "siglip", "supcon"])
def test_pairs(name, dtype):
    case = BY_NAME[name]
    inputs = [x.float() if x.dim() == 0 else x for x in case.inputs((1536, 512), dtype, "cuda")]
    assert_within(2 * BOUNDS[dtype], case, inputs, divisor=4)


@pytest.mark.parametrize(("tokens", "features", "classes"), [(3, 9, 2_000_000), (9, 2_000_000, 3)])
def test_factors_that_are_converted_in_pieces(tokens, features, classes, device):
    inputs = head((tokens,), features, classes, torch.float16, device)
    with float16_sums() if features < classes else contextlib.nullcontext():
        target = labels((tokens,), classes, device)
        keywords = {"options": strips_of(tokens), "reduction": "sum"}
        assert_accurate(CROSS_ENTROPY, [*inputs, target], floor=4e-3, **keywords)
