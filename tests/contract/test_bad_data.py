"""Values that torch rejects: an exception on the CPU, and an assertion on CUDA."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compare import modes
from heads import CROSS_ENTROPY, both_ways, head, labels
from sequences import CTC, RNNT, end_to_end
from table import BY_NAME, cases

import gpuloss

BOUNDS, BAD_MASK = "out of bounds", "mask must hold only 0 and 1"
COUNTS = ("poisson_exact", "negative_binomial", "zero_inflated")
# The case, the input to spoil, the value, the exception, and the cause that the message names.
FAULTS = [
    *((name, 1, bad, IndexError, BOUNDS) for name in ("ce", "nll") for bad in (12, -2, 2**32 + 1)),
    ("ce_both", 1, 12, IndexError, BOUNDS),
    *(("multi_margin", 1, bad, RuntimeError, BOUNDS) for bad in (12, -100, 2**32 + 1)),
    *(("multilabel_margin", 1, bad, RuntimeError, BOUNDS) for bad in (12, 2**32 + 1)),
    *(("info_nce", 2, bad, IndexError, BOUNDS) for bad in (7, -100, 2**32 + 1)),
    ("gaussian", 2, -1e-20, ValueError, "var has negative entry"),
    *((name, 1, -1.0, ValueError, "negative count") for name in COUNTS),
    ("bce", 0, 1.5, RuntimeError, "should be between 0 and 1"),
    ("bce", 0, torch.nan, RuntimeError, "should be between 0 and 1"),
    ("bce_weighted", 1, -0.5, RuntimeError, "should be between 0 and 1"),
]


def spoiled(name, index, bad, shape=(7, 12), dtype=torch.float32, device="cpu"):
    inputs = BY_NAME[name].inputs(shape, dtype, device)
    inputs[index][(-1, 0)[: inputs[index].dim()]] = bad
    return inputs


@modes
@pytest.mark.parametrize(("name", "index", "bad", "exception", "cause"), FAULTS)
def test_raises_on_the_cpu(name, index, bad, exception, cause, mode):
    with gpuloss.backend(mode), pytest.raises(exception, match=cause):
        BY_NAME[name](*spoiled(name, index, bad), out_dtype=torch.float32)


@pytest.mark.parametrize(("name", "index", "bad", "exception", "cause"), FAULTS)
def test_raises_under_torch_func(name, index, bad, exception, cause):
    with pytest.raises(exception, match=cause):
        torch.func.vmap(torch.func.grad(BY_NAME[name]))(
            *(x[None] for x in spoiled(name, index, bad))
        )


def spoiled_mask(shape, bad, dtype, device="cpu"):
    mask = torch.ones(shape, dtype=dtype, device=device)
    mask.view(-1)[-1] = bad
    return mask


bad_masks = pytest.mark.parametrize(
    ("bad", "dtype"),
    [
        (0.5, torch.float32),
        (torch.nan, torch.bfloat16),
        (-1, torch.int8),
        (255, torch.uint8),
        (2**32 + 1, torch.int64),
    ],
    ids=str,
)


@modes
@cases(only="sample")
@bad_masks
def test_a_mask_that_is_not_zero_or_one(case, bad, dtype, mode):
    for shape in (case.term_shape(), ()):
        with gpuloss.backend(mode), pytest.raises(ValueError, match=BAD_MASK):
            case(*case.inputs(), mask=spoiled_mask(shape, bad, dtype))


@modes
@both_ways
@bad_masks
@pytest.mark.parametrize("skip", [False, True])
def test_such_a_mask_of_a_head(bad, dtype, skip, mode):
    with gpuloss.backend(mode), pytest.raises(ValueError, match=BAD_MASK):
        CROSS_ENTROPY(*head(), labels(), mask=spoiled_mask(37, bad, dtype), skip_ignored=skip)


def test_such_a_mask_of_an_unfused_loss():
    x, mask = torch.randn(3, 4), spoiled_mask(3, 2, torch.int64)
    with gpuloss.backend("auto"), pytest.raises(ValueError, match=BAD_MASK):
        gpuloss.TripletMarginWithDistanceLoss(distance_function=torch.cosine_similarity)(
            x, x, x, mask=mask
        )


@cases(only="sample")
def test_any_byte_of_a_boolean_mask_is_true(case, device):
    """As in the arrays of 1-bit images."""
    inputs, mask = case.inputs(device=device), torch.rand(case.term_shape(), device=device) < 0.7
    assert case(*inputs, mask=(mask.byte() * 255).view(torch.bool)) == case(*inputs, mask=mask)


@modes
@pytest.mark.parametrize("name", ["supcon_loss", "nt_xent_loss"])
@pytest.mark.parametrize("bad", [0.0, -0.1, 0])
def test_a_tensor_temperature_that_is_not_positive(name, bad, mode):
    with gpuloss.backend(mode), pytest.raises(ValueError, match="temperature must be positive"):
        getattr(gpuloss.functional, name)(*BY_NAME["supcon"].inputs(), torch.tensor(bad))


def with_bad_input(name, *fault, **keywords):
    return BY_NAME[name](*spoiled(name, *fault, **keywords, device="cuda"))


def with_bad_mask(name, bad, dtype, shape=None):
    case = BY_NAME[name]
    mask = spoiled_mask(case.term_shape() if shape is None else shape, bad, dtype, "cuda")
    return case(*case.inputs(device="cuda"), mask=mask)


def with_bad_temperature():
    inputs = BY_NAME["supcon"].inputs(device="cuda")
    return gpuloss.functional.supcon_loss(*inputs, torch.tensor(-0.1, device="cuda"))


def with_bad_anchor(reduction, classes=8):
    logits, labels = torch.zeros(2, classes, device="cuda"), classes + torch.arange(2).cuda()
    loss = gpuloss.functional.sigmoid_focal_loss(logits, labels, reduction=reduction)
    return loss.sum() if reduction == "none" else loss


def with_bad_pixel(label, keeps):
    logits, classes = torch.zeros(2, 8, 5, device="cuda"), torch.full((2, 5), label).cuda()
    return gpuloss.functional.dice_loss(logits, classes, mask=torch.full((5,), keeps).cuda())


def with_bad_transcript(index, bad, transduces=False, joined=False):
    case = RNNT if transduces else CTC
    inputs = case.inputs(device="cuda")
    inputs[1] = end_to_end(inputs[1], inputs[3]) if joined else inputs[1]
    inputs[index].view(-1)[0] = bad
    return case(*inputs)


def with_bad_ids(*ids):
    input, weight, _ = head((1,), dtype=torch.bfloat16, device="cuda")
    return gpuloss.functional.linear_log_probs(input, weight, torch.tensor([ids]).cuda()).sum()


@pytest.mark.cuda
@pytest.mark.asserts
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("with_bad_input('ce', 1, 2**32 + 1)", BOUNDS),
        ("with_bad_input('nll', 1, -2)", BOUNDS),
        ("with_bad_input('multi_margin', 1, 12)", BOUNDS),
        ("with_bad_input('multilabel_margin', 1, 2**32 + 1)", BOUNDS),
        ("with_bad_input('info_nce', 2, 2**32 + 1)", BOUNDS),
        ("with_bad_input('gaussian', 2, -1e-20)", "var has negative entry"),
        ("with_bad_input('gaussian', 2, -1e-200, dtype=torch.float64)", "var has negative entry"),
        ("with_bad_input('negative_binomial', 1, -0.5)", "negative count"),
        ("with_bad_input('poisson_exact', 1, -0.5)", "negative count"),
        ("with_bad_input('bce', 1, 1.5, (7, 11))", "should be between 0 and 1"),
        *(
            (f"with_bad_anchor({arguments})", "class index in targets is out of bounds")
            for arguments in ("'none'", "'sum'", "'sum', 4000")
        ),
        ("with_bad_pixel(2**32 + 1, 1)", BOUNDS),
        ("with_bad_pixel(0, 2)", BAD_MASK),
        ("with_bad_transcript(1, 2**32 + 1)", BOUNDS),
        ("with_bad_transcript(1, 6, transduces=True)", "a label in targets is the blank"),
        ("with_bad_transcript(2, 14)", "past the input's frames"),
        ("with_bad_transcript(3, 6, transduces=True)", "past its tensor"),
        ("with_bad_transcript(3, 4, joined=True)", "do not add up"),
        ("with_bad_mask('mse', 0.5, torch.float32)", BAD_MASK),
        ("with_bad_mask('mse', 255, torch.uint8)", BAD_MASK),
        ("with_bad_mask('mse', 2, torch.int64, (7, 1))", BAD_MASK),
        ("with_bad_mask('ce', 2, torch.int64)", BAD_MASK),
        ("with_bad_mask('clip', 0.5, torch.float16)", BAD_MASK),
        ("with_bad_temperature()", "temperature must be positive"),
        ("with_bad_ids(2**32 + 1)", BOUNDS),
        ("with_bad_ids(0, 53)", BOUNDS),
    ],
)
def test_asserts_on_cuda(call, cause):
    """An assertion ends the CUDA context, so each needs a process."""
    program = f"""
import sys
sys.path += {[str(Path(__file__).parent), str(Path(__file__).parents[1] / "support")]!r}
from test_bad_data import *
loss = {call}
print("launched", flush=True)
loss.item()
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    # A call of several launches may meet its first one's assertion in a later one.
    several = any(
        name in call
        for name in ("info_nce", "clip", "temperature", "ids", "pixel", "none", "transcript")
    )
    assert "launched" in result.stdout or (several and "CUDA error" in result.stderr)
    assert "device-side assert" in result.stderr
    assert cause in result.stderr + result.stdout
