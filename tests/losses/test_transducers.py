"""What is particular to RNN-T. tests/contract/test_sequences.py has what it shares with CTC."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchaudio
from compare import (
    assert_accurate,
    assert_same_bits,
    error,
    modes,
    reductions,
    value_and_gradients,
    widened,
)
from sequences import JOINT, RELU_JOINT, RNNT, RNNT_OF_LOGS, of_cases, rnnt_by_every_path

import gpuloss
from gpuloss import functional as G

both_joints = of_cases([JOINT, RELU_JOINT])


@pytest.mark.parametrize("labels", [[], [1], [2, 2], [1, 2, 1, 2]], ids=str)
@pytest.mark.parametrize("frames", [1, 2, 5])
def test_is_the_sum_over_every_path(labels, frames, device):
    x = torch.randn(frames, len(labels) + 1, 3, dtype=torch.float64, device=device)
    targets = torch.tensor([labels], dtype=torch.int64, device=device)
    got = value_and_gradients(
        lambda x: G.rnnt_loss(x[None], targets, [frames], [len(labels)], 0), [x]
    )
    want = value_and_gradients(lambda x: rnnt_by_every_path(x.log_softmax(2), labels), [x])
    torch.testing.assert_close(got, want, rtol=1e-12, atol=1e-13)


@modes
@reductions
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("blank", "clamp"), [(-1, -1), (6, 0.1), (-1, 0)])
def test_agrees_with_torchaudio(blank, clamp, fused, reduction, mode, device):
    x, *rest = (RNNT if fused else RNNT_OF_LOGS).inputs()
    rest[2].clamp_(min=1)
    inputs, options = [x, *(each.int() for each in rest)], (blank, clamp, reduction, fused)
    theirs = torchaudio.transforms.RNNTLoss(*options)
    ours = pickle.loads(pickle.dumps(gpuloss.RNNTLoss(*options)))
    with gpuloss.backend(mode):
        got = value_and_gradients(ours, [each.to(device) for each in inputs])
    want = value_and_gradients(theirs, inputs)
    torch.testing.assert_close([each.cpu() for each in got], want, rtol=1e-4, atol=1e-5)


@modes
def test_padding_past_the_longest_sequence(mode, device):
    x, targets = torch.zeros(1, 3, 4, 3, device=device), torch.tensor([[1, 9]], device=device)
    with gpuloss.backend(mode):
        value, gradient = value_and_gradients(lambda x: G.rnnt_loss(x, targets, [2], [1], 0), [x])
    assert value.item() == pytest.approx(math.log(13.5))
    assert gradient[0, :2, :2].any(-1).all()
    assert not gradient[0, 2].any()
    assert not gradient[0, :, 2:].any()


@modes
def test_fastemit_changes_only_the_gradient_by_the_labels(mode, device):
    inputs = RNNT_OF_LOGS.inputs(device=device)
    with gpuloss.backend(mode):
        plain, eager = (value_and_gradients(RNNT_OF_LOGS, inputs, fastemit=x) for x in (0, 0.5))
    assert plain[0] == eager[0]
    torch.testing.assert_close(eager[1][..., -1], plain[1][..., -1])
    torch.testing.assert_close(eager[1][..., :-1], 1.5 * plain[1][..., :-1])
    assert_accurate(RNNT, inputs, fastemit=0.5)


@pytest.mark.parametrize("shape", [(1, 3000, 300, 3), (2, 3, 2500, 4)], ids=str)
def test_a_long_lattice_keeps_its_digits(shape, device):
    x, *rest = RNNT.inputs(shape, device=device)
    got = value_and_gradients(RNNT, [x, *rest])
    want = value_and_gradients(RNNT.expected, [x.double(), *rest])
    assert error(got[0], want[0]) < 1e-6
    assert error(got[1], want[1]) < 2e-5


@both_joints
@reductions
@pytest.mark.parametrize("features", [8, 13])
def test_a_joint_network_in_many_strips(case, features, reduction, device):
    """Some strips end within a sequence, and some hold several."""
    shape = (7, 23, 9, 1029) if device.type == "cpu" else (7, 23, 9, 40005)
    shape = (shape[0] * 3, *shape[1:]) if device.type == "cpu" else shape
    assert_accurate(case, case.inputs(shape, device=device, features=features), reduction=reduction)


@both_joints
@reductions
@pytest.mark.parametrize("trained", [[0], [1], [2], [3], [0, 1]], ids=str)
def test_any_part_of_a_joint_network_may_train(case, trained, reduction, device):
    inputs = case.inputs(device=device)
    want = value_and_gradients(case, inputs, reduction=reduction)

    def of_some(*own):
        given = dict(enumerate(inputs)) | dict(zip(trained, own, strict=True))
        return case(*given.values(), reduction=reduction)

    got = value_and_gradients(of_some, [inputs[index] for index in trained])
    assert_same_bits(got, [want[0], *(want[index + 1] for index in trained)])


@modes
@reductions
def test_a_joint_network_takes_the_options_of_rnnt(reduction, mode, device):
    encoded, predicted, weight, _, targets, *lengths = JOINT.inputs(device=device)
    options = {"blank": 0, "clamp": 0.05, "fastemit": 0.1, "reduction": reduction}
    rest = (targets + 1, *lengths)
    module = pickle.loads(pickle.dumps(gpuloss.LinearRNNTLoss(activation="relu", **options)))

    def of_whole_logits(encoded, predicted, weight):
        logits = F.linear((encoded[:, :, None] + predicted[:, None]).relu(), weight)
        return G.rnnt_loss(logits, *rest, **options)

    with gpuloss.backend(mode):
        got = value_and_gradients(module, [encoded, predicted, weight, *rest])
    want = value_and_gradients(of_whole_logits, [encoded, predicted, weight])
    torch.testing.assert_close(got, want)


@modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_joint_network_under_autocast(dtype, mode, device):
    """With so many terms, float16 slopes would underflow if they waited for the loss scale."""
    inputs = JOINT.inputs(device=device, features=16)
    want = value_and_gradients(JOINT.expected, [widened(x) for x in inputs], divisor=2**22)

    def scaled(*inputs):
        with torch.autocast(device.type, dtype), gpuloss.backend(mode):
            return JOINT(*inputs, divisor=2**22) * 2**24

    got = value_and_gradients(scaled, inputs)
    assert all(each.dtype == torch.float32 for each in got)
    for own, exact in zip(got, want, strict=True):
        assert 1e-6 < error(own / 2**24, exact) < 4 * torch.finfo(dtype).eps


@modes
def test_a_joint_network_of_mixed_dtypes(mode, device):
    inputs = JOINT.inputs(device=device)
    inputs[:4] = [inputs[0].bfloat16(), inputs[1].half(), inputs[2], inputs[3].bfloat16()]
    with gpuloss.backend(mode):
        assert_accurate(JOINT, inputs)


@pytest.mark.cuda
def test_a_joint_networks_memory_is_a_strip_and_a_few_numbers_per_node():
    shape = (32, 500, 99, 32768)  # whose float32 logits would take 195 GiB
    inputs = JOINT.inputs(shape, torch.bfloat16, "cuda", features=64)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    value, *gradients = value_and_gradients(JOINT, inputs, torch.ones_like, reduction="none")
    assert torch.cuda.max_memory_allocated() - before < (256 + 128) * 2**20
    few = [inputs[0][-1:, :40], inputs[1][-1:, :9], *inputs[2:4], inputs[4][-1:, :8]]
    inputs[5][-1], inputs[6][-1] = 40, 8
    want = value_and_gradients(
        JOINT.expected, [*map(widened, few), inputs[5][-1:], inputs[6][-1:]], torch.ones_like
    )
    value, *gradients = value_and_gradients(JOINT, inputs, torch.ones_like, reduction="none")
    assert error(value[-1], want[0]) < 1e-4
    assert error(gradients[0][-1:, :40], want[1]) < 1e-2
    assert all(each.isfinite().all() for each in gradients)


X, TARGETS, LENGTHS = torch.zeros(2, 6, 4, 5), torch.ones(2, 3, dtype=torch.int64), ([6, 6], [3, 3])
ENCODED, PREDICTED, WEIGHT = X[:, :, 0], X[:, 0], torch.zeros(7, 5)


@modes
@pytest.mark.parametrize(
    ("call", "exception", "message"),
    [
        (lambda: G.rnnt_loss(X[0], TARGETS, *LENGTHS), RuntimeError, r"U \+ 1, C\].*\[6, 4, 5\]"),
        (lambda: G.rnnt_loss(X, TARGETS[0], *LENGTHS), RuntimeError, r"must be \[B, U\].*\[3\]"),
        (lambda: G.rnnt_loss(X, TARGETS.float(), *LENGTHS), RuntimeError, "must be integral"),
        (lambda: G.rnnt_loss(X[:, :, :3], TARGETS, *LENGTHS), RuntimeError, "3, outside 0 to 2"),
        (lambda: G.rnnt_loss(X[:, :, :0], TARGETS, *LENGTHS), RuntimeError, "there are none"),
        (lambda: G.rnnt_loss(X, TARGETS, [6], [3, 3]), RuntimeError, "logit_lengths must be of"),
        (lambda: G.rnnt_loss(X, TARGETS, *LENGTHS, 5), RuntimeError, "from -5 to 4, but is 5"),
        (lambda: G.rnnt_loss(X, TARGETS, *LENGTHS, fastemit=-1), ValueError, "fastemit must be"),
        (
            lambda: G.linear_rnnt_loss(ENCODED, PREDICTED[:1], WEIGHT, TARGETS, *LENGTHS),
            RuntimeError,
            r"\[2, 6, 5\] and \[1, 4, 5\]",
        ),
        (
            lambda: G.linear_rnnt_loss(ENCODED, PREDICTED, WEIGHT.T, TARGETS, *LENGTHS),
            RuntimeError,
            "equal encoded and linear_weight last dimensions",
        ),
        (
            lambda: G.linear_rnnt_loss(
                ENCODED, PREDICTED, WEIGHT, TARGETS, *LENGTHS, activation=""
            ),
            ValueError,
            "activation must be one of",
        ),
    ],
)
def test_bad_arguments(call, exception, message, mode):
    with gpuloss.backend(mode), pytest.raises(exception, match=message):
        call()


@pytest.mark.parametrize("mode", ["native", "torch"])
@pytest.mark.parametrize("clamp", [0.1, math.inf])
def test_a_clamp_holds_under_vmap(clamp, mode):
    x, *rest = RNNT.inputs()
    weights = torch.arange(len(x)) - 1.0

    def loss(x):
        return G.rnnt_loss(x, *rest, -1, clamp, "none") @ weights

    leaf = x.clone().requires_grad_()
    (want,) = torch.autograd.grad(loss(leaf), leaf)
    with gpuloss.backend(mode):
        got = torch.func.grad(lambda x: torch.func.vmap(loss)(x).sum())(x[None])[0]
    torch.testing.assert_close(got, want)


def test_export_does_not_lose_a_clamp():
    with gpuloss.backend("torch"), pytest.raises(gpuloss.UnsupportedError, match="clamp"):
        torch.export.export(gpuloss.RNNTLoss(-1, 0.1), tuple(RNNT.inputs()))
