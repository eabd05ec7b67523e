"""The losses with a linear layer, under the rest of torch."""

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
from heads import CROSS_ENTROPY, both_ways, head, in_strips, labels, products, strips_of
from test_linear_tokens import DISTILLATION, STATS, pair
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import gpuloss
from gpuloss import functional as G

pytestmark = both_ways

cases = pytest.mark.parametrize(
    "case", [CROSS_ENTROPY, STATS, DISTILLATION], ids=lambda case: case.name
)


def inputs_of(case, device, tokens=(9,), dtype=torch.float64):
    if case is DISTILLATION:
        return pair(tokens, dtype, device)
    return [*head(tokens, dtype=dtype, device=device), labels(tokens, device=device)]


@cases
def test_backward_twice(case, device):
    inputs = leaves(inputs_of(case, device, dtype=torch.bfloat16))
    total = case(*inputs).sum() * 0.3
    first = torch.autograd.grad(total, inputs[:3], retain_graph=True)
    only_weight = torch.autograd.grad(total, inputs[1], retain_graph=True)
    assert_same_bits(torch.autograd.grad(total, inputs[:3]), first)
    assert_same_bits(only_weight, first[1:2])
    with pytest.raises(RuntimeError, match="a second time"):
        total.backward()


@cases
def test_higher_and_batched_derivatives(case, device):
    input, weight, *rest = inputs_of(case, device, (3,))
    tangent = torch.randn_like(input)

    def derivatives(loss):
        def total(x, w=weight):
            return loss(x, w, *rest).square().sum()

        x, w = leaves([input, weight])
        (slope,) = torch.autograd.grad(total(x, w), x, create_graph=True)
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(total(forward_ad.make_dual(input, tangent))).tangent
        upstreams = torch.arange(3.0, device=device).double()
        return [
            torch.autograd.grad(slope.square().sum(), (x, w)),
            torch.autograd.grad(total(x, w), w, upstreams, is_grads_batched=True),
            torch.func.vmap(torch.func.grad(total))(torch.stack([input, tangent])),
            dual,
        ]

    torch.testing.assert_close(derivatives(case), derivatives(case.expected))


@cases
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_and_offloading(case, reentrant, device):
    inputs = inputs_of(case, device)
    want = value_and_gradients(case, inputs)
    with torch.autograd.graph.save_on_cpu():
        assert_same_bits(value_and_gradients(case, inputs), want)
    plain, kept = leaves(inputs), leaves(inputs)
    (case(*plain).sum() * 3).backward()
    (checkpoint(case, *kept, use_reentrant=reentrant).sum() * 3).backward()
    assert_same_bits([x.grad for x in kept[:3]], [x.grad for x in plain[:3]])


@cases
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_compiles_whole_and_once_for_all_sizes(case, dtype, device):
    torch.compiler.reset()
    function = case.func
    compiled = torch.compile(
        lambda *x: function(*x, skip_ignored=True) * 2, fullgraph=True, dynamic=True
    )
    for stance, tokens in (("default", (2, 11)), ("fail_on_recompile", (3, 301))):
        inputs = inputs_of(case, device, tokens, dtype)
        with torch.compiler.set_stance(stance):
            got = value_and_gradients(compiled, inputs)
        torch.testing.assert_close(got, value_and_gradients(lambda *x: case(*x) * 2, inputs))


def test_compiled_step_has_three_products(device):
    torch.compiler.reset()
    input, weight, _ = leaves(head(device=device))
    target = labels(device=device)
    compiled = torch.compile(G.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    compiled(input, weight, target).backward()
    assert products(lambda: compiled(input, weight, target).backward()) == 3


def test_exported_module_trains(device):
    module = gpuloss.LinearCrossEntropyLoss(24, 53, bias=True, device=device)
    inputs = (head(device=device)[0], labels(device=device))
    exported = torch.export.export(module, inputs).module()
    torch.testing.assert_close(
        value_and_gradients(exported, inputs), value_and_gradients(module, inputs)
    )


@in_strips
@reductions
def test_opcheck(reduction, device):
    input, weight, bias = leaves(head(device=device))
    code, tensors = (
        ["none", "mean", "sum"].index(reduction),
        [input, labels(device=device), weight, bias],
    )
    call = (
        "cross_entropy",
        tensors,
        [True],
        [-100, 0.1, 0, 1, 0],
        code,
        None,
        None,
        input.dtype,
        None,
        8,
    )
    guess = (input.new_ones(()), 0b1101) if code else (None, 0)
    torch.library.opcheck(torch.ops.gpuloss.heads_loss.default, (*call, *guess))


@cases
def test_meta_tensors(case):
    inputs = inputs_of(case, "cpu")
    got = value_and_gradients(case, [x.to("meta") for x in inputs], skip_ignored=True)
    assert [x.shape for x in got] == [x.shape for x in value_and_gradients(case, inputs)]


def test_subclass_falls_back(device):
    input, *rest = inputs_of(CROSS_ENTROPY, device)
    with pytest.raises(gpuloss.UnsupportedError, match="TwoTensor"):
        CROSS_ENTROPY(TwoTensor(input, input.clone()), *rest)
    with gpuloss.backend("auto"):
        got = CROSS_ENTROPY(TwoTensor(input, input.clone()), *rest)
    torch.testing.assert_close(got.a, CROSS_ENTROPY.expected(input, *rest))


@pytest.mark.cuda
@cases
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cuda_graph_without_synchronisation(case, dtype):
    inputs = inputs_of(case, "cuda", (300,), dtype)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        value_and_gradients(case, inputs)
    with torch.cuda.graph(graph, stream=stream):
        got = value_and_gradients(case, inputs, skip_ignored=True)
    inputs[0].normal_()
    graph.replay()
    every = torch.ones(300, dtype=torch.bool, device="cuda")  # like skipping, it takes no shortcut
    assert_same_bits(got, value_and_gradients(case, inputs, mask=every))


@pytest.mark.cuda
def test_skipping_synchronises_once():
    inputs = inputs_of(CROSS_ENTROPY, "cuda", (300,))
    value_and_gradients(CROSS_ENTROPY, inputs, skip_ignored=True)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            value_and_gradients(
                CROSS_ENTROPY, inputs, skip_ignored=True, mask=inputs[3] > 9, divisor=3
            )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(caught) == 1


@in_strips
@pytest.mark.cuda
@pytest.mark.xdist_group("large")
@cases
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("tokens", "classes"), [(2200, 50257), (300, 131072)])
def test_long_rows(case, dtype, tokens, classes):
    """Several blocks share each row, whose gradient replaces it."""
    inputs = head((tokens,), 32, classes, dtype, "cuda")
    rest = (
        head((tokens,), 16, classes, dtype, "cuda")
        if case is DISTILLATION
        else [labels((tokens,), classes, "cuda")]
    )
    assert_accurate(case, [*inputs, *rest], **({} if case is STATS else {"expect_grad": 1.75}))


@in_strips
@pytest.mark.cuda
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("tokens", [8192, 16384, 81920])
def test_memory_is_bounded_and_the_weights_gradient_accurate(tokens):
    features, classes = 2048, 32768
    input, weight, _ = leaves(head((tokens,), features, classes, torch.bfloat16, "cuda"))
    target = (classes ** torch.rand(tokens, device="cuda")).long() - 1  # as skewed as text
    G.linear_cross_entropy(input[:64], weight, target[:64], options=strips_of(8)).backward()
    input.grad = weight.grad = None
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    (G.linear_cross_entropy(input, weight, target) / 3).backward()
    beyond = torch.cuda.max_memory_allocated() - before - input.nbytes - weight.nbytes
    assert beyond < {8192: 1, 16384: 2, 81920: 2}[tokens] * weight.nbytes + 2**25

    exact, eager = torch.zeros(2, classes, features, device="cuda", dtype=torch.float64)
    for rows, classes_of_rows in zip(input.detach().split(4096), target.split(4096), strict=True):
        for total, dtype in ((exact, torch.float64), (eager, torch.bfloat16)):
            logits = (rows.to(dtype) @ weight.detach().to(dtype).T).requires_grad_()
            loss = torch.nn.functional.cross_entropy(logits, classes_of_rows, reduction="sum")
            total += torch.autograd.grad(loss / (3 * tokens), logits)[0].double().T @ rows.double()
    assert error(weight.grad, exact) <= 2 * error(eager.bfloat16(), exact)
