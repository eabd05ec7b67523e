"""The adapters against the classes of segmentation_models_pytorch, in float64."""

import inspect
import itertools

import pytest
import torch
from compare import error, modes, value_and_gradients
from segmentation import labels, scores, shares
from segmentation_models_pytorch import losses

import gpuloss
from gpuloss.integrations import segmentation_models_pytorch as adapters

OPTIONS = [
    {},
    {"smooth": 1.0},
    {"log_loss": True},
    {"eps": 50.0},
    {"ignore_index": 255},
    {"classes": [3, 0, 0]},
    {"class_weights": [0.5, 2.0, 1.0, 1.5]},
    {"classes": [-1, 1], "class_weights": [0.5, 2.0, 1.0, 1.5], "log_loss": True},
    {"alpha": 0.3, "gamma": 1.5},
    {"alpha": 0.3, "beta": 0.0},
    {"reduction": "sum", "ignore_index": 255},
    {"reduction": "sum", "class_weights": [0.5, 2.0, 1.0, 1.5]},
]


def accepts(name, mode, options):
    if mode == "binary" and options.keys() & {"classes", "class_weights"}:
        return False
    if (name, mode) == ("FocalLoss", "multilabel") and "ignore_index" in options:
        return False  # the library's own fails
    return options.keys() <= inspect.signature(getattr(losses, name)).parameters.keys()


CALLS = [
    pytest.param(*call, id="-".join(map(str, call)))
    for call in itertools.product(adapters.__all__, ["binary", "multiclass", "multilabel"], OPTIONS)
    if accepts(*call)
]


def assert_same(name, options, x, y):
    ours, theirs = (getattr(module, name)(**options) for module in (adapters, losses))
    gots = value_and_gradients(lambda x: ours(x, y), [x])
    wants = value_and_gradients(lambda x: theirs(x, y), [x.double()])
    for got, want in zip(gots, wants, strict=True):
        assert got.shape == want.shape
        assert error(got, want) < 1e-6


@pytest.mark.parametrize(("name", "kind", "options"), CALLS)
@modes
def test_same_values_and_gradients(name, kind, options, mode, device):
    shape = (3, 1 if kind == "binary" else 4, 7, 6)
    x, soft = scores(shape, device=device), shares(shape, device=device)
    soft[:, 2:3] = 0  # a class that is absent
    targets = [soft, soft.round().long(), *[soft[:, 0].round()] * (kind == "binary")]
    for y in [labels(shape, device=device) | 1] if kind == "multiclass" else targets:
        if "ignore_index" in options:
            y[..., 1] = 255
        with gpuloss.backend(mode):
            assert_same(name, {"mode": kind, **options}, x, y)
            if name != "FocalLoss":
                assert_same(name, {"mode": kind, "from_logits": False, **options}, x.sigmoid(), y)


@pytest.mark.parametrize("name", adapters.__all__)
def test_a_binary_input_needs_no_channel(name, device):
    x, y = scores((3, 7, 6), device=device), shares((3, 1, 7, 6), device=device).round()
    assert_same(name, {"mode": "binary"}, x, y)


@pytest.mark.parametrize("name", adapters.__all__)
def test_labels_in_bytes(name, device):
    x, y = scores((2, 256, 3, 3), device=device), labels((2, 255, 3, 3), torch.uint8, device)
    y[0, 0] = 255
    assert_same(name, {"mode": "multiclass", "ignore_index": -1}, x, y)


@pytest.mark.parametrize(
    ("name", "kind", "shape"),
    [("FocalLoss", "multilabel", (2, 4, 4, 3)), ("DiceLoss", "multiclass", (4, 2, 4))],
)
def test_a_scrambled_target_gets_the_librarys_error(name, kind, shape):
    with gpuloss.backend("auto"), pytest.raises((ValueError, AssertionError)):
        getattr(adapters, name)(kind)(torch.ones(2, 3, 4, 4), torch.ones(shape, dtype=torch.int64))


def test_to_the_focal_loss_an_unknown_label_is_a_negative(device):
    x, y = scores((2, 3, 5), device=device), torch.arange(-2, 8, device=device).view(2, 5)
    assert_same("FocalLoss", {"mode": "multiclass"}, x, y)


@pytest.mark.parametrize(
    "options",
    [{"normalized": True}, {"reduced_threshold": 0.5}, {"from_logits": False}, {"reduction": None}],
    ids=str,
)
def test_other_options_are_the_librarys_own(options, device):
    x, y = shares((2, 1, 5), device=device), shares((2, 1, 5), device=device).round()
    with pytest.raises(gpuloss.UnsupportedError, match=next(iter(options))):
        adapters.FocalLoss("binary", **options)(x, y)
    with gpuloss.backend("auto"):
        assert_same("FocalLoss", {"mode": "binary", **options}, x, y)


def test_a_subclass_keeps_its_own_score():
    class Halved(adapters.DiceLoss):
        def compute_score(self, *arguments, **keywords):
            return super().compute_score(*arguments, **keywords) / 2

    x, y = scores((2, 1, 5)), torch.ones(2, 1, 5)
    with gpuloss.backend("auto"):
        got = Halved("binary")(x, y)
    torch.testing.assert_close(1 - got, (1 - losses.DiceLoss("binary")(x, y)) / 2)


@pytest.mark.parametrize(
    ("name", "option", "fused"),
    [
        ("FocalLoss", "alpha", False),
        ("FocalLoss", "gamma", False),
        ("TverskyLoss", "alpha", False),
        ("TverskyLoss", "beta", False),
        ("TverskyLoss", "gamma", True),
        ("DiceLoss", "smooth", False),
    ],
)
def test_a_trained_setting_gets_its_gradient(name, option, fused):
    def results(module):
        def loss(x, number):
            return getattr(module, name)("multilabel", **{option: number})(x, y)

        return value_and_gradients(loss, [x, torch.tensor(1.0)])

    x, y = scores((2, 3, 5)), shares((2, 3, 5)).round()
    if not fused:
        with pytest.raises(gpuloss.UnsupportedError, match=option):
            results(adapters)
    with gpuloss.backend("native" if fused else "auto"):
        torch.testing.assert_close(results(adapters), results(losses))


def test_too_few_class_weights_are_the_librarys_own():
    options = {"mode": "multiclass", "classes": [0], "class_weights": [2.0], "log_loss": True}
    x, y = scores((2, 3, 5)), labels((2, 3, 5))
    with pytest.raises(gpuloss.UnsupportedError, match="class_weights"):
        adapters.DiceLoss(**options)(x, y)
    with gpuloss.backend("auto"):
        assert_same("DiceLoss", options, x, y)


@pytest.mark.parametrize(
    ("name", "step"), [("DiceLoss", "aggregate_loss"), ("FocalLoss", "focal_loss_fn")]
)
def test_a_step_that_is_set_on_the_object_is_not_fused(name, step):
    loss = getattr(adapters, name)("binary")
    setattr(loss, step, torch.sum)
    with pytest.raises(gpuloss.UnsupportedError, match=f"its own {step}"):
        loss(scores((2, 1, 5)), torch.ones(2, 1, 5))
