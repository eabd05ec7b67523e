"""The library's own products, over their tiles, splits and edges. Other GPUs run the same sizes."""

import math

import pytest
import torch
from compare import (
    assert_same_bits,
    error,
    halves,
    has_own_products,
    leaves,
    poison_free_memory,
    upstream_for,
    value_and_gradients,
    widened,
)
from heads import CROSS_ENTROPY, LOG_PROBS, head, labels, profiled, strips_of

from gpuloss import functional as G

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("_in_strips")]
BOUNDS = {torch.bfloat16: 4e-3, torch.float16: 1e-3}

# Tokens, features, classes and a strip's rows.
SIZES = [
    (1, 8, 2, None),
    (129, 72, 193, None),
    (257, 200, 385, 100),
    (300, 64, 50257, None),  # the input's gradient is split
    (9000, 64, 200, None),  # the weight's is
    (9000, 64, 200, 4000),
    (4000, 896, 300, None),  # each width of tile
    (4000, 1024, 300, None),
    (1000, 1152, 4001, 256),  # a half gradient is added to
    (3000, 1152, 4001, 256),  # float32 sums are
    (600, 128, 151669, None),
]


def inputs_of(tokens, features, classes, dtype, share_kept):
    target = torch.randint(classes, (tokens,), device="cuda")
    dropped = torch.rand(tokens, device="cuda") >= share_kept
    dropped[0] = share_kept == 0
    return [*head((tokens,), features, classes, dtype, "cuda"), target.masked_fill(dropped, -100)]


@halves
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("share_kept", [1, 0.4, 0.01, 0])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("fused", [True, False])
def test_sizes(dtype, sizes, share_kept, reduction, fused):
    """A cap with smoothing takes the rowwise engine between the same products."""
    inputs = inputs_of(*sizes[:3], dtype, share_kept)
    keywords = {"reduction": reduction} | ({} if fused else {"softcap": 9, "label_smoothing": 0.1})
    keywords |= {"divisor": 3} if reduction == "mean" else {}
    want = value_and_gradients(CROSS_ENTROPY.expected, list(map(widened, inputs)), **keywords)
    inputs[0][inputs[3] < 0] = math.nan
    keywords |= {"options": strips_of(sizes[3]), "out_dtype": torch.float32}
    poison_free_memory("cuda", [*inputs[:3], torch.empty(2**25, device="meta")])
    got = value_and_gradients(CROSS_ENTROPY, inputs, **keywords)
    assert error(got[0], want[0]) < 1e-5
    # A few numbers' roundings do not average out.
    slack = 1 if (inputs[3] >= 0).sum() >= 20 else 2
    assert max(map(error, got[1:3], want[1:3])) < slack * BOUNDS[dtype]
    assert error(got[3], want[3]) < 2 * BOUNDS[dtype]  # most classes' have one term, all alike
    assert_same_bits(value_and_gradients(CROSS_ENTROPY, inputs, **keywords), got)


@halves
@pytest.mark.parametrize("sizes", [(1, 8, 2), (300, 72, 193), (1100, 64, 150001)], ids=str)
@pytest.mark.parametrize("share_kept", [1, 0.4, 0])
@pytest.mark.parametrize("trained", [(0, 1, 2), (0,)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("distance", [1, 0.02])
def test_distillation_from_a_frozen_teacher(dtype, sizes, share_kept, trained, reduction, distance):
    *student, target = inputs_of(*sizes, dtype, share_kept)
    teacher = [student[0] + distance * torch.randn_like(student[0]), *student[1:]]
    if sizes[2] > 2:
        student[2] = teacher[2] = student[2].index_fill(0, target.new_tensor([1]), -math.inf)

    def loss(*given, widen=lambda x: x):
        x, w, b = (*given, *map(widen, student[len(given) :]))
        keywords = {"student_bias": b, "teacher_bias": widen(teacher[2]), "temperature": 0.8}
        keywords |= {"mask": target >= 0, "reduction": reduction}
        keywords |= {"divisor": 0.01} if reduction == "mean" else {}
        return G.linear_distillation_loss(x, w, *map(widen, teacher[:2]), **keywords)

    def upstream(value):
        return upstream_for(value) * (64 if value.dim() else 1)  # a loss scale, for float16

    given = student[: len(trained)]
    want = value_and_gradients(loss, list(map(widened, given)), upstream, widen=widened)
    student[0][target < 0] = math.nan
    poison_free_memory("cuda", [torch.empty(2**27, device="meta")])
    got = value_and_gradients(loss, given, upstream)
    assert error(got[0], want[0]) < 2e-4
    assert max(map(error, got[1:], want[1:])) < 2 * BOUNDS[dtype]


@halves
def test_hopper_takes_them_by_default_and_reads_no_logit(dtype):
    inputs = inputs_of(300, 64, 1000, dtype, 0.5)
    names = [event.name for event in profiled(lambda: value_and_gradients(LOG_PROBS, inputs))]
    assert any("hopper_product" in name for name in names) == has_own_products()
    assert any("rowwise" in name or "aten::mm" in name for name in names) != has_own_products()


@pytest.mark.parametrize("layout", ["transposed", "offset", "padded", "odd", "strided input"])
def test_layouts(layout):
    input, weight, bias, target = inputs_of(
        300, 61 if layout == "odd" else 64, 1001, torch.half, 0.5
    )
    if layout == "transposed":
        weight = weight.T.contiguous().T
    elif layout in ("offset", "padded"):
        first = 3 if layout == "offset" else 8
        weight = torch.nn.functional.pad(weight, (first, 16 - first), value=math.nan)
        weight = weight[:, first : first + 64]
    elif layout == "strided input":
        input = input.T.contiguous().T
    inputs = [input, weight, bias, target]
    want = value_and_gradients(LOG_PROBS.expected, list(map(widened, inputs)))
    assert max(map(error, value_and_gradients(LOG_PROBS, inputs), want)) < 1e-3


@pytest.mark.parametrize("case", [CROSS_ENTROPY, LOG_PROBS], ids=["mean", "log_probs"])
def test_a_graph_follows_the_count_of_kept_tokens(case):
    inputs = inputs_of(5000, 128, 33000, torch.bfloat16, 1)
    value_and_gradients(case, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = value_and_gradients(case, inputs)
    for share_kept in (0.5, 0.001, 1):
        inputs[3].copy_(inputs_of(5000, 8, 33000, torch.bfloat16, share_kept)[3])
        graph.replay()
        assert_same_bits(got, value_and_gradients(case, inputs))


@pytest.mark.xdist_group("large")
def test_no_grad_writes_no_logits_and_a_frozen_head_keeps_none():
    input, weight, _ = head((8192,), 256, 65536, torch.bfloat16, "cuda")
    target, before = labels((8192,), 65536, "cuda"), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    G.linear_log_probs(input, weight, target)
    assert torch.cuda.max_memory_allocated() - before < (2**24 if has_own_products() else 2**29)
    before = torch.cuda.memory_allocated()
    log_probs = G.linear_log_probs(*leaves([input]), weight, target)
    assert torch.cuda.memory_allocated() - before < 2 * input.nbytes + 2**21
    assert log_probs.requires_grad


@pytest.mark.xdist_group("large")
def test_more_than_2_31_slopes_in_a_strip():
    tokens, classes = 8448, 262144
    input, weight, _ = head((tokens,), 16, classes, torch.bfloat16, "cuda")
    inputs = [input, weight, torch.randint(classes, (tokens,), device="cuda")]
    whole, in_strips = (
        value_and_gradients(G.linear_cross_entropy, inputs, options=strips_of(rows))
        for rows in (tokens, 2048)
    )
    assert all(error(a, b.double()) < 4e-3 for a, b in zip(whole, in_strips, strict=True))
