"""Higher derivatives, torch.func, torch.compile and the dispatcher's own checks."""

import gc

import numpy as np
import pytest
import torch
from compare import assert_accurate, assert_same_bits, leaves, reductions, value_and_gradients
from table import BY_NAME, cases
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gpuloss
from gpuloss import functional as G


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


class Recorder(TorchDispatchMode):
    """Records calls of gpuloss's ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "gpuloss":
            self.calls[op] = args
        return op(*args, **(kwargs or {}))


def differentiable(case, device):
    """The inputs to differentiate by, and the loss as a function of those alone."""
    inputs = case.inputs((6, 4), torch.float64, device)
    if case.name == "gaussian":
        inputs[2] += 0.25  # below eps, torch's gradient is not the value's derivative
    chosen = [
        i
        for i, x in enumerate(inputs)
        if x.is_floating_point() and i not in case.constant and case.makers[i].__name__ != "signs"
    ]

    def loss(*variables, **keywords):
        replaced = dict(zip(chosen, variables, strict=True))
        return case(*(replaced.get(i, x) for i, x in enumerate(inputs)), **keywords)

    return leaves(inputs[i] for i in chosen), loss


@cases()
@reductions
@pytest.mark.parametrize("masked", [False, True])
def test_gradcheck(case, reduction, masked, device):
    inputs, loss = differentiable(case, device)
    mask = (torch.rand(case.term_shape((6, 4))) < 0.8).to(device) if masked else None

    def function(*inputs):
        return loss(*inputs, reduction=reduction, mask=mask)

    options = {"fast_mode": True, "nondet_tol": 1e-12}  # the reference scatters with atomics
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_grad=True, **options
    )
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@cases(only="broadcasts")
def test_double_backward_when_one_input_comes_from_the_other(case, device):
    x = case.inputs(dtype=torch.float64, device=device)[0].abs().requires_grad_()

    def penalty_gradient(function):
        (gradient,) = torch.autograd.grad(function(x, x * x + 0.3) * x.sum(), x, create_graph=True)
        return gradient, torch.autograd.grad(gradient.square().sum(), x)[0]

    torch.testing.assert_close(penalty_gradient(case), penalty_gradient(case.expected))


@cases()
def test_torch_func(case, device):
    """Against plain autograd, since some of torch's own losses fail under these transforms."""
    x, *rest = case.inputs((6, 4), torch.float64, device)
    other, tangent = case.inputs((6, 4), torch.float64, device), torch.randn_like(x)

    def loss(x):
        return case(x, *rest)

    wants = [value_and_gradients(case.expected, inputs)[:2] for inputs in ([x, *rest], other)]
    values, gradients = (torch.stack(parts) for parts in zip(*wants, strict=True))
    gradients /= 1.75
    batches = [torch.stack(pair) for pair in zip([x, *rest], other, strict=True)]
    torch.testing.assert_close(torch.func.grad(loss)(x), gradients[0])
    torch.testing.assert_close(torch.func.vmap(case)(*batches), values)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(case))(*batches), gradients)
    slope = (gradients[0] * tangent).sum()
    torch.testing.assert_close(torch.func.jvp(loss, (x,), (tangent,)), (values[0], slope))
    hessian = torch.autograd.functional.hessian(loss, x)
    torch.testing.assert_close(torch.func.hessian(loss)(x), hessian)


@cases()
def test_vmap_over_a_backward_pass(case, device):
    inputs = leaves(case.inputs((6, 4), torch.float64, device))

    terms = case(*inputs, reduction="none")

    def gradient(upstream):
        return torch.autograd.grad(terms, inputs[0], upstream, retain_graph=True)[0]

    upstreams = torch.randn(2, *terms.shape, dtype=terms.dtype, device=device)
    want = torch.stack([gradient(upstream) for upstream in upstreams])
    torch.testing.assert_close(torch.func.vmap(gradient)(upstreams), want)


@cases(only="sample")
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_opcheck(case, reduction, device):
    inputs = leaves(x.t().contiguous().t() for x in case.inputs(device=device))
    mask = (torch.rand(case.term_shape()) < 0.8).to(device)
    with Recorder() as recorder:
        case(*inputs, reduction=reduction, mask=mask).sum().backward()
    ops = torch.ops.gpuloss
    reads_again = case.engine == "strips" and reduction == "none"
    backward = ops.loss_backward if reads_again else ops.scaled_gradient
    assert set(recorder.calls) == {ops.loss_forward.default, backward.default}
    name, _, *rest = recorder.calls[ops.loss_forward.default][:9]
    inputs = [x.detach() if i in case.constant else x for i, x in enumerate(inputs)]
    torch.library.opcheck(ops.loss.default, (name, inputs, *rest))
    for op, arguments in recorder.calls.items():
        torch.library.opcheck(
            op, torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, arguments)
        )


@cases()
def test_compile_fullgraph_runs_the_kernels(case, device):
    counter, compilations = CompileCounterWithBackend("aot_eager"), set()
    compiled = torch.compile(case.function, fullgraph=True, backend=counter, dynamic=True)
    for shape, divisor in [((9, 12), 3), ((14, 20), 5), ((11, 7), 6)]:
        inputs = case.inputs(shape, device=device)
        keywords = {
            "mask": (torch.rand(case.term_shape(shape)) < 0.8).to(device),
            "divisor": divisor,
        }
        got = value_and_gradients(lambda *x, **k: case.call(compiled, x, **k), inputs, **keywords)
        assert_same_bits(got, value_and_gradients(case, inputs, **keywords))
        compilations.add(counter.frame_count)
    assert len(compilations) == 1


@cases()
def test_compile_fullgraph_with_torch_ops(case):
    with gpuloss.backend("torch"):
        compiled = torch.compile(case.function, fullgraph=True, backend="eager", dynamic=True)
        inputs = case.inputs()
        for keywords in [{}, {"mask": torch.rand(case.term_shape()) < 0.8}]:
            got = case.call(compiled, inputs, **keywords)
            torch.testing.assert_close(got, case.expected(*inputs, **keywords))


@cases(only="sample")
@pytest.mark.cuda
def test_compile_with_cuda_graphs(case):
    compiled = torch.compile(case.function, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # it records on the second call, and replays from then on
        inputs = case.inputs((300, 200), device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        got = value_and_gradients(lambda *x: case.call(compiled, x), inputs)
        assert_same_bits(got, value_and_gradients(case, inputs))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@cases()
@pytest.mark.parametrize("strict", [False, True])
def test_export(case, strict):
    class Model(torch.nn.Module):
        def forward(self, inputs):
            return function(
                *inputs[:count],
                **case.options,
                **dict(zip(case.named, inputs[count:], strict=True)),
            )

    function, count = case.function, len(case.makers) - len(case.named)
    inputs = case.inputs()
    shapes = [{0: torch.export.Dim.DYNAMIC} if x.shape[:1] == (7,) else None for x in inputs]
    program = torch.export.export(Model(), (inputs,), dynamic_shapes=(shapes,), strict=strict)
    assert "gpuloss.loss" in program.graph_module.code
    longer = case.inputs((12, 12))
    assert_same_bits([program.module()(longer)], [case(*longer)])


@cases()
def test_fake_tensors(case, device):
    inputs = case.inputs(device=device)
    want = value_and_gradients(case, inputs)
    with FakeTensorMode() as mode:
        got = value_and_gradients(case, [mode.from_tensor(x) for x in inputs])
    assert [(x.shape, x.dtype, x.device) for x in got] == [
        (x.shape, x.dtype, x.device) for x in want
    ]


@pytest.mark.parametrize("name", ["gaussian", "ce", "chi_square", "fast_ap"])
@pytest.mark.parametrize("mode", ["native", "auto"])
def test_compile_with_inductor(name, mode, device):
    case = BY_NAME[name]
    with gpuloss.backend(mode):
        compiled = torch.compile(case.function, fullgraph=True)
        assert_accurate(
            case, case.inputs((20, 12), device=device), lambda *x: case.call(compiled, x)
        )


def test_compiled_code_follows_the_backend_mode(device):
    graphs = []

    def remember(graph, _inputs):
        graphs.append("gpuloss.loss" in graph.code)
        return graph

    compiled = torch.compile(G.value_loss, fullgraph=True, backend=remember)
    x = torch.randn(5, device=device)
    compiled(x, x + 1)
    with gpuloss.backend("torch"):
        compiled(x, x + 1)
    assert graphs == [True, False]


@cases(only="sample")
def test_compiled_autograd(case, device):
    inputs = leaves(case.inputs(device=device))
    (want,) = torch.autograd.grad(case(*inputs), inputs[0])
    loss = case(*inputs)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close(inputs[0].grad, want)


def test_compiled_autograd_frees_what_a_step_holds(device):
    for _ in range(2):  # the trace keeps the first
        hidden = torch.randn(8, 5, device=device, requires_grad=True) * 2
        storage = StorageWeakRef(hidden.untyped_storage())
        loss = G.mse_loss(hidden, torch.ones_like(hidden))
        del hidden
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
    gc.collect()
    assert storage.expired()


@cases()
def test_checkpoint_inference_mode_and_meta(case, device):
    inputs = case.inputs(device=device)
    want = value_and_gradients(case, inputs)
    got = value_and_gradients(lambda *x: checkpoint(case, *x, use_reentrant=False), inputs)
    assert_same_bits(got, want)
    with torch.inference_mode():
        assert torch.equal(case(*inputs), want[0])
    on_meta = value_and_gradients(case, [x.to("meta") for x in inputs])
    assert [(x.shape, x.dtype) for x in on_meta] == [(x.shape, x.dtype) for x in want]


@cases()
def test_backward_twice(case, device):
    inputs = leaves(case.inputs(device=device))
    loss = case(*inputs)
    assert_same_bits(*(torch.autograd.grad(loss, inputs[0], retain_graph=True) for _ in range(2)))


@cases()
def test_result_may_be_changed_in_place(case, device):
    inputs = case.inputs(device=device)
    got = value_and_gradients(lambda *x: case(*x).mul_(2), inputs)
    torch.testing.assert_close(got, [2 * x for x in value_and_gradients(case, inputs)])


@cases("pointwise", "rowwise")
def test_target_from_inference_mode(case, device):
    x, *rest = case.inputs(device=device)
    with torch.inference_mode():
        frozen = [tensor.clone() for tensor in rest]
    x.requires_grad_()
    assert_same_bits(*(torch.autograd.grad(case(x, *others), x) for others in (frozen, rest)))


@cases()
def test_gradient_penalty(case, device):
    """Even a linear loss's gradient is part of the graph."""
    x, *rest = case.inputs(dtype=torch.float64, device=device)
    (want,) = torch.autograd.grad(case(x.requires_grad_(), *rest), x)
    (got,) = torch.autograd.grad(case(x, *rest), x, create_graph=True)
    torch.testing.assert_close(got, want)
    assert torch.autograd.grad(got.square().sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("name", ["ce", "gaussian"])
@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_data_checks_can_be_traced(name):
    x, *rest = BY_NAME[name].inputs()
    gradient = torch.func.grad(lambda x: BY_NAME[name](x, *rest))
    torch.testing.assert_close(make_fx(gradient)(x)(x * 2), gradient(x * 2))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y, step: G.cross_entropy(x, y, ignore_index=step),
        lambda x, y, step: G.mse_loss(x, x * 2, divisor=step + 0.5),
        lambda x, y, step: G.gaussian_nll_loss(x, x * 2, step + 0.5),
    ],
)
def test_numbers_that_change_each_step_compile_once(loss, device):
    compiled = torch.compile(
        loss, fullgraph=True, backend="aot_eager"
    )  # raises after 8 compilations
    x, y = torch.randn(30, 20, device=device), torch.arange(30, device=device) % 20
    for step in range(2, 14):
        torch.testing.assert_close(compiled(x, y, step), loss(x, y, step))


def test_numpy_options_compile(device):
    x, y = BY_NAME["ce"].inputs(device=device)
    module = gpuloss.CrossEntropyLoss(ignore_index=np.int64(-100), label_smoothing=np.float64(0.1))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_same_bits([compiled(x, y)], [module(x, y)])
