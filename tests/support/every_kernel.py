"""Launches every kernel of the build on small inputs, for compute-sanitizer. See `make sanitize`.

`python tests/support/every_kernel.py 2 4` takes the second of four shares of the calls.
"""

import contextlib
import itertools
import os
import sys
import warnings
from functools import partial
from unittest import mock

import heads
import torch
from detection import ANCHORS, BOXES, SOFT_FOCAL
from layouts import LAYOUTS
from segmentation import COMBINED, MAP_LAYOUTS, labels, scores, shares
from sequences import CTC, JOINT, RNNT, SEQUENCES, end_to_end
from table import BY_NAME, CASES, channels_first, classes_or_ignored, distributions, normal
from two_passes import in_two_passes

import gpuloss
from gpuloss import functional as G
from gpuloss._runtime.heads import dispatch

HALF, BFLOAT, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
NONE, GUESS, WRONG_GUESS = {"reduction": "none"}, {"expect_grad": 1.0}, {"expect_grad": 2.0}

# Shape, dtype, layout, keywords, and whether there is a mask.
INSTANCES = [
    ((6, 40), SINGLE, "contiguous", {}, False),
    ((9, 1031), BFLOAT, "contiguous", NONE, True),
    ((7, 37), HALF, "every_other", {}, True),
    ((7, 1037), HALF, "every_other", {}, True),
    ((5, 37), DOUBLE, "transposed", {}, False),
    ((5, 2052), SINGLE, "contiguous", GUESS, True),
]
# A pointwise loss lays these end to end, but in float64.
SHORT_ROWS = [((1501, 3), dtype, "unaligned_slice", {}, True) for dtype in (BFLOAT, DOUBLE)]
LONG_ROWS = [
    ((3, 40003), BFLOAT, "contiguous", WRONG_GUESS, False),
    ((2, 70001), SINGLE, "offset", {}, False),
    ((3, 2051), HALF, "offset", {}, False),
]
# In a cluster, which uses each box of its inboxes again, and in parts that a last launch merges.
SHARED_ROWS = [((200, 131072), BFLOAT, "contiguous", keywords, True) for keywords in ({}, GUESS)]
# These take clusters of over 8 blocks. The synccheck of CUDA 13.0 crashes on more than a few of
# those, whatever the kernel.
WIDE_CLUSTERS = [
    (2 if os.environ.get("SANITIZER") == "synccheck" else rows, width)
    for rows, width in [(50, 70001), (9, 262144)]
]
PAST_A_CLUSTER = [((2, 300001), SINGLE, "contiguous", {}, False)]
PACKED_PAST_A_CLUSTER = [((2, 300004), SINGLE, "contiguous", {}, False)]
TWO_PASSES = ("chi_square", "js", "js_skewed", "total_variation", "hellinger", "focal_soft")
# So many that a block takes several in turn, and reuses its shared memory.
MANY_ROWS = [((1100, 4099), BFLOAT, "contiguous", keywords, True) for keywords in ({}, GUESS)]
# So many that a part of a warp takes each, in several chunks, or a block takes several sheets.
SHARED_WARPS = [((40001, width), BFLOAT, "contiguous", {}, True) for width in (256, 300)]
IMAGES = [
    (shape, dtype, layout, keywords, True)
    for shape, dtype, layout in [
        *(((2, 4, 8, 19), dtype, "channels_first") for dtype in (HALF, BFLOAT, SINGLE)),
        ((2, 4, 8, 40), BFLOAT, "channels_first"),
        ((3, 5, 61, 21), BFLOAT, "channels_first"),
        ((8201, 5), SINGLE, "contiguous"),
    ]
    for keywords in ({}, WRONG_GUESS)
]
# Classes for each kernel.
OVERLAPS = [
    *((classes, DOUBLE, "contiguous") for classes in (1, 7)),
    *itertools.product((1, 2, 4, 6, 19, 105, 512), (HALF, SINGLE), ("contiguous", "channels_last")),
    *((7, BFLOAT, layout) for layout in MAP_LAYOUTS),
]
# Dtype, layout, classes and reduction.
LATTICES = [
    (SINGLE, "contiguous", 29, "mean"),
    (BFLOAT, "offset", 1029, "none"),
    (HALF, "every_other", 131, "mean"),
    (HALF, "every_other", 1037, "mean"),
    (DOUBLE, "contiguous", 5, "none"),
]
# Tokens, features, classes and a strip's rows.
TILES = [(300, 72, 4001, 256), (4000, 64, 200, 4000), (4000, 896, 40, 4000), (4000, 1024, 40, 4000)]
PAIRS = [
    ((21, 13), SINGLE, "transposed", NONE, True),
    ((21, 13), DOUBLE, "contiguous", {}, False),
    *(((531, 261), dtype, "contiguous", {}, True) for dtype in (HALF, BFLOAT, SINGLE)),
    *(((1030, 517), dtype, "contiguous", {}, True) for dtype in (HALF, BFLOAT)),
    ((1030, 1030), SINGLE, "contiguous", {}, False),
]


def step(function, inputs, device, layout="contiguous", **keywords):
    """Returns the result and the gradients. Inputs move as they are, in memory of their size."""
    moved = [x.to(device) for x in inputs]
    moved = channels_first(moved) if layout == "channels_first" else map(LAYOUTS[layout], moved)
    moved = [x.detach().requires_grad_(x.is_floating_point()) for x in moved]
    results = function(*moved, **keywords)
    result = results if torch.is_tensor(results) else results[0]
    result.backward(torch.ones_like(result))
    return [result.detach(), *(x.grad for x in moved if x.grad is not None)]


def step_of_case(way, case, shape, dtype, layout, keywords, masked, device):
    mask = (torch.rand(case.term_shape(shape)) < 0.8).to(device) if masked else None
    return step(way(case), case.inputs(shape, dtype), device, layout, mask=mask, **keywords)


def step_of_statistics(function, makers, shape, dtype, layout, _keywords, _masked, device):
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in (m(shape) for m in makers)]
    return step(function, inputs, device, layout)


def shard_sums(softcap, logits, masses, classes):
    parameters, dtype = [-100, 0, 0, 1, softcap], torch.promote_types(logits.dtype, SINGLE)
    inputs = [logits, masses, classes]
    return torch.ops.gpuloss.loss("shard_sums", inputs, parameters, -1, 0, None, None, None, dtype)


def step_of_summed_gradients(shape, dtype, device):
    x, counts, theta, logits = BY_NAME["zero_inflated"].inputs(shape, dtype)
    return step(BY_NAME["zero_inflated"], [x, counts, theta[0], logits[0, 0]], device)


def step_with_a_weight_per_element(device):
    """A class weight's gradient is summed, which takes two passes."""
    x, y, weight = BY_NAME["multilabel_soft_weighted"].inputs((5, 2052), SINGLE)
    return step(BY_NAME["multilabel_soft_weighted"], [x, y, weight.repeat(5, 1)], device)


def step_of_a_weighted_focus(way, device):
    weight = torch.rand(5, device=device)
    return step(way(SOFT_FOCAL), SOFT_FOCAL.inputs((1, 5, 2048), SINGLE), device, weight=weight)


def step_of_one_side(shape, dtype, device):
    p, q = BY_NAME["js"].inputs(shape, dtype)
    return step(lambda q: BY_NAME["js"](p.to(device), q), [q], device)


def step_of_a_head(dtype, reduction, device):
    inputs = [*heads.head(dtype=dtype), heads.labels()]
    options = {"options": heads.strips_of(16), "reduction": reduction}
    return step(lambda *x: 3 * heads.CROSS_ENTROPY(*x, **options), inputs, device)


def step_of_many_tiles(dtype, tokens, features, classes, strip_rows, device):
    """On Hopper, the sizes choose each width of tile, and products that are split."""
    inputs = [*heads.head((tokens,), features, classes, dtype), heads.labels((tokens,), classes)]
    return step(heads.CROSS_ENTROPY, inputs, device, options=heads.strips_of(strip_rows))


def step_of_log_probs(dtype, listed, device):
    inputs = [*heads.head((300,), dtype=dtype), heads.labels((300, *listed))]
    return step(heads.LOG_PROBS, inputs, device, softcap=5.0)


def step_of_distillation(dtype, classes, softcap, device):
    student, teacher = (heads.head(classes=classes, dtype=dtype)[:2] for _ in range(2))
    keywords = {"student_softcap": softcap, "mask": torch.arange(37, device=device) % 4 > 0}
    frozen = [x.to(device) for x in teacher]
    with mock.patch.object(dispatch, "is_small", return_value=False):
        return step(lambda *x: G.linear_distillation_loss(*x, *frozen, **keywords), student, device)


def step_of_boxes(way, case, dtype, layout, device):
    """With so short an inner axis they fill no sheet, unless the axes merge."""
    inputs = case.inputs((301, 4, 4), dtype)

    def of_three(*tensors):
        return way(case)(*(x[:, :3] for x in tensors))

    return step(way(case), inputs, device, layout) + step(of_three, inputs, device, layout)


def step_of_anchors(way, shape, dtype, layout, device):
    """Without a mask for each element, a reduced loss is rowwise."""
    return step(way(ANCHORS), ANCHORS.inputs(shape, dtype), device, layout)


def step_of_overlaps(shape, dtype, layout, dense, device):
    x, y = scores(shape, dtype), shares(shape, dtype) if dense else labels(shape, torch.uint8)
    inputs = [MAP_LAYOUTS[layout](each.to(device)) for each in (x, y)]
    mask = (torch.rand(shape[0], *shape[2:]) < 0.8).to(device)
    activation = "sigmoid" if shape[1] % 2 and dense else "softmax"
    return step(COMBINED, inputs, device, mask=mask, activation=activation)


def step_of_sequences(case, shape, dtype, layout, reduction, device):
    inputs, mask = case.inputs(shape, dtype), torch.arange(shape[0], device=device) != 1
    if case is CTC and reduction == "none":
        inputs[1] = end_to_end(inputs[1], inputs[3])
    return step(case, inputs, device, layout, mask=mask, reduction=reduction)


def variants_of(case):
    if case.engine != "rowwise":
        return PAIRS if case.engine == "strips" else INSTANCES + SHORT_ROWS
    many = case.has("sample") or case.name in ("js", "distillation", "multilabel_soft_weighted")
    rare = IMAGES * case.has("images") + MANY_ROWS * many + SHARED_WARPS * (case.name == "ce")
    rare += SHARED_ROWS * (case.name in ("ce", "js")) + PAST_A_CLUSTER * (case.name in TWO_PASSES)
    rare += PACKED_PAST_A_CLUSTER * (case.name == "focal_soft_weighted")
    return INSTANCES + LONG_ROWS + rare


def calls():
    """Each takes the device, and returns what it computed."""
    for case in [*CASES, ANCHORS, SOFT_FOCAL]:
        for way in (partial, in_two_passes):
            yield from (partial(step_of_case, way, case, *variant) for variant in variants_of(case))
    for way, variant in itertools.product((partial, in_two_passes), INSTANCES + LONG_ROWS):
        yield partial(step_of_anchors, way, *variant[:3])
    for way, case in itertools.product((partial, in_two_passes), BOXES[-2:]):
        for dtype, layout in [(SINGLE, "contiguous"), (HALF, "every_other"), (DOUBLE, "offset")]:
            yield partial(step_of_boxes, way, case, dtype, layout)
    for classes, dtype, layout in OVERLAPS:
        for dense in (True, False)[:classes]:
            yield partial(step_of_overlaps, (2, classes, 37, 29), dtype, layout, dense)
    for layout in ("contiguous", "channels_last"):  # so that a block takes several sheets
        yield partial(step_of_overlaps, (1, 105, 401, 401), BFLOAT, layout, False)
    for case, (dtype, layout, classes, reduction) in itertools.product(SEQUENCES, LATTICES):
        yield partial(step_of_sequences, case, (3, 41, 14, classes), dtype, layout, reduction)
    for case, dtype in itertools.product((CTC, RNNT, JOINT), (SINGLE, DOUBLE)):  # in two panels
        shape = (2, 3 if case.transduces else 700, 520, 9)
        yield partial(step_of_sequences, case, shape, dtype, "contiguous", "sum")
    statistics = [
        (partial(G.token_stats, softcap=softcap), (normal, classes_or_ignored))
        for softcap in (None, 2.0)
    ]
    makers = (normal, distributions, classes_or_ignored)
    statistics += [(partial(shard_sums, softcap), makers) for softcap in (0, 2)]
    for function, makers in statistics:
        for variant in INSTANCES + LONG_ROWS:
            yield partial(step_of_statistics, function, makers, *variant)
    yield step_with_a_weight_per_element
    yield from (partial(step_of_a_weighted_focus, way) for way in (partial, in_two_passes))
    for dtype in (BFLOAT, SINGLE):
        shapes = [(20001, 19), (900, 1029), *WIDE_CLUSTERS]
        yield from (partial(step_of_one_side, shape, dtype) for shape in shapes)
    for dtype in (BFLOAT, SINGLE, DOUBLE):
        for shape in [(64, 64), (700, 12), (300, 1031)]:
            yield partial(step_of_summed_gradients, shape, dtype)
        yield from (partial(step_of_a_head, dtype, reduction) for reduction in ("mean", "none"))
    for dtype in (HALF, BFLOAT):
        yield from (partial(step_of_many_tiles, dtype, *sizes) for sizes in TILES)
        yield from (partial(step_of_log_probs, dtype, listed) for listed in ((), (3,)))
    for dtype, classes in [(HALF, 53), (BFLOAT, 64), (DOUBLE, 53)]:
        yield from (partial(step_of_distillation, dtype, classes, cap) for cap in (None, 3.0))


@contextlib.contextmanager
def products_by_numpy(dispatch_key):
    """The sanitizers crash in cuBLAS's half products, or miss what those write."""

    def addmm(addend, a, b, _dtype=None, *, beta=1, alpha=1, out):
        product = a.cpu().double().numpy() @ b.cpu().double().numpy()
        return out.copy_(torch.from_numpy(product) + (0 if addend is None else addend.cpu()))

    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for overload in ("out", "dtype_out"):
            library.impl(f"mm.{overload}", partial(addmm, None), dispatch_key)
            library.impl(f"addmm.{overload}", addmm, dispatch_key)
        yield


def main(share=1, shares=1):
    torch.manual_seed(0)
    chosen = list(calls())[share - 1 :: shares]
    with gpuloss.backend("native"), products_by_numpy("CUDA"):
        for call in chosen:
            assert all(result.cpu().isfinite().all() for result in call("cuda")), call
    print(f"{len(chosen)} steps")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
