"""Drawn calls against float64. They are seeded; --hypothesis-profile=long draws more."""

import contextlib
import math
from functools import partial

import drawn
import heads
import pytest
import torch
from compare import (
    FLOATS,
    FLOOR,
    PAIRWISE_FLOOR,
    powers_of_two_for,
    upstream_for,
    value_and_gradients,
    widened,
)
from hypothesis import given
from hypothesis import strategies as st
from table import BY_NAME, cases

import gpuloss
from gpuloss import functional as G

pytestmark = pytest.mark.filterwarnings("ignore:.*[dD]eterministic")


@contextlib.contextmanager
def poisoned_allocations():
    """In this mode torch fills every new tensor with NaN, workspaces included."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_allocations_are_poisoned(device):
    with poisoned_allocations():
        assert torch.empty_strided((3,), (1,), device=device).isnan().all()


def has_halves(inputs):
    return any(x.is_floating_point() and x.itemsize == 2 for x in inputs)


def results_of(function, inputs, like):
    """A half gradient is rounded again if backward scales it by other than a power of two."""
    return value_and_gradients(
        function, inputs, powers_of_two_for if has_halves(like) else upstream_for
    )


def oracle_and_spread(oracle, inputs, roundoff):
    """The float64 results, and how far `roundoff` in the inputs moves each.

    A drawn call may cancel or sit on a kink, where no relative bound can hold.
    """
    exact = [widened(x) for x in inputs]
    wants = results_of(oracle, exact, inputs)
    # Whole numbers may be labels.
    nudges = [torch.randn(x.shape, device=x.device).sign() * x * (x != x.round()) for x in exact]
    spreads = [torch.zeros_like(want) for want in wants]
    for step in (roundoff, -roundoff):
        nudged = [
            x + step * n if x.is_floating_point() else x for x, n in zip(exact, nudges, strict=True)
        ]
        for spread, want, moved in zip(
            spreads, wants, results_of(oracle, nudged, inputs), strict=True
        ):
            spread += (moved - want).abs()
    return wants, spreads


def add_rounded_ties(oracle, inputs, wants, spreads):
    """Rounding can make two branches tie, and the gradient is then the one that torch gives."""
    rounded = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in inputs]
    _, *gradients = results_of(oracle, rounded, inputs)
    for spread, want, tied in zip(spreads, wants, gradients, strict=True):
        spread += (tied - want).abs()


def error_of_torch(oracle, inputs, index, want):
    """In the inputs' own dtype."""
    return (results_of(oracle, inputs, inputs)[index] - want).nan_to_num(0, 0, 0)


def assert_near(function, oracle, inputs, roundoff, units, ties=False, cancelling=None):
    """Within `roundoff` of the result and of its unit, and of what that does in the inputs.

    The `cancelling` result is a sum of rounded terms, so it may instead be as near as torch's.
    """
    before = [x.clone() for x in inputs]
    with poisoned_allocations():
        gots = results_of(function, inputs, inputs)
    assert all(map(torch.equal, inputs, before))
    wants, spreads = oracle_and_spread(oracle, inputs, roundoff)
    if ties:
        add_rounded_ties(oracle, inputs, wants[1:], spreads[1:])
    for index, (got, want, spread) in enumerate(zip(gots, wants, spreads, strict=True)):
        assert got.shape == want.shape
        info = torch.finfo(got.dtype)
        fits = want.abs() < info.max / 2  # also leaves out an empty mean's NaN
        assert not got[want.isnan()].isfinite().any() or index > 0
        unit = units[index > 0] * roundoff + info.smallest_normal * info.eps
        bound = (FLOOR[got.dtype] + roundoff) * want.abs() + spread + unit
        error = (got - want)[fits].norm()
        if index == cancelling and error > bound[fits].norm():
            bound = error_of_torch(oracle, inputs, index, want)
        assert error <= bound[fits].norm(), f"result {index}"


def units_of(terms, keywords):
    """The value and the gradient if each term and its slope were 1."""
    count = math.prod(terms)
    if keywords["reduction"] == "none":
        return 1, 1
    kept = keywords["mask"].expand(terms).sum().item() if "mask" in keywords else count
    share = 1 if keywords["reduction"] == "sum" else 1 / float(keywords.get("divisor", kept or 1))
    return kept * share, share


def roundoff_of(inputs):
    return FLOOR[torch.promote_types(inputs[0].dtype, torch.float32)]


@cases()
@given(data=st.data())
def test_any_call(case, device, data):
    case = data.draw(drawn.with_options(case))
    shape = data.draw(drawn.shapes(case, device))
    inputs = data.draw(drawn.inputs(case, shape, device))
    keywords = data.draw(drawn.keywords(case.term_shape(shape), device))
    function, roundoff = partial(case, **keywords), roundoff_of(inputs)
    if case.engine != "strips":
        guesses = [None, 2.0, 0.25] if has_halves(inputs) else [None, 1.75, 3.0]
        function = partial(function, expect_grad=data.draw(st.sampled_from(guesses)))
    elif inputs[0].dtype != torch.float64:
        roundoff = max(FLOOR[inputs[0].dtype] * inputs[0].is_cuda, PAIRWISE_FLOOR / 10)
    units = units_of(case.term_shape(shape), keywords)
    assert_near(
        function, partial(case.expected, **keywords), inputs, roundoff, units, case.has("ties")
    )


def plant_specials(data, case, inputs):
    """Returns a copy with some special values, and which terms hold one."""
    planted = [x.clone() for x in inputs]
    touched = torch.zeros(
        case.term_shape(inputs[0].shape), dtype=torch.bool, device=inputs[0].device
    )
    choices = [index for index in case.full if drawn.specials_for(case.makers[index])]
    place = st.tuples(*(st.integers(0, size - 1) for size in inputs[0].shape))
    for index, at in data.draw(
        st.lists(st.tuples(st.sampled_from(choices), place), min_size=1, max_size=4)
    ):
        planted[index][at] = data.draw(st.sampled_from(drawn.specials_for(case.makers[index])))
        touched[at[: touched.dim()]] = True
    return planted, touched


@cases("pointwise", "rowwise")
@given(data=st.data())
def test_special_values(case, device, data):
    shape = data.draw(drawn.shapes(case, device))
    clean = data.draw(drawn.inputs(case, shape, device, broadcasts=False))
    planted, touched = plant_specials(data, case, clean)
    wide = torch.promote_types(clean[0].dtype, torch.float32)

    # Dropped, they change no bit.
    reduction = data.draw(st.sampled_from(["none", "mean"]))
    dropping = partial(case, reduction=reduction, mask=~touched, out_dtype=wide)
    with poisoned_allocations():
        gots, wants = (
            value_and_gradients(dropping, [x.clone() for x in inputs])
            for inputs in (planted, clean)
        )
    torch.testing.assert_close(gots, wants, rtol=0, atol=0, equal_nan=True)

    # Kept, they give the terms of the reference in float64, which has the same rules for them.
    got = case(*planted, reduction="none", out_dtype=wide)
    with gpuloss.backend("torch"):
        want = case(*map(widened, planted), reduction="none", out_dtype=torch.float64)
    largest = max(
        x.nan_to_num(0, 0, 0).abs().max().item() for x in planted if x.is_floating_point()
    )
    tolerance = {"rtol": 100 * FLOOR[wide], "atol": 10 * FLOOR[wide] * max(largest, 1)}
    torch.testing.assert_close(got, want.to(wide), equal_nan=True, **tolerance)


def plain_token_stats(logits, target):
    log_p, kept = logits.log_softmax(-1), target != -100
    picked = log_p.gather(-1, (target * kept)[..., None])[..., 0]
    return torch.stack([picked, -(log_p.exp() * log_p).sum(-1), logits.logsumexp(-1)]) * kept


@given(data=st.data())
def test_any_token_statistics(device, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    tokens = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=2).map(tuple))
    classes, dtype = data.draw(drawn.WIDTHS), data.draw(st.sampled_from(FLOATS))
    logits = torch.randn(*tokens, classes, dtype=dtype, device=device)
    inputs = [data.draw(drawn.views(x)) for x in (logits, heads.labels(tokens, classes, device))]

    def fused(logits, target):
        return torch.stack(G.token_stats(logits, target)[:3])

    assert_near(fused, plain_token_stats, inputs, roundoff_of(inputs), (1, 1))


@heads.both_ways
@pytest.mark.parametrize("loss", ["cross_entropy", "token_stats", "distillation"])
@given(data=st.data())
def test_any_call_with_a_linear_layer(loss, device, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    tokens, features = (data.draw(st.integers(1, 70)),), data.draw(st.integers(1, 40))
    classes, dtype = data.draw(st.integers(2, 1100)), data.draw(st.sampled_from(FLOATS))
    made = heads.head(tokens, features, classes, dtype, device)
    keywords = data.draw(drawn.keywords(tokens, device))
    if loss == "cross_entropy":
        names = data.draw(st.sets(st.sampled_from(["label_smoothing", "softcap", "z_loss"])))
        options = {name: data.draw(drawn.OPTIONS[name]) for name in sorted(names)}
        own = {"options": heads.strips_of(data.draw(st.integers(1, 70)))}
        own["skip_ignored"] = data.draw(st.booleans())
        made.append(heads.labels(tokens, classes, device))
        function = partial(heads.CROSS_ENTROPY, **keywords, **options, **own)

        def oracle(*inputs):
            value = heads.CROSS_ENTROPY.expected(*inputs, **keywords, **options)
            return value.nan_to_num()  # a masked mean of nothing is 0

    elif loss == "token_stats":
        made.append(heads.labels(tokens, classes, device))
        keywords = {"reduction": "none"}

        def function(input, weight, bias, target):
            return torch.stack(G.linear_token_stats(input, weight, target, linear_bias=bias)[:3])

        def oracle(input, weight, bias, target):
            return plain_token_stats(input @ weight.T + bias, target)

    else:
        made = [*made[:2], *heads.head(tokens, features + 3, classes, dtype, device)[:2]]
        function = partial(G.linear_distillation_loss, **keywords)

        def oracle(input, weight, teacher, teacher_weight):
            logits = (input @ weight.T, teacher @ teacher_weight.T)
            return BY_NAME["distillation"].expected(*(2 * x for x in logits), **keywords)

    inputs = [data.draw(drawn.views(x)) for x in made]
    # The logits and their gradients are rounded to the inputs' dtype.
    value_unit, unit = units_of(tokens, keywords)
    units = (value_unit, unit / math.sqrt(classes))
    assert_near(function, oracle, inputs, FLOOR[dtype], units, cancelling=1)
