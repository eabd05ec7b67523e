"""The gradient is that of the inputs as they were at the call."""

import gc
import weakref

import heads
import pytest
import torch
import torch.nn.functional as F
from compare import assert_same_bits, error, floats, leaves, reductions, upstream_for
from layouts import LAYOUTS
from table import BY_NAME, cases
from torch.utils.checkpoint import checkpoint

import gpuloss
from gpuloss import functional as G

CHANGED = "modified by an inplace operation"
samples = cases(only="sample")


def gradients(function, inputs, change=None, **keywords):
    """`change` gets each tensor of the call, between the two passes."""
    trained = leaves(inputs)
    given = [x.clone() for x in trained]
    keywords = {k: v.clone() if torch.is_tensor(v) else v for k, v in keywords.items()}
    value = function(*given, **keywords)
    for tensor in [*given, *filter(torch.is_tensor, keywords.values())] if change else []:
        change(tensor)
    wanted = [x for x in trained if x.requires_grad]
    return torch.autograd.grad(value, wanted, upstream_for(value), materialize_grads=True)


def seen(tensor):
    tensor.detach().zero_()


def unseen(tensor):
    tensor.data.fill_(1)


@cases()
@floats
@reductions
def test_every_tensor_may_change(case, dtype, reduction, device):
    inputs = case.inputs(dtype=dtype, device=device)
    keywords = {"reduction": reduction, "mask": torch.rand(case.term_shape(), device=device) < 0.8}
    if reduction == "mean":
        keywords["divisor"] = torch.tensor(5.0, device=device)
    if case.engine == "strips" and reduction == "none":
        with pytest.raises(RuntimeError, match=CHANGED):
            gradients(case, inputs, seen, **keywords)
        return
    want = gradients(case, inputs, **keywords)
    for change in (seen, unseen):
        assert_same_bits(gradients(case, inputs, change, **keywords), want)


@cases("pointwise", "rowwise", only="sample")
@pytest.mark.parametrize("layout", LAYOUTS)
@reductions
def test_every_layout(case, layout, reduction, device):
    inputs = case.inputs((9, 52), device=device)

    def gradient(changes):
        given = leaves(LAYOUTS[layout](x.clone()) for x in inputs)
        value = case(*given, reduction=reduction)
        for tensor in given if changes else []:
            tensor.untyped_storage().fill_(0)
        return torch.autograd.grad(value, given[0], upstream_for(value))

    assert_same_bits(gradient(True), gradient(False))


@cases("pointwise", "rowwise")
@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(case, reentrant, device):
    def program(x, *rest):
        x = x * 1
        return case(x, *rest) + x.mul_(0.5).square().sum()

    def gradient(run):
        inputs = leaves(given)
        run(*inputs).backward()
        return [inputs[0].grad]

    given = case.inputs(device=device)
    got = gradient(lambda *x: checkpoint(program, *x, use_reentrant=reentrant))
    assert_same_bits(got, gradient(program))


@samples
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_in_compiled_code(case, backend, device):
    def program(x, *rest):
        x = x * 1
        return 3 * case.call(case.function, (x, *rest)) + x.mul_(0.5).sum()

    if backend == "inductor" and case.name != "ce":
        pytest.skip("one loss shows it, and each takes seconds")
    torch._dynamo.reset()
    inputs = case.inputs(device=device)
    compiled = torch.compile(program, backend=backend)
    torch.testing.assert_close(gradients(compiled, inputs, unseen), gradients(program, inputs))


@samples
def test_under_compiled_autograd(case, device):
    x, *rest = case.inputs(device=device)
    (want,) = torch.autograd.grad(case(x.requires_grad_(), *rest), x)
    graphs = []
    compiler = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    torch._dynamo.reset()
    for version in range(5):
        x.grad, changed = None, x * 1
        for _ in range(version):
            torch.autograd.graph.increment_version(rest[0])
        loss = case(changed, *rest)
        changed /= 2
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()
        torch.testing.assert_close(x.grad, want)
    assert len(graphs) < 4  # and not one for each version


@pytest.mark.parametrize("name", ["cross_entropy", "l1_loss"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_programs_that_torch_allows(name, reduction, device):
    x = torch.randn(16, 10, device=device)
    target = torch.arange(16, device=device) % 10 if name == "cross_entropy" else x.flip(0)

    def program(x):
        out = x * 1
        first = getattr(F, name)(out, target, reduction=reduction).sum()
        second = getattr(F, name)(out.div_(0.7), target)
        return first + second + out.relu_().sum()

    want = gradients(program, [x])
    with gpuloss.patch():
        torch.testing.assert_close(gradients(program, [x]), want)


def test_a_head_in_strips(device):
    inputs = [*heads.head(device=device), heads.labels(device=device)]
    keywords = {"options": heads.strips_of(8)}
    want = gradients(heads.CROSS_ENTROPY, inputs, **keywords)
    assert_same_bits(gradients(heads.CROSS_ENTROPY, inputs, seen, **keywords), want)


def test_what_reads_an_input_again_checks_it(device):
    logits, target = BY_NAME["ce"].inputs(device=device)
    with pytest.raises(RuntimeError, match=CHANGED):
        gradients(lambda *x: G.token_stats(*x).entropy, [logits, target], seen)
    logits = logits.requires_grad_() * 1
    loss = G.cross_entropy(logits, target)
    logits.detach().zero_()
    with pytest.raises(RuntimeError, match=CHANGED):
        torch.autograd.grad(loss, logits, create_graph=True)


@samples
def test_a_graph_that_was_not_kept_is_gone(case, device):
    loss = case(*leaves(case.inputs(device=device)))
    (loss * 3).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@samples
@pytest.mark.parametrize("hooked", [False, True])
@floats
def test_a_kept_graph_gives_each_pass_its_own(case, hooked, dtype, device):
    inputs = leaves(case.inputs(dtype=dtype, device=device))
    if hooked:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            loss = case(*inputs)
    else:
        loss = case(*inputs)
    for index, upstream in enumerate((3, 1, 0.25, 1, 3)):
        want = torch.autograd.grad(case(*inputs) * upstream, inputs[0])
        got = torch.autograd.grad(loss * upstream, inputs[0], retain_graph=index < 4)
        assert_same_bits(got, want)
        got[0].fill_(torch.nan)


@samples
def test_hooks_see_the_gradient_and_backward_frees_it(case):
    inputs, packed = leaves(case.inputs()), []

    def pack(tensor):
        packed.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        loss = case(*inputs)
    (gradient,) = torch.autograd.grad(loss, inputs[0])
    (own,) = (storage for storage in packed if storage() is gradient.untyped_storage())
    del gradient
    gc.collect()
    assert own() is None


@cases("pointwise", "rowwise")
@pytest.mark.parametrize("upstream", [torch.nan, torch.inf])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_dropped_terms_ignore_their_upstream_gradient(case, upstream, reduction, device):
    x, *rest = leaves(case.inputs(device=device))
    mask = (torch.arange(7, device=device) != 3).expand(case.term_shape()[::-1]).t()
    value = case(x, *rest, reduction=reduction, mask=mask)
    (gradient,) = torch.autograd.grad(value, x, torch.full_like(value, upstream))
    assert not gradient[3].any()
    assert not gradient.isfinite().all()


@cases()
@pytest.mark.parametrize("guess", [None, 1.0, 2.0**-20])
def test_float16_survives_a_late_loss_scale(case, guess, device):
    """Unscaled, most of these gradients would lie below float16's smallest number."""
    inputs = case.inputs((40, 64), torch.float16, device)
    keywords = {"divisor": 2.0**32 * 3, "out_dtype": torch.float32}
    if case.engine != "strips":
        keywords["expect_grad"] = guess

    def gradient(inputs, **keywords):
        x, *rest = inputs
        return torch.autograd.grad(case(x.requires_grad_(), *rest, **keywords) * 2.0**36, x)[0]

    exact = [x.double() if x.is_floating_point() else x for x in inputs]
    want = gradient(exact, divisor=keywords["divisor"])
    assert error(gradient(inputs, **keywords), want) < 2**-10


@pytest.mark.parametrize("name", ["mse", "poisson", "huber"])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_float16_slopes_past_its_range(name, reduction, device):
    """Only the upstream gradient brings them into it, and the largest costs the others nothing."""
    steep = {"poisson": (20.0, 0.0)}.get(name, (6e4, -6e4))
    x, y = (
        torch.tensor([a, b], device=device).half() for a, b in zip(steep, (1e-3, 0), strict=True)
    )
    options = {"delta": 1e9} if name == "huber" else {}
    upstream = torch.tensor([2.0**-16, 1] if reduction == "none" else 2.0**-14, device=device)

    def gradient(x, y):
        value = BY_NAME[name].function(
            x.requires_grad_(), y, reduction=reduction, out_dtype=torch.float32, **options
        )
        return torch.autograd.grad(value, x, upstream)[0]

    assert_same_bits([gradient(x, y)], [gradient(x.float(), y.float()).half()])
