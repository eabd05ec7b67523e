"""PyTorch's own samples and error inputs for every loss, through the C core."""

import functools

import pytest
import torch
import torch.nn.functional as F
from compare import FLOOR, error, value_and_gradients, widened
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import gpuloss
from gpuloss import functional as G

NAMES = [name for name in G.__all__ if hasattr(F, name)]
names = pytest.mark.parametrize("name", NAMES)


def left_to_torch(name, sample):
    """Why the core does not take a sample. Those must raise in native mode, and run in auto."""
    distance = sample.kwargs.get("distance_function")
    if distance is not None and not isinstance(distance, torch.nn.PairwiseDistance):
        return "it has its own distance_function"
    return (
        "has dtype torch.complex"
        if any(torch.is_tensor(x) and x.is_complex() for x in (sample.input, *sample.args))
        else None
    )


def leaked_nans(name, sample):
    """Where a branch that is not taken makes torch's gradient for the target NaN."""
    if name == "margin_ranking_loss":  # an inactive hinge's 0 times an infinite score
        return (sample.input - sample.args[0]).isinf()
    if name == "poisson_nll_loss" and sample.kwargs.get("full"):  # Stirling's term of a zero count
        return sample.args[0] == 0
    return None


def other_wording(name, bad):
    """Errors of torch's type whose text differs, with the reason."""
    if name == "poisson_nll_loss" and "tensor a" in bad.error_regex:
        return "torch gives the target's size before the input's"
    return None


@functools.cache
def op_info(name):
    # The import takes seconds, and otherwise forbids setting torch.backends flags.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == f"nn.functional.{name}")


def call(function, sample):
    return function(sample.input, *sample.args, **sample.kwargs)


def results(function, sample, convert=lambda x: x):
    """The value, and the gradient for each tensor that the sample asks for."""
    flat, tree = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    wanted = [i for i, x in enumerate(flat) if torch.is_tensor(x) and x.requires_grad]
    flat = tree_map_only(torch.Tensor, lambda x: convert(x.detach()), flat)

    def loss(*variables):
        replaced = dict(zip(wanted, variables, strict=True))
        args, kwargs = tree_unflatten([replaced.get(i, x) for i, x in enumerate(flat)], tree)
        return function(*args, **kwargs)

    return value_and_gradients(loss, [flat[i] for i in wanted]) if wanted else [loss()]


def assert_as_good_as_torchs(gots, eagers, wants, sample):
    """Half logits are rounded, and so is their gradient. On so few numbers, torch may be lucky in
    either, so each adds a rounding to the bound."""
    for got, eager, want in zip(gots, eagers, wants, strict=True):
        assert torch.equal(got.isnan(), want.isnan()), sample
        got, eager, want = (x.nan_to_num(0) for x in (got, eager, want))
        assert error(got, want) <= max(3 * FLOOR[got.dtype], 2 * error(eager, want)), sample


@names
@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_samples(name, device):
    op, ours, theirs = op_info(name), getattr(G, name), getattr(F, name)
    fused = 0
    for dtype in sorted(op.supported_dtypes(device.type), key=str):
        differentiable = dtype.is_floating_point
        for sample in op.reference_inputs(device, dtype, requires_grad=differentiable):
            if reason := left_to_torch(name, sample):
                with pytest.raises(gpuloss.UnsupportedError, match=reason):
                    call(ours, sample)
                with gpuloss.backend("auto"):
                    got = call(ours, sample)
                torch.testing.assert_close(got, call(theirs, sample), equal_nan=True)
                continue
            fused += 1
            gots, same_dtype = results(ours, sample), call(theirs, sample)
            assert (gots[0].shape, gots[0].dtype) == (same_dtype.shape, same_dtype.dtype)
            # torch's integer arithmetic wraps around, so the truth is float64 there too.
            exact = widened if dtype.is_floating_point else torch.Tensor.double
            wants = results(theirs, sample, exact)
            if name == "linear_cross_entropy" and dtype.itemsize == 2:
                assert_as_good_as_torchs(gots, results(theirs, sample), wants, sample)
                continue
            leaked = leaked_nans(name, sample) if differentiable else None
            if leaked is not None and leaked.any():
                wants[-1] = torch.where(leaked & wants[-1].isnan(), gots[-1], wants[-1])
            for got, want in zip(gots, wants, strict=True):
                # Every dtype's arithmetic is rounded once. Some terms are differences of larger
                # numbers, so errors are measured against the largest result.
                scale = max(
                    x.nan_to_num(0, 0, 0).abs().max().item()
                    for x in (want, torch.ones(1))
                    if x.numel()
                )
                atol = 20 * scale * FLOOR[torch.promote_types(got.dtype, torch.float32)]
                torch.testing.assert_close(
                    got.double(),
                    want.to(got.dtype).double(),
                    rtol=2 * FLOOR[got.dtype],
                    atol=atol,
                    equal_nan=True,
                    msg=lambda text, sample=sample: f"{text}\n{sample}",
                )
    assert fused > 0


@names
def test_error_inputs(name, device):
    op = op_info(name)
    if op.error_inputs_func is None:
        pytest.skip("torch lists none")
    for bad in op.error_inputs(device):
        if name == "linear_cross_entropy" and bad.sample_input.input.dim() > 2:
            continue  # gpuloss takes [..., H]
        pattern = None if other_wording(name, bad) else bad.error_regex
        with pytest.raises(bad.error_type, match=pattern) as caught:
            call(getattr(G, name), bad.sample_input)
        assert not isinstance(caught.value, gpuloss.UnsupportedError)
