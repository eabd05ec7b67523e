"""Whatever a program can see of torch's losses, oddities included, is the same with gpuloss's."""

import copy
import inspect
import io
import itertools
import math
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from compare import FLOATS, modes, ran_in_the_core, scripting, value_and_gradients
from table import cases
from torch import nn

import gpuloss
from gpuloss import functional as G

CLASSES = [*nn.modules.loss.__all__, "AdaptiveLogSoftmaxWithLoss"]
OPTIONS = {"softcap", "logit_scale", "z_loss", "inplace", "vocab_group", "vocab_start"}
OF_HEADS = {"skip_ignored", "return_stats"}
ADDED = {"mask", "divisor", "out_dtype", "expect_grad", "exact", "from_logits", *OF_HEADS, *OPTIONS}


def torchs_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    ours = [p for p in parameters if p.name in ADDED]
    assert all(p.kind == p.KEYWORD_ONLY for p in ours)
    return [(p.name, p.kind, p.default) for p in parameters if p not in ours]


@pytest.mark.parametrize("name", CLASSES)
def test_classes_extend_torchs(name):
    ours, theirs = getattr(gpuloss, name), getattr(nn, name)
    assert issubclass(ours, theirs)
    assert torchs_parameters(ours.__init__) == torchs_parameters(theirs.__init__)
    assert torchs_parameters(ours.forward) == torchs_parameters(theirs.forward)


@pytest.mark.parametrize("name", [name for name in G.__all__ if hasattr(F, name)])
def test_functions_extend_torchs(name):
    assert torchs_parameters(getattr(G, name)) == torchs_parameters(getattr(F, name))


def twins(case, device="cpu"):
    inputs, options = case.arguments(case.inputs(device=device))
    if not options.keys() <= inspect.signature(case.module).parameters.keys():
        pytest.skip("torch's class has no weight")
    return case.module(**options), getattr(nn, case.module.__name__)(**options), inputs


@cases(only="in_torch")
def test_modules_store_what_torchs_do(case, device):
    ours, theirs, inputs = twins(case, device)
    assert repr(ours) == repr(theirs)
    added = {gpuloss.CrossEntropyLoss: OPTIONS, gpuloss.PoissonNLLLoss: {"exact"}}
    options = added.get(case.module, ())
    assert vars(ours).keys() == vars(theirs).keys() | {"out_dtype", *options}
    state = {name: value * 2 for name, value in theirs.state_dict().items()}
    for module in (ours, theirs):
        module.load_state_dict(state)
    file = io.BytesIO()
    torch.save(ours, file)
    file.seek(0)
    for same in [ours, copy.deepcopy(ours), torch.load(file, weights_only=False)]:
        assert type(same) is case.module
        torch.testing.assert_close(same(*inputs), theirs(*inputs))


def test_a_parametrized_module_can_be_copied(device):
    ours = gpuloss.CrossEntropyLoss(torch.rand(5, device=device))
    nn.utils.parametrize.register_parametrization(ours, "weight", nn.Softplus())
    inputs = torch.randn(3, 5, device=device), torch.tensor([0, 4, 2], device=device)
    want = nn.CrossEntropyLoss(ours.weight)(*inputs)
    twin = copy.deepcopy(ours)
    ours.parametrizations.weight.original.zero_()
    torch.testing.assert_close(twin(*inputs), want)


def outcome(function, *args, **kwargs):
    """The result or the type of the exception, and the categories of the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            return type(error), None
    return result, [warning.category for warning in caught]


@cases(only="in_torch")
@modes
@pytest.mark.parametrize("autocast", [False, True])
def test_result_dtypes(case, mode, autocast, device):
    made, checked = case.inputs(device=device), 0
    floating = [i for i, x in enumerate(made) if x.is_floating_point()]
    for common, other, index in itertools.product(FLOATS, [*FLOATS, torch.int64], floating):
        inputs = [x.to(common) if i in floating else x for i, x in enumerate(made)]
        inputs[index] = inputs[index].to(other)
        for reduction in ("none", "sum"):
            with torch.autocast(device.type, torch.bfloat16, autocast), gpuloss.backend(mode):
                theirs = getattr(F, case.function.__name__)
                want, _ = outcome(case.call, theirs, inputs, reduction=reduction)
                # torch truncates the hinge of an integer input; gpuloss returns it whole.
                if torch.is_tensor(want) and want.is_floating_point():
                    got = case(*inputs, reduction=reduction)
                    assert got.dtype == want.dtype, ([x.dtype for x in inputs], reduction)
                    checked += 1
    if not checked:
        with torch.autocast("cuda"), pytest.raises(RuntimeError, match="unsafe to autocast"):
            case(*made)


@cases(only="in_torch")
@pytest.mark.parametrize("legacy", [{"size_average": False}, {"reduce": False}], ids=str)
def test_legacy_reduction_arguments(case, legacy):
    theirs, inputs = getattr(F, case.function.__name__), case.inputs()
    if "reduce" not in inspect.signature(theirs).parameters:
        pytest.skip("torch's has none")
    with pytest.warns(UserWarning, match="size_average"):
        got = case(*inputs, **legacy)
    torch.testing.assert_close(got, outcome(case.call, theirs, inputs, **legacy)[0])


def x(*shape, dtype=torch.float64):
    return (torch.rand(shape, dtype=torch.float64) * 0.8 + 0.1).to(dtype)


def y(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def trained(*shape):
    return x(*shape).requires_grad_()


NONE = {"reduction": "none"}
# fmt: off
ODD_CALLS = {
    "l1_loss mse_loss smooth_l1_loss huber_loss": [
        (x(5, 1), x(5)), (x(3, 4), x()), (x(3), x(4)), (x(3), y(3)), (y(3), y(3)), (x(0), x(0)),
        (x(3, dtype=torch.float32), x(), NONE), (x(3), x(3), {"reduction": "elementwise_mean"}),
    ],
    "l1_loss mse_loss huber_loss": [
        (x(5, 1), x(5, 3), {"weight": x(5, 1)}), (x(5, 3), x(3), {"weight": x(3)}),
        (x(3), x(3), {"weight": y(3)}), (x(3), x(3), {"weight": y(3) + 2}),
        (x(0), x(0), {"weight": x(0)}),
    ],
    "smooth_l1_loss": [(x(3), x(3), {"beta": beta}) for beta in (0, -1.0, 1e-3)],
    "huber_loss": [(x(3), x(3), {"delta": 0.0}), (y(3), x(3))],
    "gaussian_nll_loss": [
        (x(3, 4), x(4), x(3)), (x(3, 4), x(3, 4), 0.3), (x(3, 4), x(3, 4), -0.3),
        (x(3, 4), x(3, 4), x(1, 4)), (x(3, 4), x(3, 4), x(1, 1)), (x(3, 4), x(3, 4), x(4)),
        (x(3), 0.0, x(3)), (x(3), x(3), x(3), {"eps": x(1)}), (x().float(), x().float(), 0.5),
        (x(3), x(3), x()), (x(3), x(3), x(3) * 0), (x(3), x(3), y(3) + 1), (x(3), x(2, 3), x(3)),
    ],
    "binary_cross_entropy binary_cross_entropy_with_logits": [
        (x(3, 1), x(3)), (x(3), y(3)), (y(3), x(3)), (x(4), x(4), x(2, 4)), (x(4), x(4), x(3)),
        (x(3, 4), x(3, 4), x(3, 1)), (x(4), x(4), x()), (x(4), x(4), {"weight": trained(4)}),
        (x(4), x(4), y(4) + 2),
    ],
    "binary_cross_entropy_with_logits": [
        (x(4), x(4), {"pos_weight": weight}) for weight in (x(), x(2, 4), trained(4), y(1) + 3)
    ],
    "kl_div": [
        *((x(*size), x(*size), {"reduction": "batchmean"}) for size in [(), (3,), (3, 4), (0, 2)]),
        (x(4), x(3, 4), {"reduction": "batchmean"}), (x(3), x(3)), (x(3), y(3)),
        (x(3, 2), x(3, 2), {"reduction": "batchmean", "size_average": True}),
    ],
    "soft_margin_loss": [(x(3, 4), y(4) - 1), (x(4), y(3, 4)), (y(3), y(3))],
    "margin_ranking_loss": [(x(3, 1), x(1, 4), y(3, 4) - 1), (x(3), x(3), y()), (y(3), y(3), y(3))],
    "multilabel_soft_margin_loss": [
        (x(), x()), (x(3, 4), y(3, 4)), (x(3, 0), x(3, 0), NONE), (x(2, 3, 4), x(2, 3, 4), x(3, 1)),
        (x(4), x(4), x(3, 4), NONE), (x(3, 4), x(3, 4), 2.0),
    ],
    "nll_loss cross_entropy": [
        (x(4), y(), NONE), (x(4), y(1), NONE), (x(4), y(2)), (x(3, 4), y(2)), (x(1, 4), y()),
        (x(3, 4), y(3, 1)), (x(3, 4), y(3).int()), (x(3, 4), y(3).byte()), (x(3, 4), y(3).double()),
        (x(3, 4, 2), y(3, 3)), (x(3, 4, 2), y(2, 2)), (x(3, 4, 2, 2), y(3, 2)), (y(3, 4), y(3)),
        (x(3, 4), y(3), x(5)), (x(3, 4), y(3), x(1, 4)), (x(3, 4), y(3), {"weight": trained(4)}),
        (x(3, 4), y(3), {"ignore_index": 0}), (x(3, 4), y(3), {"ignore_index": 2**63 - 1}),
        (x(3, 4), y(3) + 255, {"ignore_index": 255, **NONE}), (x(3, 4, 0), y(3, 0)),
        (x(3, 1), y(3)), (x(3, 4), y(3) + 2**53 + 1, {"ignore_index": 2**53 + 1, **NONE}),
        (x(3, 4), y(3), {"ignore_index": torch.tensor(1)}), (x(3, 4), y(3), {"weight": x(4) * 0}),
    ],
    "nll_loss": [(x(), y()), (x(4), y(4))],
    "cross_entropy": [
        *((x(3, 4), t, {"label_smoothing": s}) for t in (y(3), x(3, 4)) for s in (-0.5, 1, 1.5)),
        (x(3, 4), x(3, 4), {"ignore_index": 1}), (x(3, 4), x(3, 4), {"ignore_index": -5}),
        (x(3, 4), y(3, 4)), (x(3, 4), x(3, 4), x(5)), (x(4), x(4), x(4), NONE), (x(), x()),
        (x(3, 0), x(3, 0)), (x(3, 0), x(3, 0), NONE), (x(2, 3, 4), x(2, 3, 4), x(3)),
    ],
    "multi_margin_loss": [
        (x(4), y(), NONE), (x(4), y(1), NONE), (x(1, 4), y(), NONE), (x(), y(), NONE),
        (x(3, 4), y(3), {"weight": trained(4)}), (x(2, 3, 4), y(2)), (x(0, 4), y(0), NONE),
    ],
    "multilabel_margin_loss": [(x(), y(), NONE), (x(3), y(3), NONE), (x(2, 3), y(2, 3) - 1)],
    "cosine_embedding_loss": [
        (x(3, 4), x(3, 4), y(3)), (x(3, 4), x(3, 4), y()), (x(4), x(4), y(1)),
        (x(4), x(4), y() + 1),
        (x(3, 4), x(3, 4), y(3, 1)), (x(3, 4), x(3, 4), y(2)), (x(3, 4) * 0, x(3, 4), y(3) + 1),
    ],
    "triplet_margin_loss": [
        (x(), x(), x()), (x(4), x(4), x(4), {"margin": 0.0}),
        (x(2, 3, 4), x(2, 3, 4), x(2, 3, 4), NONE),
        *((x(3, 4), x(3, 4), x(3, 4), {"p": p, "swap": True})
          for p in (0.5, 1.5, 7, math.inf, -math.inf, -1, -2.5)),
    ],
}
# fmt: on


def first_gradient(function, first, *args, **kwargs):
    return value_and_gradients(lambda x: function(x, *args, **kwargs), [first])[1]


@modes
@pytest.mark.parametrize("name", sorted({name for names in ODD_CALLS for name in names.split()}))
def test_odd_calls(name, mode, device):
    """torch on the CPU is the model: its CUDA kernels check less."""
    calls = [call for names, calls in ODD_CALLS.items() if name in names.split() for call in calls]
    for call in calls:
        *args, kwargs = call if isinstance(call[-1], dict) else (*call, {})
        moved, options = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs)
        )
        want, wanted_warnings = outcome(getattr(F, name), *args, **kwargs)
        with gpuloss.backend(mode):
            got, got_warnings = outcome(getattr(G, name), *moved, **options)
            if not torch.is_tensor(want):
                assert got is not gpuloss.UnsupportedError
                # torch is not consistent about the first two, of which one derives from the other.
                assert {got, want} in ({RuntimeError, NotImplementedError}, {want}), call
                continue
            if mode == "torch" and device.type == "cuda":
                continue
            assert torch.is_tensor(got), (got, call)
            torch.testing.assert_close(
                got.cpu(), want, equal_nan=True, msg=lambda m, c=call: f"{m}\n{c}"
            )
            assert got_warnings == wanted_warnings, call
            wanted, _ = outcome(first_gradient, getattr(F, name), *args, **kwargs)
            if torch.is_tensor(wanted):
                gradient = first_gradient(getattr(G, name), *moved, **options).cpu()
                torch.testing.assert_close(
                    gradient, wanted, equal_nan=True, msg=lambda m, c=call: f"{m}\n{c}"
                )


def test_warnings_point_at_the_caller():
    for call in [lambda: G.mse_loss(x(3, 1), x(3)), lambda: G.kl_div(x(3), x(3))]:
        with pytest.warns(UserWarning, match="size") as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("name", ["l1_loss", "mse_loss"])
@modes
def test_weight_of_a_broadcast_input_has_torchs_gradient(name, mode, device):
    inputs = [tensor.to(device) for tensor in (x(5, 1), x(5, 3), x(5, 1))]
    with gpuloss.backend(mode):
        got, want = (
            value_and_gradients(lambda a, b, w, f=f: f(a, b, weight=w), inputs)
            for f in (getattr(G, name), getattr(F, name))
        )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("cosine_embedding_loss", (x(3, 4), x(3, 1), y(3) + 1)),
        ("triplet_margin_loss", (x(3, 1), x(3, 1), x(3, 4))),
    ],
)
def test_norms_of_a_broadcast_axis_go_to_torch(name, inputs, device):
    inputs = [tensor.to(device) for tensor in inputs]
    with pytest.raises(gpuloss.UnsupportedError, match="norm before it broadcasts"):
        getattr(G, name)(*inputs)
    with gpuloss.backend("auto"):
        for keywords in [{}, {"out_dtype": torch.float64}]:
            got = getattr(G, name)(*inputs, **keywords)
            torch.testing.assert_close(got, getattr(F, name)(*inputs))


def test_own_distance_goes_to_torch_and_takes_the_keywords(device):
    inputs, mask = torch.randn(3, 6, 4, device=device), torch.arange(6, device=device) < 4
    options = {"distance_function": lambda a, b: (a - b).abs().amax(-1), "swap": True}
    with pytest.raises(gpuloss.UnsupportedError, match="distance_function"):
        gpuloss.TripletMarginWithDistanceLoss(**options)(*inputs)
    with gpuloss.backend("auto"):
        got = gpuloss.TripletMarginWithDistanceLoss(**options)(*inputs, mask=mask)
    torch.testing.assert_close(got, nn.TripletMarginWithDistanceLoss(**options)(*inputs[:, :4]))
    options["distance_function"] = nn.PairwiseDistance(3, 0.1)
    got, want = (space.TripletMarginWithDistanceLoss(**options)(*inputs) for space in (gpuloss, nn))
    torch.testing.assert_close(got, want)


def test_a_learned_margin_goes_to_torch(device):
    inputs, margin = (
        torch.randn(3, 6, 4, device=device),
        nn.Parameter(torch.ones((), device=device)),
    )
    with gpuloss.backend("auto"):
        losses = [
            space.TripletMarginWithDistanceLoss(margin=margin)(*inputs) for space in (gpuloss, nn)
        ]
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, margin)) for loss in losses))


def test_the_unfused_class(device):
    features, classes = torch.randn(6, 8, device=device), torch.arange(6, device=device)
    ours = gpuloss.AdaptiveLogSoftmaxWithLoss(8, 10, [2, 5], 2.0, device=device)
    theirs = nn.AdaptiveLogSoftmaxWithLoss(8, 10, [2, 5], 2.0, device=device)
    theirs.load_state_dict(ours.state_dict())
    with pytest.raises(gpuloss.UnsupportedError, match="no kernel"):
        ours(features, classes)
    with gpuloss.backend("auto"):
        got = pickle.loads(pickle.dumps(ours))(features, classes)
    torch.testing.assert_close(got, theirs(features, classes))


def test_the_deprecated_class_warns_and_is_fused():
    with pytest.warns(FutureWarning, match="NLLLoss2d"):
        module = gpuloss.NLLLoss2d(ignore_index=1)
    scores, classes = trained(2, 3, 4, 5), torch.randint(3, (2, 4, 5))
    assert ran_in_the_core(module(scores, classes))
    torch.testing.assert_close(module(scores, classes), F.nll_loss(scores, classes, ignore_index=1))


class Model(nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.criterion = criterion

    def forward(self, input, target):
        return self.criterion(input, target) + G.l1_loss(input, input * 2)


@cases(only="in_torch")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@scripting
def test_scripted_modules_are_torchs(case):
    ours, theirs, inputs = twins(case)
    if not isinstance(outcome(torch.jit.script, theirs)[0], nn.Module):
        pytest.skip("torch's cannot be scripted")
    torch.testing.assert_close(torch.jit.script(ours)(*inputs), theirs(*inputs))


def test_fx():
    inputs, model = (x(5, 4), torch.randint(4, (5,))), Model(gpuloss.CrossEntropyLoss(x(4)))
    graph = torch.fx.symbolic_trace(model)
    assert {G.cross_entropy, G.l1_loss} <= {node.target for node in graph.graph.nodes}
    torch.testing.assert_close(graph(*inputs), model(*inputs))


@scripting
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_script_and_trace_of_a_model():
    inputs, others = ((x(5, 4), torch.randint(4, (5,))) for _ in range(2))
    model = Model(gpuloss.CrossEntropyLoss(x(4)))
    want, graph = model(*others), torch.fx.symbolic_trace(model)
    for converted in [
        torch.jit.script(graph),
        torch.jit.trace(model, inputs),
        torch.jit.script(model),
    ]:
        torch.testing.assert_close(converted(*others), want)
    with pytest.raises(RuntimeError, match="out_dtype"):
        torch.jit.script(gpuloss.MSELoss(out_dtype=torch.float32))


def test_a_torch_function_override_sees_torchs_function(device):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result * 2 if function is F.mse_loss else result

    first, second = torch.randn(2, 5, device=device)
    want = 2 * F.mse_loss(first, second)
    with gpuloss.backend("auto"):
        assert gpuloss.MSELoss()(first.as_subclass(Doubling), second) == want
        assert G.mse_loss(first, target=second.as_subclass(Doubling)) == want
