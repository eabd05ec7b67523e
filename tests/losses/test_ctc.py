"""What is particular to CTC. tests/contract/test_sequences.py has what it shares with RNN-T."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from compare import (
    assert_accurate,
    assert_same_bits,
    error,
    every_mode,
    ran_in_the_core,
    reductions,
    scripting,
    value_and_gradients,
)
from sequences import CTC, CTC_OF_LOGS, ctc_by_every_path, end_to_end, of_cases

import gpuloss
from gpuloss import functional as G

both_inputs = of_cases([CTC, CTC_OF_LOGS])


@pytest.mark.parametrize(
    "labels", [[], [1], [2, 2], [1, 2, 1], [1, 1, 2], [2, 1, 2, 1, 2]], ids=str
)
@pytest.mark.parametrize("frames", [5, 6])
def test_is_the_sum_over_every_path(labels, frames, device):
    x = torch.randn(frames, 3, dtype=torch.float64, device=device)
    targets = torch.tensor(labels, dtype=torch.int64, device=device)
    got = value_and_gradients(
        lambda x: G.ctc_loss(x, targets, [frames], [len(labels)], 0, "sum", from_logits=True), [x]
    )
    want = value_and_gradients(lambda x: ctc_by_every_path(x.log_softmax(1), labels), [x])
    torch.testing.assert_close(got, want, rtol=1e-12, atol=1e-13)


@every_mode
@reductions
@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        torch.Tensor.tolist,
        torch.Tensor.cpu,
        torch.Tensor.int,
        lambda x: x.to(torch.uint32),
        tuple,
        lambda x: x[:, None],
        lambda x: x.repeat_interleave(2)[::2],
    ],
    ids=["list", "cpu", "int32", "uint32", "tensors", "column", "strided"],
)
def test_every_form_of_the_arguments(form, joined, reduction, mode, device):
    x, targets, frames, lengths = CTC_OF_LOGS.inputs(dtype=torch.float64, device=device)
    targets = end_to_end(targets, lengths) if joined else targets
    want = value_and_gradients(F.ctc_loss, [x, targets, frames, lengths], reduction=reduction)
    for given in (targets, targets.int().cpu(), targets.float(), targets.byte()):
        rest = {"targets": given, "input_lengths": form(frames), "target_lengths": form(lengths)}
        with gpuloss.backend(mode):
            got = value_and_gradients(G.ctc_loss, [x], **rest, reduction=reduction)
        torch.testing.assert_close(got, want)


@every_mode
@reductions
def test_one_sequence_without_a_batch_axis(reduction, mode, device):
    x, targets, frames, lengths = CTC_OF_LOGS.inputs((1, 9, 3, 5), torch.float64, device)
    for rest in [(targets[0], frames[0], lengths[0]), (targets, frames, lengths)]:
        want = value_and_gradients(F.ctc_loss, [x[:, 0], *rest], reduction=reduction)
        with gpuloss.backend(mode):
            got = value_and_gradients(G.ctc_loss, [x[:, 0], *rest], reduction=reduction)
        torch.testing.assert_close(got, want)


@both_inputs
def test_another_blank(case, device):
    x, targets, *lengths = case.inputs(device=device)
    assert_accurate(case, [x, torch.where(targets == 4, 0, targets), *lengths], blank=4)


@pytest.mark.parametrize("lengths", [[0, 0, 700, 0, 1, 0, 0, 2], [3] * 600], ids=["uneven", "many"])
def test_targets_end_to_end_are_as_padded_ones(lengths, device):
    """A block that suits their mean length takes the longest in several panels."""
    shape = (len(lengths), 2 * max(lengths), max(lengths), 9)
    x, targets, frames, _ = CTC.inputs(shape, device=device)
    rest = [frames.fill_(len(x)), torch.tensor(lengths, device=device)]
    mask = torch.arange(len(lengths), device=device) % 3 != 1
    got = value_and_gradients(CTC, [x, end_to_end(targets, rest[1]), *rest], mask=mask)
    want = value_and_gradients(CTC, [x, targets, *rest], mask=mask)
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-9)


@both_inputs
@pytest.mark.parametrize("classes", [2, 3])
def test_many_repeats_of_a_label(case, classes, device):
    inputs = case.inputs((3, 150, 70, classes), device=device)
    assert_same_bits(assert_accurate(case, inputs), value_and_gradients(case, inputs))


@every_mode
def test_a_class_that_is_ruled_out(mode, device):
    x = torch.tensor([[[0, 1, -math.inf]], [[0.5, 0, -math.inf]]], device=device)
    rest = (torch.tensor([[1]], device=device), [2], [1], 0, "sum")
    slopes = torch.tensor([[[0.1469898, -0.1469898, 0]], [[0.07590994, -0.07590994, 0]]])
    for function in (
        lambda x: G.ctc_loss(x.log_softmax(2), *rest),
        lambda x: G.ctc_loss(x, *rest, from_logits=True),
    ):
        with gpuloss.backend(mode):
            value, gradient = value_and_gradients(function, [x], torch.ones_like)
        assert value.item() == pytest.approx(0.1832081, rel=1e-6)
        torch.testing.assert_close(gradient.cpu(), slopes, rtol=2e-6, atol=0)


@every_mode
@both_inputs
@pytest.mark.parametrize("cause", ["too_short", "repeat", "no_frames", "ruled_out"])
def test_zero_infinity(case, cause, mode, device):
    x, targets, frames, lengths = case.inputs(device=device)
    targets[0] = torch.tensor([1, 2, 2, 3, 4])
    frames[0] = {"too_short": 4, "repeat": 5, "no_frames": 0, "ruled_out": len(x)}[cause]
    x[:, 0, 3] = -math.inf if cause == "ruled_out" else -3
    inputs, others = [x, targets, frames, lengths], torch.arange(len(frames), device=device) > 0
    want = value_and_gradients(case, inputs, mask=others, divisor=len(frames))
    with gpuloss.backend(mode):
        assert case(*inputs, reduction="none")[0] == math.inf
        got = value_and_gradients(case, inputs, zero_infinity=True)
    torch.testing.assert_close(got, want)
    assert not got[1][:, 0].any()


@every_mode
def test_twenty_thousand_even_frames(mode, device):
    frames = 20000
    rest = (torch.tensor([[1, 2, 3, 4]], device=device), [frames], [4], 0, "sum")
    with gpuloss.backend(mode):
        value, gradient = value_and_gradients(
            lambda x: G.ctc_loss(x, *rest, from_logits=True),
            [torch.zeros(frames, 1, 5, device=device)],
            torch.ones_like,
        )
    paths, first = math.comb(frames + 4, 8), 8 / (frames + 4)
    assert value.item() == pytest.approx(frames * math.log(5) - math.log(paths), rel=1e-6)
    slopes = [0.2 - (1 - first), 0.2 - first, 0.2, 0.2, 0.2]
    assert gradient[0, 0].tolist() == pytest.approx(slopes, rel=1e-5)


@both_inputs
@pytest.mark.parametrize("lean", [0.0, 6.0, -6.0], ids=["even", "to_blanks", "to_labels"])
def test_twenty_thousand_random_frames(case, lean, device):
    """The likeliest start and the likeliest end of a path then lie far apart."""
    x, *rest = CTC.inputs((1, 20000, 150, 12), device=device)
    x[..., 0] += lean
    x = x if case is CTC else x.log_softmax(2)
    got = value_and_gradients(case, [x, *rest])
    want = value_and_gradients(case.expected, [x.double(), *rest])
    assert error(got[0], want[0]) < 1e-6
    assert error(got[1], want[1]) < 1e-5


def test_a_confident_model(device):
    """Its loss is tiny beside what rounding would add over the frames, if that had a bias."""
    path = torch.randint(1, 9, (1000,)).repeat_interleave(2) * (torch.arange(2000) % 2)
    x = (torch.randn(2000, 1, 9) + 14 * F.one_hot(path, 9)[:, None]).log_softmax(2)
    inputs = [x, path[None, 1::2], torch.tensor([2000]), torch.tensor([1000])]
    got = value_and_gradients(CTC_OF_LOGS, [each.to(device) for each in inputs], reduction="sum")
    want = value_and_gradients(CTC_OF_LOGS.expected, [x.double(), *inputs[1:]], reduction="sum")
    assert abs(got[0].cpu() - want[0]) < 1e-5
    assert (got[1].cpu() - want[1]).abs().max() < 1e-6


def test_the_class_and_the_patch(device):
    x, targets, frames, lengths = CTC_OF_LOGS.inputs(device=device)
    x.requires_grad_()
    want = G.ctc_loss(x, targets, frames, lengths, 0, "sum", True)
    module = pickle.loads(pickle.dumps(gpuloss.CTCLoss(0, "sum", True)))
    assert isinstance(module, torch.nn.CTCLoss)
    assert module(x, targets, frames, lengths) == want
    with gpuloss.patch():
        patched = torch.nn.CTCLoss(0, "sum", True)(x, targets, frames.tolist(), lengths.tolist())
    assert ran_in_the_core(patched)
    assert patched == want
    of_logits = gpuloss.CTCLoss(from_logits=True, out_dtype=torch.float64)
    keywords = {"mask": frames > 7, "divisor": 3}
    want = CTC(x, targets, frames, lengths, out_dtype=torch.float64, **keywords)
    assert of_logits(x, targets, frames, lengths, **keywords) == want


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@scripting
def test_torchscript_refuses_to_drop_from_logits():
    inputs = CTC_OF_LOGS.inputs()
    torch.testing.assert_close(torch.jit.script(gpuloss.CTCLoss())(*inputs), G.ctc_loss(*inputs))
    with pytest.raises(RuntimeError, match="from_logits set"):
        torch.jit.script(gpuloss.CTCLoss(from_logits=True))


X, TARGETS = torch.zeros(6, 2, 4), torch.ones(2, 3, dtype=torch.int64)


@every_mode
@pytest.mark.parametrize(
    ("arguments", "exception", "message"),
    [
        ((X[0, 0], TARGETS, [6], [3]), RuntimeError, r"must be \[T, B, C\].*\[4\]"),
        ((X, TARGETS[None], [6, 6], [3, 3]), RuntimeError, r"targets \[B, S\].*\[1, 2, 3\]"),
        ((X, TARGETS[:1], [6, 6], [3, 3]), RuntimeError, r"\[1, 3\], but there are 2 sequences"),
        ((X, TARGETS, [6], [3, 3]), RuntimeError, "input_lengths must be of size batch_size"),
        ((X, TARGETS, [6, 6], 3), TypeError, "target_lengths must be a Tensor or a tuple"),
        ((X, TARGETS, [6, 6.0], [3, 3]), TypeError, "input_lengths must be an integer"),
        ((X, TARGETS, torch.ones(2), [3, 3]), RuntimeError, "input_lengths must be integral"),
        ((X, TARGETS, [6, 7], [3, 3]), RuntimeError, r"input_lengths\[1\] is 7, outside 0 to 6"),
        ((X, TARGETS, [6, 6], [4, 3]), RuntimeError, r"target_lengths\[0\] is 4, outside 0 to 3"),
        ((X, TARGETS[0], [6, 6], [1, 1]), RuntimeError, "do not add up.*2, and not 3"),
        ((X, TARGETS[0], *torch.tensor([[6, 6], [2, 2]])), RuntimeError, "do not add up"),
        ((X, TARGETS, [6, 6], [3, 3], 4), RuntimeError, "blank must be in label range.*is 4"),
        ((X, TARGETS, [6, 6], [3, 3], -1), RuntimeError, "blank must be in label range"),
        ((X, [[1]], [6, 6], [1, 1]), TypeError, "targets must be a Tensor"),
        ((X.long(), TARGETS, [6, 6], [3, 3]), NotImplementedError, "must be floating-point"),
    ],
)
def test_bad_arguments(arguments, exception, message, mode):
    with gpuloss.backend(mode), pytest.raises(exception, match=message):
        G.ctc_loss(*arguments)


def short_and_loose(classes):
    targets = torch.tensor([[1, 1, 2], [3, 4, 1], [2, 3, 3]])
    x = torch.randn(7, 3, classes).log_softmax(2)
    return x, targets, torch.tensor([7, 5, 6]), torch.tensor([3, 0, 2])


both_cpu_routes = pytest.mark.parametrize("classes", [6, 4000])


@every_mode
@both_cpu_routes
def test_transforms_see_the_gradient_of_backward(classes, mode):
    x, *rest = short_and_loose(classes)
    want = torch.func.grad(F.ctc_loss)(x, *rest)

    def loss(x):
        return G.ctc_loss(x, *rest)

    with gpuloss.backend(mode):
        torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(x[None])[0], want)
        batch = x[None].clone().requires_grad_()
        torch.func.vmap(loss)(batch).sum().backward()
        torch.testing.assert_close(batch.grad[0], want)
        torch.testing.assert_close(torch.func.jvp(loss, (x,), (want,))[1], want.square().sum())


@every_mode
@both_cpu_routes
@pytest.mark.filterwarnings("ignore")
@scripting
def test_a_trace_follows_other_lengths(classes, mode):
    x, targets, frames, lengths = short_and_loose(classes)

    def loss(*inputs):
        return G.ctc_loss(*inputs, zero_infinity=True)

    later = [x, targets, torch.tensor([2, 5, 6]), lengths]
    with gpuloss.backend(mode):
        traced = torch.jit.trace(loss, (x, targets, frames, torch.ones_like(lengths)))
        got = value_and_gradients(traced, later)
    torch.testing.assert_close(got, value_and_gradients(F.ctc_loss, later, zero_infinity=True))


@every_mode
@both_cpu_routes
def test_values_past_the_range_of_probabilities(classes, mode):
    x, *rest = short_and_loose(classes)
    want = F.ctc_loss(x, *rest, reduction="none")
    x[0, 2, 5] = 100  # no label's
    x[:, 0, 2], want[0] = torch.finfo().min, 0
    with gpuloss.backend(mode):
        got = G.ctc_loss(x.requires_grad_(), *rest, reduction="none", zero_infinity=True)
    torch.testing.assert_close(got, want)
