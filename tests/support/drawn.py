"""Hypothesis strategies for the calls of the table's losses."""

import math
from dataclasses import replace

import table
import torch
from compare import FLOATS, REDUCTIONS
from hypothesis import strategies as st

INF, NAN = math.inf, math.nan

# Around a packet, a tile, a warp's tiles and a block's.
WIDTHS = st.one_of(
    st.integers(2, 40),
    st.builds(int.__add__, st.sampled_from([64, 128, 512, 1024, 4096, 16384]), st.integers(-8, 8)),
)
MOST_ELEMENTS = {"cpu": 20_000, "cuda": 3_000_000}


def between(least, most):
    """Exact in float32, so that the kernels and the oracle get the same number."""
    return st.integers(math.ceil(least * 256), math.floor(most * 256)).map(lambda n: n / 256)


OPTIONS = {
    "beta": between(0.05, 0.95),
    "clip": between(0.05, 0.9),
    "clip_high": between(0.05, 0.9),
    "delta": between(0.1, 3),
    "dual_clip": between(2, 4),
    "label_smoothing": between(0, 1),
    "logit_scale": between(0.1, 3),
    "margin": between(0.05, 1),
    "num_bins": st.integers(2, 40),
    "scale": between(0.5, 10),
    "softcap": between(0.5, 30),
    "swap": st.booleans(),
    "temperature": between(0.5, 4),
    "z_loss": between(0, 0.1),
}

_ANY = [NAN, INF, -INF, 0.0, -0.0, 1.0, 1e-30, 90.0, -90.0, 3e4, -3e4]
_SPECIALS = {
    table.normal: _ANY,
    table.small: _ANY,
    table.advantages: _ANY,
    table.log_probabilities: [NAN, -INF, 0.0, -90.0, -3e4],
    table.positive: [NAN, 0.0, 1e-30, 3e4],
    table.counts: [NAN, 0.0, 1.0, 3e4],
    table.positive_counts: [NAN, 0.0, 1.0, 3e4],
    table.probabilities: [0.0, 1.0, 1e-30],
    table.distributions: [NAN, 0.0, 1.0],
}


def specials_for(maker):
    """None of them is bad data, which would end the process's use of the GPU."""
    return _SPECIALS.get(maker, [])


@st.composite
def with_options(draw, case):
    drawn = {name: draw(OPTIONS[name]) for name in case.options if name in OPTIONS}
    return replace(case, options=case.options | drawn)


@st.composite
def shapes(draw, case, device):
    if case.engine == "strips":
        return draw(st.integers(1, 600 if device.type == "cuda" else 60)), draw(st.integers(2, 300))
    shape = [draw(WIDTHS)]
    for _ in range(1 if case.has("matrix") else draw(st.integers(1, 3))):
        room = max(1, MOST_ELEMENTS[device.type] // math.prod(shape))
        # torch's multilabel margin, the oracle, takes long over many classes.
        most = min(room, 9) if case.name == "multilabel_margin" else room
        shape.insert(0, draw(st.one_of(st.integers(1, min(most, 9)), st.integers(1, most))))
    return tuple(shape)


@st.composite
def views(draw, x):
    """The values of `x` with any order of axes, gaps and offset. What lies between is NaN."""
    if draw(st.booleans()):
        return x
    strides, span = [0] * x.dim(), 1
    axes = range(x.dim() - 1, -1, -1)
    for axis in draw(st.one_of(st.just(axes), st.permutations(axes))):
        strides[axis] = span * draw(st.sampled_from([1, 1, 1, 2]))
        span = strides[axis] * x.shape[axis] + draw(st.sampled_from([0, 0, 1, 4]))
    offset = draw(st.integers(0, 8))
    memory = x.new_full((offset + span,), NAN if x.is_floating_point() else 1)
    return memory.as_strided(x.shape, strides, offset).copy_(x)


@st.composite
def narrowed(draw, x, axes):
    """With a size of 1 on some of `axes`."""
    for axis in axes:
        x = x.narrow(axis, 0, 1) if draw(st.booleans()) else x
    return x


@st.composite
def inputs(draw, case, shape, device, broadcasts=True):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    dtype = draw(st.sampled_from(FLOATS))
    made = case.inputs(shape, dtype, device)
    if dtype != torch.float64 and draw(st.booleans()):  # as under autocast
        made[1:] = [x.float() if x.is_floating_point() else x for x in made[1:]]
    axes = range(len(case.term_shape(shape)))
    for index in case.full[1:] if broadcasts and case.engine != "strips" else []:
        if draw(st.integers(0, 3)) == 0:
            few = draw(narrowed(made[index], axes))
            takes_it = case.has("broadcasts") or case.name == "negative_binomial"
            made[index] = few if takes_it else few.expand(shape)
    return [x if 0 in x.stride() else draw(views(x)) for x in made]


@st.composite
def keywords(draw, terms, device):
    """`terms` is the unreduced loss's shape."""
    drawn = {"reduction": draw(st.sampled_from(REDUCTIONS))}
    if draw(st.booleans()):
        mask = torch.rand(terms, device=device) < draw(st.sampled_from([0.8, 0.2]))
        drawn["mask"] = draw(views(draw(narrowed(mask, range(len(terms))))))
    if drawn["reduction"] == "mean" and draw(st.booleans()):
        drawn["divisor"] = draw(st.sampled_from([7.0, torch.tensor(7, device=device)]))
    return drawn
