"""gpuloss.patch."""

import functools
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from compare import leaves, ran_in_the_core
from table import BY_NAME, CASES, cases
from torch import nn
from torch._dynamo.testing import EagerAndRecordGraphs
from torch.nn.functional import mse_loss
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

import gpuloss


def contents():
    functions = {name: f for name, f in vars(F).items() if inspect.isfunction(f)}
    return {name: (f, f.__code__, f.__kwdefaults__, {**vars(f)}) for name, f in functions.items()}


ORIGINALS = contents()


def changed():
    return {name for name, content in contents().items() if content != ORIGINALS[name]}


@pytest.fixture(autouse=True)
def _leaves_torch_as_it_was():
    yield
    left = changed()
    gpuloss.unpatch()
    assert not left


@cases(only="in_torch")
def test_torchs_functions_and_existing_modules_use_the_core(case, device):
    inputs, options = case.arguments(leaves(case.inputs(device=device)))
    name = case.function.__name__
    module = None if case.named else getattr(nn, case.module.__name__)(**options)
    want = case.function(*inputs, **options)
    with gpuloss.patch():
        results = [getattr(F, name)(*inputs, **options), *([module(*inputs)] if module else [])]
    assert all(ran_in_the_core(got) and torch.equal(got, want) for got in results)


@cases(only="in_torch")
@pytest.mark.parametrize("way", ["torch", "subclass", "override", "mode"])
def test_falling_back_does_not_recurse(case, way, device):
    class Overriding(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs)

    x, *rest = case.inputs(device=device)
    want = case.expected(x, *rest)
    x = {"subclass": TwoTensor(x, x.clone()), "override": x.as_subclass(Overriding)}.get(way, x)
    with gpuloss.patch(), gpuloss.backend("torch" if way in ("torch", "mode") else "auto"):
        function = getattr(F, case.function.__name__)
        if way == "mode":
            with device:
                got = case.call(function, [x, *rest])
        else:
            got = case.call(function, [x, *rest])
    assert abs((got.a if way == "subclass" else got) - want) < 1e-5


def test_patches_nest_and_end_in_any_order():
    fused = {case.function.__name__ for case in CASES if case.in_torch}
    fused |= {"ctc_loss", "linear_cross_entropy"} & ORIGINALS.keys()
    first, second = gpuloss.patch(), gpuloss.patch()
    with pytest.raises(KeyError), gpuloss.patch():
        raise KeyError
    first.undo()
    first.undo()
    assert changed() == fused
    second.undo()
    assert not changed()

    gpuloss.patch()
    with gpuloss.patch():
        gpuloss.unpatch()
        assert not changed()


def test_another_librarys_replacement_survives(monkeypatch):
    before, during = object(), object()
    with monkeypatch.context() as other:
        other.setattr(F, "l1_loss", before)
        other.setattr(F, "mse_loss", F.mse_loss)
        with gpuloss.patch():
            F.mse_loss = during
        assert (F.l1_loss, F.mse_loss) == (before, during)


def test_functions_keep_their_identity_and_signature():
    x, before = torch.ones(2, requires_grad=True), inspect.signature(F.mse_loss)
    with gpuloss.patch():
        assert F.mse_loss is mse_loss
        assert inspect.signature(mse_loss) == before
        assert ran_in_the_core(mse_loss(x, x, mask=x > 0))
        stored = pickle.dumps(mse_loss)
    assert b"gpuloss" not in stored
    assert pickle.loads(stored) is mse_loss
    assert not ran_in_the_core(mse_loss(x, x))


@pytest.mark.parametrize("mode", ["native", "auto"])
@pytest.mark.parametrize("by", ["subclass", "mode"])
def test_an_override_of_torchs_function_runs_first(by, mode, device):
    table = {F.cross_entropy: {"label_smoothing": 0.5}}

    class Smoothed(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            kwargs = (kwargs or {}) | table.get(function, {})
            return super().__torch_function__(function, types, args, kwargs)

    class Smoothing(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}) | table.get(function, {}))

    x, y = leaves(BY_NAME["ce"].inputs(device=device))
    want = F.cross_entropy(x, y, label_smoothing=0.5)
    with gpuloss.patch(), gpuloss.backend(mode):
        if by == "mode":
            with Smoothing():
                got = nn.CrossEntropyLoss()(x, y)
            assert ran_in_the_core(got) == (mode == "native" or x.is_cuda)
        else:
            got = nn.CrossEntropyLoss()(x.as_subclass(Smoothed), y)
    assert got.item() == pytest.approx(want.item())


def compiled_with_graphs(function):
    torch.compiler.reset()
    backend = EagerAndRecordGraphs()
    return torch.compile(function, backend=backend, fullgraph=True), backend.graphs


def fused_in(graphs):
    return ["gpuloss" in graph.code for graph in graphs]


@pytest.mark.parametrize("criterion", [nn.MSELoss(), nn.MultiLabelSoftMarginLoss(), mse_loss])
def test_compiled_code_follows_the_patch(criterion):
    x, y = torch.rand(2, 3, 4)
    compiled, graphs = compiled_with_graphs(lambda a, b: criterion(a, b))
    want = compiled(x, y)
    with gpuloss.patch():
        torch.testing.assert_close(compiled(x, y), want)
    assert fused_in(graphs) == [False, True]

    compiled, graphs = compiled_with_graphs(lambda a, b: criterion(a, b))
    with gpuloss.patch():
        compiled(x, y)
        with gpuloss.backend("torch"):
            torch.testing.assert_close(compiled(x, y), want)
        assert fused_in(graphs) == [True, False]
    compiled(x, y)
    assert fused_in(graphs) == [True, False, False]
    with gpuloss.patch(), gpuloss.patch():
        compiled(x, y)
    assert fused_in(graphs) == [True, False, False]


def test_a_wrapper_that_is_made_during_a_patch_is_compiled_whole():
    x, y = torch.rand(2, 5)
    with gpuloss.patch():

        @functools.wraps(F.mse_loss)
        def doubled(a, b):
            return 2 * F.mse_loss(a, b)

        compiled, _ = compiled_with_graphs(lambda a, b: doubled(a, b))
        torch.testing.assert_close(compiled(x, y), 2 * F.mse_loss(x, y))


PROGRAM = """
import torch, gpuloss
from torch import nn
import torch.nn.functional as F

def loss(x, y):
    return nn.functional.cross_entropy(x, y, label_smoothing=0.1) + F.mse_loss(x, x * 2)

x, y = torch.randn(5, 4, requires_grad=True), torch.randint(4, (5,))
want = loss(x, y)
with gpuloss.patch():
    with torch.profiler.profile() as profile:
        got = torch.compile(loss, fullgraph=True, backend="aot_eager")(x, y)
        got.backward()
    assert any(event.name == "gpuloss::loss_forward" for event in profile.events())
    graphs = []
    recorded = torch.compile(loss, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for mode in ("native", "torch"):
        with gpuloss.backend(mode):
            torch.testing.assert_close(recorded(x, y), want)
    assert [graph.code.count("torch.ops.gpuloss.loss") for graph in graphs] == [2, 0], graphs
    torch.testing.assert_close(got, want)
    if hasattr(torch.jit, "script"):
        torch.testing.assert_close(torch.jit.script(nn.NLLLoss())(x, y), F.nll_loss(x, y))
    torch.testing.assert_close(torch.fx.symbolic_trace(loss)(x, y), want)
torch.compiler.reset()
for function in (loss, gpuloss.functional.cross_entropy):
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, y), function(x, y))
# torch's code warns here, which breaks a graph unless the function is an op to the compiler.
torch.compile(lambda a: F.kl_div(a, a.exp()), fullgraph=True, backend="eager")(x)
"""


def test_compilers_that_start_under_a_patch(monkeypatch):
    """They index torch's functions once, on first use, so this needs a fresh process."""
    monkeypatch.setenv("GPULOSS_BACKEND", "native")
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
