"""The adapters against MONAI's own classes, in float64."""

import inspect
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from compare import error, modes, value_and_gradients
from monai import losses
from monai.data import MetaTensor
from segmentation import labels, scores, shares

import gpuloss
from examples import segment_shapes
from gpuloss.integrations import monai

pytestmark = pytest.mark.filterwarnings("ignore:.*single channel")

WEIGHT = torch.tensor([0.5, 2.0, 1.0, 1.5])
OF_ALL = [
    {},
    {"include_background": False},
    {"reduction": "sum"},
    {"reduction": "none"},
    {"reduction": "none", "batch": True, "include_background": False},
    {"batch": True, "smooth_nr": 0.0, "smooth_dr": 0.1},
    {"squared_pred": True, "soft_label": True},
    {"squared_pred": True},
    {"soft_label": True},
    {"jaccard": True, "smooth_nr": 1.0},
    {"weight": WEIGHT},
    {"ignore_index": 255},
    {"ignore_index": 255, "include_background": False},
    {"alpha": 0.3},
    {"alpha": 0.3, "beta": 0.9},
    {"gamma": 0.5, "weight": WEIGHT, "include_background": True},
    {"lambda_dice": 0.5, "lambda_ce": 2.0},
    {"lambda_dice": 0.5, "lambda_focal": 2.0},
    {"label_smoothing": 0.1},
]
ACTIVATIONS = {"FocalLoss": [{}, {"use_softmax": True}]}


def accepts(name, options):
    is_sum = name in ("DiceCELoss", "DiceFocalLoss")
    if options.get("reduction") == "none" and (is_sum or options.get("use_softmax")):
        return False
    return options.keys() <= inspect.signature(getattr(losses, name)).parameters.keys()


CALLS = [
    pytest.param(name, activation | options, id=f"{name}-{activation | options}")
    for name in monai.__all__
    for activation in ACTIVATIONS.get(name, [{"softmax": True}, {"sigmoid": True}])
    for options in OF_ALL
    if accepts(name, activation | options)
]


def assert_same(name, options, x, y):
    ours, theirs = (getattr(module, name)(**options).to(x.device) for module in (monai, losses))
    gots = value_and_gradients(lambda x: ours(x, y), [x])
    wants = value_and_gradients(lambda x: theirs.double()(x, y.double()), [x.double()])
    for got, want in zip(gots, wants, strict=True):
        assert got.shape == want.shape
        assert error(got, want) < 2e-6  # its focal loss is float32


@pytest.mark.parametrize(("name", "options"), CALLS)
@modes
def test_same_values_and_gradients(name, options, mode, device):
    shape = (2, 4, 5, 6, 3)
    x, classes = scores(shape, device=device), labels(shape, device=device)[:, None]
    one_hot = F.one_hot(classes[:, 0], 4).movedim(-1, 1)
    if "ignore_index" in options:
        classes[..., 1], one_hot[..., 1] = 255, 0
    with gpuloss.backend(mode):
        for y in (classes.float(), classes.to(torch.uint8)):
            assert_same(name, options | {"to_onehot_y": True}, x, y)
        for y in (one_hot, one_hot.float(), shares(shape, device=device)):
            assert_same(name, options, x, y)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *itertools.product(["DiceLoss", "TverskyLoss", "DiceCELoss"], [{"sigmoid": True}]),
        ("DiceLoss", {"sigmoid": True, "ignore_index": 0, "weight": 3.0}),
        ("DiceLoss", {"softmax": True, "to_onehot_y": True, "include_background": False}),
        ("DiceLoss", {"other_act": torch.tanh}),
        ("DiceCELoss", {"sigmoid": True, "weight": torch.tensor([3.0])}),
        ("DiceFocalLoss", {"sigmoid": True, "to_onehot_y": True}),
        ("FocalLoss", {"ignore_index": 0, "weight": 3.0, "alpha": 0.2}),
    ],
)
def test_one_channel(name, options, device):
    shape = (3, 1, 7, 8)
    assert_same(name, options, scores(shape, device=device), shares(shape, device=device).round())


@pytest.mark.parametrize(
    ("name", "options", "classes"),
    [
        ("DiceLoss", {"softmax": True, "ignore_index": 1}, 4),
        ("DiceLoss", {"softmax": True, "weight": [1, 2, 3], "include_background": False}, 4),
        ("DiceCELoss", {"softmax": True, "weight": WEIGHT, "include_background": False}, 4),
        ("FocalLoss", {"include_background": False}, 2),
        ("FocalLoss", {"use_softmax": True, "alpha": [0.1, 0.2, 0.3], "weight": 2.0}, 3),
    ],
)
def test_classes_with_rarer_options(name, options, classes, device):
    shape = (3, classes, 7, 8)
    x, y = scores(shape, device=device), labels(shape, device=device)[:, None]
    assert_same(name, options | {"to_onehot_y": True}, x, y)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("DiceLoss", {"ignore_index": 1}, "names a channel"),
        ("TverskyLoss", {"soft_label": True}, "may be negative"),
        ("TverskyLoss", {"alpha": torch.tensor(0.3, requires_grad=True)}, "is a tensor"),
        ("FocalLoss", {"alpha": [0.1, 0.2, 0.3, 0.4]}, "alpha is not a number"),
        ("FocalLoss", {"use_softmax": True, "reduction": "none"}, "no term for each class"),
        ("FocalLoss", {"use_softmax": True, "weight": WEIGHT.clone().requires_grad_()}, "grad"),
        ("FocalLoss", {"ignore_index": 255, "reduction": "sum"}, "a mean for each image"),
    ],
)
def test_other_options_are_monais_own(name, options, reason, device):
    x, y = shares((2, 4, 5), device=device), shares((2, 4, 5), device=device)
    with pytest.raises(gpuloss.UnsupportedError, match=reason):
        getattr(monai, name)(**options)(x, y)
    with gpuloss.backend("auto"):
        assert_same(name, options, x, y)


@pytest.mark.parametrize("name", monai.__all__)
def test_it_stands_in_for_monais_class(name, device):
    options = {"to_onehot_y": True} | ({} if name == "FocalLoss" else {"softmax": True})
    options |= {} if name == "TverskyLoss" else {"weight": WEIGHT}
    ours, theirs = (getattr(module, name)(**options).to(device) for module in (monai, losses))
    assert isinstance(ours, type(theirs))
    ours.load_state_dict(theirs.state_dict())
    x, y = scores((2, 4, 5, 6), device=device), labels((2, 4, 5, 6), device=device)[:, None]
    got = pickle.loads(pickle.dumps(ours))(MetaTensor(x), MetaTensor(y))
    torch.testing.assert_close(got, theirs(x, y))


@pytest.mark.parametrize("name", monai.__all__)
def test_bad_input(name):
    loss, x = getattr(monai, name)(to_onehot_y=True), scores((2, 4, 5))
    with pytest.raises(IndexError, match="out of bounds"):
        loss(x, torch.full((2, 1, 5), 4))
    with pytest.raises(IndexError, match="out of bounds"):
        loss(x, torch.full((2, 1, 5), -100))
    with gpuloss.backend("auto"), pytest.raises((AssertionError, ValueError), match="shape"):
        loss(x, torch.ones(2, 1, 6))


@pytest.mark.parametrize("name", monai.__all__)
def test_compiles_with_dynamic_shapes(name):
    torch._dynamo.reset()
    x, y = scores((2, 4, 5, 6)), labels((2, 4, 5, 6))[:, None]
    loss = getattr(monai, name)(to_onehot_y=True, include_background=False)
    compiled = torch.compile(loss, backend="aot_eager", dynamic=True, fullgraph=True)
    torch.testing.assert_close(*(value_and_gradients(f, [x, y]) for f in (compiled, loss)))


def test_a_learned_weight_and_an_empty_batch():
    x, y, weight = scores((2, 4, 5)), shares((2, 4, 5)), WEIGHT.clone().requires_grad_()
    with gpuloss.backend("auto"):
        got, want = (
            torch.autograd.grad(module.DiceCELoss(softmax=True, weight=weight)(x, y), weight)
            for module in (monai, losses)
        )
    torch.testing.assert_close(got, want)
    assert monai.FocalLoss(reduction="sum")(x[:0], y[:0]) == 0


def test_dice_with_cross_entropy_is_one_call_of_the_core(device):
    x, y = scores((2, 4, 5), device=device), labels((2, 4, 5), device=device)[:, None]
    loss = monai.DiceCELoss(to_onehot_y=True, softmax=True)(x.requires_grad_(), y)
    assert "FusedLoss" in loss.grad_fn.name()


def test_the_example_trains_alike(device):
    ours, theirs = (run.losses for run in segment_shapes.train_both(5, device.type).values())
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert ours[-1] < ours[0]


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("", "dice", losses.GeneralizedDiceLoss(to_onehot_y=True, softmax=True)),
        ("", "cross_entropy", torch.nn.CrossEntropyLoss(reduction="sum")),
        ("", "lambda_ce", torch.nn.Parameter(torch.tensor(0.5))),
        ("cross_entropy", "weight", WEIGHT),
        ("cross_entropy", "ignore_index", 0),
        ("dice", "class_weight", WEIGHT),
        ("dice", "ignore_index", 0),
        ("dice", "reduction", "sum"),
    ],
)
def test_a_changed_part_of_dice_with_cross_entropy_is_heard(part, name, value):
    def results(module):
        loss = module.DiceCELoss(to_onehot_y=True, softmax=True)
        setattr(loss.get_submodule(part), name, value)
        return value_and_gradients(loss, inputs)

    inputs = [scores((2, 4, 5)), labels((2, 4, 5))[:, None]]
    torch.testing.assert_close(results(monai), results(losses))


def test_one_pass_refuses_two_weights():
    loss = monai.DiceCELoss(softmax=True, weight=WEIGHT)
    loss.cross_entropy.weight = WEIGHT.flip(0)
    with pytest.raises(ValueError, match="differ"):
        loss(scores((2, 4, 5)), shares((2, 4, 5)))


@pytest.mark.parametrize("name", ["DiceLoss", "TverskyLoss", "FocalLoss"])
def test_monai_1_6_0_has_no_ignore_index(name):
    loss, x, y = getattr(monai, name)(), shares((2, 4, 5)), shares((2, 4, 5))
    vars(loss).pop("ignore_index", None)
    torch.testing.assert_close(loss(x, y), getattr(losses, name)()(x, y))
