"""Higher derivatives, torch.func, torch.compile and the dispatcher's own checks."""

import pytest
import torch
from compare import assert_accurate, assert_same_bits, leaves, reductions, value_and_gradients
from table import BY_NAME, cases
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
    if case.makers[1].__name__ in ("signs", "classes"):
        return leaves(inputs[:1]), lambda x, **keywords: case(x, inputs[1], **keywords)
    return leaves(inputs), case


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


@cases("pointwise", "rowwise")
def test_double_backward_when_one_input_comes_from_the_other(case, device):
    x = case.inputs(dtype=torch.float64, device=device)[0].abs().requires_grad_()

    def penalty_gradient(function):
        (gradient,) = torch.autograd.grad(function(x, x * x + 0.3) * x.sum(), x, create_graph=True)
        return gradient, torch.autograd.grad(gradient.square().sum(), x)[0]

    torch.testing.assert_close(penalty_gradient(case), penalty_gradient(case.expected))


@cases()
def test_torch_func(case, device):
    x, y = case.inputs((6, 4), torch.float64, device)
    batch, tangent = torch.stack([x, x + 0.1, x * 1.5]), torch.randn_like(x)
    for transform in [
        lambda f: torch.func.grad(f)(x, y),
        lambda f: torch.func.vmap(f, (0, None))(batch, y),
        lambda f: torch.func.vmap(torch.func.grad(f), (0, None))(batch, y),
        lambda f: torch.func.jvp(lambda x: f(x, y), (x,), (tangent,)),
        lambda f: torch.func.hessian(f)(x, y),
    ]:
        torch.testing.assert_close(transform(case), transform(case.expected))


@cases()
def test_vmap_over_a_backward_pass(case, device):
    inputs = leaves(case.inputs((6, 4), torch.float64, device))

    def gradients(function):
        terms = function(*inputs, reduction="none")
        upstreams = torch.stack([torch.ones_like(terms), terms.detach()])
        return torch.func.vmap(lambda up: torch.autograd.grad(terms, inputs[0], up))(upstreams)

    torch.testing.assert_close(gradients(case), gradients(case.expected))


@cases()
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_opcheck(case, reduction, device):
    inputs = leaves(x.t().contiguous().t() for x in case.inputs(device=device))
    mask = (torch.rand(case.term_shape()) < 0.8).to(device)
    with Recorder() as recorder:
        case(*inputs, reduction=reduction, mask=mask).sum().backward()
    ops = torch.ops.gpuloss
    assert set(recorder.calls) == {ops.loss_forward.default, ops.loss_backward.default}
    name, _, *rest = recorder.calls[ops.loss_forward.default][:-1]
    torch.library.opcheck(ops.loss.default, (name, inputs, *rest))
    for op, arguments in recorder.calls.items():
        torch.library.opcheck(
            op, torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, arguments)
        )


@cases()
def test_compile_fullgraph_runs_the_kernels(case, device):
    module = case.module(**case.options)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=True)
    for shape, divisor in [((9, 12), 3), ((14, 20), 5), ((11, 7), 6)]:
        inputs = case.inputs(shape, device=device)
        keywords = {
            "mask": (torch.rand(case.term_shape(shape)) < 0.8).to(device),
            "divisor": divisor,
        }
        got, want = (value_and_gradients(f, inputs, **keywords) for f in (compiled, module))
        assert_same_bits(got, want)


@pytest.mark.parametrize("name", ["poisson", "chi_square", "fast_ap"])
@pytest.mark.parametrize("mode", ["native", "auto"])
def test_compile_with_inductor(name, mode, device):
    case = BY_NAME[name]
    with gpuloss.backend(mode):
        compiled = torch.compile(case.function, fullgraph=True)
        assert_accurate(case, case.inputs((20, 12), device=device), compiled)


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


@cases()
def test_compiled_autograd(case, device):
    inputs = leaves(case.inputs(device=device))
    (want,) = torch.autograd.grad(case(*inputs), inputs[0])
    loss = case(*inputs)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close(inputs[0].grad, want)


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
def test_backward_twice_and_stale_inputs(case, device):
    inputs = leaves(case.inputs(device=device))
    x = inputs[0] * 1
    loss = case(x, *inputs[1:])
    assert_same_bits(*(torch.autograd.grad(loss, inputs[0], retain_graph=True) for _ in range(2)))
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@cases()
def test_result_may_be_changed_in_place(case, device):
    inputs = case.inputs(device=device)
    got = value_and_gradients(lambda *x: case(*x).mul_(2), inputs)
    torch.testing.assert_close(got, [2 * x for x in value_and_gradients(case, inputs)])
