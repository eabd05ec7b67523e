"""Classes, ModelNew, backend modes and errors."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from compare import assert_same_bits, modes, ran_in_the_core, reductions, value_and_gradients
from detection import BOXES
from pairs import fast_ap
from segmentation import OVERLAPS
from table import BY_NAME, CASES, cases, chi_square
from torch.testing._internal.two_tensor import TwoTensor

import gpuloss
from gpuloss import functional as G
from gpuloss import models
from gpuloss._runtime import dispatch


def test_the_table_covers_every_fused_loss():
    assert {case.function.__name__ for case in CASES + BOXES + OVERLAPS} == set(G.__all__) - {
        "ctc_loss",
        "rnnt_loss",
        "linear_rnnt_loss",
        "linear_cross_entropy",
        "linear_distillation_loss",
        "linear_log_probs",
        "linear_token_stats",
        "token_stats",
    }
    public = (getattr(gpuloss, name) for name in gpuloss.__all__)
    modules = {
        item for item in public if isinstance(item, type) and issubclass(item, torch.nn.Module)
    }
    others = {gpuloss.CTCLoss, gpuloss.AdaptiveLogSoftmaxWithLoss, gpuloss.NLLLoss2d}
    others |= {
        gpuloss.RNNTLoss,
        gpuloss.LinearRNNTLoss,
        gpuloss.DiceLoss,
        gpuloss.JaccardLoss,
        gpuloss.TverskyLoss,
        gpuloss.DiceCrossEntropyLoss,
    }
    assert {case.module for case in CASES + BOXES} == modules - others - {
        gpuloss.LinearCrossEntropyLoss
    }


@cases(without="owns_weight")
@reductions
def test_class_equals_function(case, reduction, device):
    inputs, options = case.arguments(case.inputs(device=device))
    keywords = case.per_step(options)
    if not options.keys() <= inspect.signature(case.module).parameters.keys():
        options.pop("weight")  # torch's class has none
    options |= {"reduction": reduction, "out_dtype": torch.float64}
    module = case.module(**options)
    keywords["mask"] = (torch.rand(case.term_shape()) < 0.7).to(device)
    keywords["divisor"] = 5 if reduction == "mean" else None
    want = value_and_gradients(case.function, inputs, **options, **keywords)
    for same in [module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))]:
        assert_same_bits(value_and_gradients(same, inputs, **keywords), want)
    assert set(module.state_dict()) == options.keys() & set(case.named)
    assert b"gpuloss._" not in pickle.dumps(module)
    assert b"._" not in pickle.dumps(case.function)


@cases()
def test_the_shared_keywords_are_spelled_out(case):
    shown = [
        inspect.signature(x).parameters for x in (case.function, case.module, case.module.forward)
    ]
    assert not any(each.kind is each.VAR_KEYWORD for own in shown for each in own.values())
    function, constructor, forward = shown
    assert all(function[name].default is None for name in ("mask", "divisor", "out_dtype"))
    assert {"reduction", "out_dtype"} <= constructor.keys()
    assert {"mask", "divisor"} <= forward.keys()
    assert ("expect_grad" in function) == ("expect_grad" in forward) == (case.engine != "strips")
    with pytest.raises(TypeError, match=rf"{case.function.__name__}\(\).*unexpected.*'masks'"):
        case(*case.inputs(), masks=None)


def test_fx_traces_a_class_as_the_root():
    x, y = torch.randn(2, 5)
    assert torch.fx.symbolic_trace(gpuloss.HuberLoss())(x, y) == G.huber_loss(x, y)


@pytest.mark.parametrize(
    ("model", "oracle"),
    [
        (models.value_loss.ModelNew(), F.mse_loss),
        (models.hinge_embedding.ModelNew(0.7), lambda x, y: F.hinge_embedding_loss(x, y, 0.7)),
        (models.poisson_nll.ModelNew(), F.poisson_nll_loss),
        (
            models.poisson_nll.ModelNew(False, True, 0.1),
            lambda x, y: F.poisson_nll_loss(x, y, False, True, eps=0.1),
        ),
    ],
)
@pytest.mark.parametrize("shapes", [((6, 1), (6,)), ((2, 3), (3, 2)), ((6,), (6,))], ids=str)
def test_pointwise_models_pair_in_flat_order(model, oracle, shapes, device):
    inputs = [torch.rand(shape, device=device) * 3 + 0.1 for shape in shapes]
    want = value_and_gradients(lambda x, y: oracle(x.flatten(), y.flatten()), inputs)
    torch.testing.assert_close(value_and_gradients(model, inputs), want)


def test_rowwise_and_strips_models(device):
    p, q = torch.randn(2, 4, 5, 6, device=device)
    want = chi_square(p, q, 1e-3, dim=1).mean().reshape(1)
    torch.testing.assert_close(models.f_divergence.ModelNew(1e-3)(p, q), want)
    x, labels = BY_NAME["fast_ap"].inputs(device=device)
    want = fast_ap(x, labels, 6, "centers").mean()
    torch.testing.assert_close(models.fast_ap.ModelNew(6)(x, labels), want)


@cases()
@pytest.mark.parametrize("mode", ["auto", "native", "torch"])
def test_mode_chooses_the_code(case, mode, device):
    x, *rest = case.inputs(device=device)
    with gpuloss.backend(mode):
        result = case(x.requires_grad_(), *rest)
    auto = device.type == "cuda" or case.has("binned") or case.name == "batch_hard"
    assert ran_in_the_core(result) == {"auto": auto, "native": True, "torch": False}[mode]
    torch.testing.assert_close(result, case.expected(x, *rest))


def test_mode_is_restored_and_belongs_to_one_thread():
    x = torch.randn(4, requires_grad=True)
    with pytest.raises(KeyError), gpuloss.backend("torch"):
        raise KeyError
    assert ran_in_the_core(G.value_loss(x, x))

    def elsewhere():
        return dispatch.state.mode

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        default = first.submit(elsewhere).result()
        with gpuloss.backend("auto" if default == "torch" else "torch"):
            assert second.submit(elsewhere).result() == default
    with pytest.raises(ValueError, match="'fast'"), gpuloss.backend("fast"):
        pass


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: G.fast_ap_loss(x, x[:, 0] > 0, 1025), "limit of 1024"),
        (lambda x: G.value_loss(x, x.abs().to(torch.uint16)), "returns has dtype torch.uint16"),
        (lambda x: G.value_loss(TwoTensor(x, x.clone()), x + 1), "values is a TwoTensor"),
    ],
)
def test_uncovered_call_raises_in_native_and_falls_back_in_auto(call, reason, device):
    x = torch.randn(6, 3, device=device)
    with pytest.raises(gpuloss.UnsupportedError, match=reason):
        call(x)
    with gpuloss.backend("torch"):
        want = call(x)
    with gpuloss.backend("auto"):
        assert abs(call(x) - want) < 1e-6


@cases()
def test_torch_function_subclass_keeps_its_type(case, device):
    class Tagged(torch.Tensor):
        pass

    x, *rest = case.inputs(device=device)
    result = case(x.as_subclass(Tagged), *rest)
    assert isinstance(result, Tagged)
    assert torch.equal(result, case(x, *rest))


@cases()
@modes
@pytest.mark.parametrize(
    ("keywords", "exception", "message"),
    [
        ({"reduction": "avg"}, ValueError, "avg is not a valid value for reduction"),
        ({"mask": torch.ones(5)}, RuntimeError, r"mask has shape \[5\].*\[7"),
        ({"mask": torch.ones(2, 7, 1)}, RuntimeError, r"mask has shape \[2, 7, 1\]"),
        ({"mask": [True]}, TypeError, "mask must be a Tensor, not list"),
        ({"divisor": 2, "reduction": "sum"}, ValueError, "divisor needs reduction='mean'.*'sum'"),
        ({"divisor": torch.ones(2)}, ValueError, r"divisor must be 0-d.*\[2\]"),
        ({"divisor": "2"}, TypeError, "divisor must be a number"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype.*torch.int32"),
    ],
)
def test_bad_keywords(case, mode, keywords, exception, message):
    with gpuloss.backend(mode), pytest.raises(exception, match=message):
        case(*case.inputs(), **keywords)


@cases()
@modes
def test_bad_inputs(case, mode):
    x, y, *rest = case.inputs()
    with gpuloss.backend(mode):
        with pytest.raises((RuntimeError, ValueError), match=r"(?=.*\b7\b)(?=.*\b5\b)"):
            case(x, y[:5] if case.engine != "strips" or y.dim() == 1 else y[:, :5], *rest)
        with pytest.raises(TypeError, match="must be a Tensor, not list"):
            case(x, [1.0], *rest)
        with pytest.raises((TypeError, gpuloss.UnsupportedError), match=r"torch\.complex64"):
            case(x.cfloat(), y, *rest, out_dtype=torch.float32)
        with pytest.raises(RuntimeError, match="is on meta"):
            case(x, y.to("meta"), *rest)


X = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("call", "exception", "message"),
    [
        (lambda: G.value_loss(X, X[0]), ValueError, r"\[4, 3\] and returns \[3\]"),
        (lambda: G.value_loss(X, X.T), ValueError, "only by axes of size 1"),
        (lambda: G.hinge_embedding_loss(X, X, "1"), TypeError, "margin must be a number"),
        (lambda: G.chi_square_divergence(X, X, dim=2), IndexError, r"\[-2, 1\], but is 2"),
        (lambda: G.chi_square_divergence(X, X[:, :1]), RuntimeError, "must match on dim -1"),
        (lambda: G.chi_square_divergence(X, X[0], dim=0), RuntimeError, "must match on dim 0"),
        (lambda: G.chi_square_divergence(X, X, -1.0), ValueError, "eps must not be negative"),
        (lambda: G.fast_ap_loss(X, X[:, 0], 0), ValueError, "num_bins must be at least 1"),
        (lambda: G.fast_ap_loss(X, X[:, 0], 2.5), TypeError, "num_bins must be an integer"),
        (lambda: G.fast_ap_loss(X, X[:, 0], binning="x"), ValueError, "binning must be.*'x'"),
        (lambda: G.fast_ap_loss(X[0], X[0]), ValueError, r"\[N, D\], but has shape \[3\]"),
        (lambda: G.fast_ap_loss(X, X[:, :1]), ValueError, r"labels.*\[4, 1\]"),
    ],
)
def test_bad_arguments(call, exception, message):
    with pytest.raises(exception, match=message):
        call()
