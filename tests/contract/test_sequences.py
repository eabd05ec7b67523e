"""The contract of every loss, for those of sequences."""

import math
from functools import partial

import pytest
import torch
from compare import (
    assert_accurate,
    assert_same_bits,
    error,
    every_mode,
    floats,
    leaves,
    modes,
    ran_in_the_core,
    reductions,
    upstream_for,
    value_and_gradients,
    widened,
)
from hypothesis import given
from hypothesis import strategies as st
from layouts import LAYOUTS
from sequences import CTC, JOINT, RNNT, SEQUENCES, each_engine, every_case, of_cases

import gpuloss


@every_case
@floats
@reductions
def test_accuracy(case, dtype, reduction, device):
    inputs = case.inputs(dtype=dtype, device=device)
    value, *gradients = assert_accurate(case, inputs, reduction=reduction)
    assert value.dtype == torch.promote_types(dtype, torch.float32)
    assert all(gradient.dtype == dtype for gradient in gradients)


@every_case
@pytest.mark.parametrize("mode", ["auto", "torch"])
@pytest.mark.parametrize("keywords", [{}, {"out_dtype": torch.float32}], ids=["plain", "further"])
@pytest.mark.parametrize("classes", [7, 1300])
def test_the_other_modes(case, mode, keywords, classes, device):
    inputs = case.inputs((4, 13, 5, classes), device=device)
    with gpuloss.backend(mode):
        assert_accurate(case, inputs, partial(case, **keywords))
        is_fused = ran_in_the_core(case(*leaves(inputs), **keywords))
    by_torch = device.type == "cpu" and not case.transduces and not keywords and classes > 7
    assert is_fused == (mode == "auto" and not by_torch)


@of_cases([CTC, RNNT])
@pytest.mark.parametrize("labels", [30, 31, 62, 510, 511, 1100])
def test_targets_of_a_warp_a_block_and_more(case, labels, device):
    frames = 5 if case.transduces else labels * 5 // 4 + 20
    assert_accurate(case, case.inputs((3, frames, labels, 11), device=device), reduction="none")


@of_cases([CTC, RNNT])
@pytest.mark.parametrize("classes", [2, 32, 33, 64, 1029, 70001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_number_of_classes(case, classes, dtype, device):
    assert_accurate(case, case.inputs((2, 5, 2, classes), dtype, device))


@given(
    st.sampled_from(SEQUENCES), st.integers(1, 9), st.integers(0, 40), st.integers(1, 45), st.data()
)
def test_any_shape(device, case, count, labels, more_frames, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    shape = (
        count,
        more_frames + 2 * labels * (not case.transduces),
        labels,
        data.draw(st.integers(2, 70)),
    )
    assert_accurate(case, case.inputs(shape, torch.float64, device), reduction="none")


@each_engine
@pytest.mark.parametrize(
    "layout", [*sorted(LAYOUTS.keys() - {"transposed"}), "reversed", "swapped"]
)
def test_any_layout(case, layout, device):
    def laid_out(x):
        order = list(range(x.dim()))
        if layout not in LAYOUTS:
            order = order[::-1] if layout == "reversed" else order[:2][::-1] + order[2:]
            return x.permute(order).contiguous().permute(order)
        return LAYOUTS[layout](x)

    assert_accurate(case, [laid_out(x) for x in case.inputs((4, 13, 5, 67), device=device)])


@modes
@each_engine
@reductions
def test_mask_divisor_and_out_dtype(case, reduction, mode, device):
    inputs = case.inputs(device=device)
    keywords = {"mask": torch.tensor([True, False, True, True], device=device)}
    for more in [{}, {"divisor": 2.5}, {"divisor": torch.tensor(3, device=device)}]:
        if reduction == "mean" or not more:
            with gpuloss.backend(mode):
                assert_accurate(case, inputs, reduction=reduction, **keywords, **more)
    with gpuloss.backend(mode):
        assert case(*inputs, out_dtype=torch.float64).dtype == torch.float64
        nothing = value_and_gradients(case, inputs, mask=torch.tensor(0), reduction=reduction)
    assert not any(each.any() for each in nothing)


@every_mode
@every_case
def test_padding_is_never_used(case, mode, device):
    inputs = case.inputs(device=device)
    padding = [each.to(device) for each in case.padding(inputs)]
    spoiled = [
        x.masked_fill(where, math.nan if x.is_floating_point() else -100)
        for where, x in zip(padding, inputs, strict=False)
    ]
    with gpuloss.backend(mode):
        want = value_and_gradients(case, inputs)
        assert_same_bits(value_and_gradients(case, [*spoiled, *inputs[-2:]]), want)
    assert padding[0].any()
    assert not any((where * x).any() for where, x in zip(padding, want[1:], strict=False))


def sequence_of(case, x, index):
    return x[index] if case.transduces else x[:, index]


@modes
@every_case
def test_a_dropped_sequence_may_hold_anything(case, mode, device):
    inputs, mask = case.inputs(device=device), torch.tensor([1, 0, 1, 1], device=device)
    with gpuloss.backend(mode):
        want = value_and_gradients(case, inputs, mask=mask)
        sequence_of(case, inputs[0], 1).fill_(math.nan)
        inputs[-3][1], inputs[-2][1], inputs[-1][1] = -1, 99, -5
        assert_same_bits(value_and_gradients(case, inputs, mask=mask), want)


@every_mode
@each_engine
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_stays_in_its_sequence(case, bad, mode, device):
    inputs = case.inputs(device=device)
    with gpuloss.backend(mode):
        want = value_and_gradients(case, inputs, reduction="none")
        sequence_of(case, inputs[0], 0)[-2] = math.nan if case.has_joint else bad
        got = value_and_gradients(case, inputs, reduction="none")
    assert got[0][0].isnan()
    assert sequence_of(case, got[1], 0).isnan().any()
    others = slice(1, None)
    assert_same_bits(
        [got[0][1:], sequence_of(case, got[1], others)],
        [want[0][1:], sequence_of(case, want[1], others)],
    )


def with_no_alignment(case, device):
    """In the first sequence, whose first label is ruled out."""
    inputs = case.inputs(device=device)
    targets = inputs[-3]
    targets[targets == 2], targets[0, 0] = 3, 2
    (inputs[3] if case.has_joint else inputs[0])[..., 2] = -math.inf
    return inputs


@every_mode
@every_case
def test_a_sequence_with_no_alignment(case, mode, device):
    inputs, others = with_no_alignment(case, device), torch.arange(4, device=device) > 0
    want = value_and_gradients(case, inputs, mask=others, reduction="none")
    with gpuloss.backend(mode):
        counted = value_and_gradients(case, inputs, reduction="none")
        got = value_and_gradients(
            case, inputs, lambda x: upstream_for(x) * others, reduction="none"
        )
        unused = value_and_gradients(case, inputs, torch.zeros_like)
    assert got[0][0] == unused[0] == math.inf
    assert sequence_of(case, counted[1], 0).isnan().any()
    assert sequence_of(case, counted[1], slice(1, None)).isfinite().all()
    torch.testing.assert_close(got[1:], want[1:])
    assert not any(gradient.any() for gradient in unused[1:])


@modes
@of_cases([CTC, RNNT])
@pytest.mark.parametrize("floor", [-math.inf, -1e9, torch.finfo(torch.float32).min])
def test_classes_that_are_ruled_out_here_and_there(case, floor, mode, device):
    x, *rest = case.inputs((4, 30, 5, 7), torch.float64, device)
    blank = -1 if case.transduces else 0
    ruled_out = torch.rand_like(x) < 0.2
    ruled_out[..., blank] = False
    want = value_and_gradients(case.expected, [x.masked_fill(ruled_out, -200), *rest])
    with gpuloss.backend(mode):
        got = value_and_gradients(case, [x.float().masked_fill(ruled_out, floor), *rest])
    assert all(error(own, exact) < 2e-6 for own, exact in zip(got, want, strict=True))


@of_cases([CTC, RNNT])
@pytest.mark.parametrize(("scale", "shift"), [(100, 0), (1, 1e6)])
def test_large_logits(case, scale, shift, device):
    x, *rest = case.inputs(device=device)
    assert_accurate(case, [x * scale + shift, *rest], floor=1e-5)


@every_mode
@every_case
def test_sequences_with_no_frames_or_no_labels(case, mode, device):
    inputs = case.inputs(device=device)
    inputs[-2][1:3] = 0
    inputs[-1][1:] = torch.tensor([0, 2, 0])
    counted = torch.tensor([1.0, 1, 0, 1], device=device)
    with gpuloss.backend(mode):
        value, *gradients = value_and_gradients(case, inputs, lambda _: counted, reduction="none")
    assert value[1:3].tolist() == [0, math.inf]
    assert not sequence_of(case, gradients[0], slice(1, 3)).any()
    inputs[-2][1:3] = 13
    want = case.expected(*map(widened, inputs), reduction="none")
    torch.testing.assert_close(value[::3], want[::3].float())
    assert all(gradient.isfinite().all() for gradient in gradients)


@every_mode
@every_case
@pytest.mark.parametrize("shape", [(0, 6, 2, 5), (3, 0, 0, 5)], ids=str)
def test_empty_tensors(case, shape, mode, device):
    *scores, targets, frames, lengths = case.inputs((shape[0], 6, *shape[2:]), device=device)
    scores[0] = scores[0].narrow(int(case.transduces), 0, shape[1])
    inputs = [*scores, targets, frames.clamp_max(shape[1]), lengths]
    with gpuloss.backend(mode):
        results = value_and_gradients(case, inputs, reduction="sum")
        assert case(*inputs, reduction="none").shape == shape[:1]
    assert [x.shape for x in results[1:]] == [x.shape for x in scores]
    assert not any(each.any() for each in results)


FAULTS = [
    (-2, 14, "an input length is negative, or past the input's frames"),
    (-2, -1, "an input length is negative"),
    (-1, 6, "a target length is negative, or past its tensor"),
    (-1, -(2**32), "a target length is negative"),
    (-3, 7, "a label in targets is out of bounds"),
    (-3, 2**32 + 1, "a label in targets is out of bounds"),
    (-3, -1, "a label in targets is out of bounds"),
    (-3, None, "a label in targets is the blank"),
]


@every_mode
@each_engine
@pytest.mark.parametrize(("index", "bad", "cause"), FAULTS)
def test_bad_data_is_named(case, index, bad, cause, mode):
    inputs = case.inputs()
    inputs[index].view(-1)[0] = 6 * case.transduces if bad is None else bad
    with gpuloss.backend(mode), pytest.raises(RuntimeError, match=cause):
        case(*inputs)


@modes
@each_engine
def test_a_mask_that_is_not_zero_or_one(case, mode):
    with gpuloss.backend(mode), pytest.raises(ValueError, match="mask must hold only 0 and 1"):
        case(*case.inputs(), mask=torch.tensor([1, 1, 0.5, 1]))


@each_engine
def test_a_side_past_the_limit_is_refused(case):
    inputs = case.inputs((1, 1, 0, 3))
    sizes = list(inputs[0].shape)
    sizes[case.transduces] = 2**40
    with pytest.raises(RuntimeError, match="past the limit of 2\\^28"):
        case(inputs[0].expand(sizes), *inputs[1:])


@every_case
@reductions
def test_inputs_are_not_written_and_may_change(case, reduction, device):
    inputs = leaves(case.inputs(device=device))
    before = [x.detach().clone() for x in inputs]
    want = value_and_gradients(case, before, reduction=reduction)
    loss, trained = case(*inputs, reduction=reduction), [x for x in inputs if x.requires_grad]
    assert_same_bits(inputs, before)
    with torch.no_grad():
        torch._foreach_zero_(inputs)
    if case.has_joint and reduction == "none":
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.sum().backward()
        return
    for _ in range(2):
        got = torch.autograd.grad(loss, trained, upstream_for(loss), retain_graph=True)
        assert_same_bits(got, want[1:])


@each_engine
@pytest.mark.parametrize("guess", [0.25, 1.75, 3.0])
def test_expect_grad_changes_nothing(case, guess, device):
    inputs = case.inputs(device=device)
    got = value_and_gradients(case, inputs, expect_grad=guess)
    torch.testing.assert_close(got, value_and_gradients(case, inputs), rtol=1e-5, atol=1e-6)


@of_cases(SEQUENCES[:4])
def test_float16_survives_a_late_loss_scale(case, device):
    inputs = case.inputs(dtype=torch.float16, device=device)
    assert_accurate(case, inputs, upstream=lambda x: torch.full_like(x, 2**24), divisor=2**24)


@of_cases([CTC, RNNT, JOINT])
def test_second_derivatives_and_torch_func(case, device):
    x, *rest = case.inputs((2, 4, 2, 3) if case.transduces else (2, 5, 2, 3), torch.float64, device)
    function = lambda x: case(x, *rest, reduction="none")  # noqa: E731
    assert torch.autograd.gradcheck(function, x.requires_grad_(), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, x)
    each = torch.func.vmap(torch.func.grad(lambda x: case(x, *rest)))(torch.stack([x, 2 * x]))
    torch.testing.assert_close(
        each[1], value_and_gradients(case, [2 * x, *rest], torch.ones_like)[1]
    )


@each_engine
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiles_once_for_any_lengths(case, reduction, device):
    torch.compiler.reset()
    function = lambda *inputs: case(*inputs, reduction=reduction)  # noqa: E731
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for turn, shape in enumerate([(4, 13, 5, 7), (3, 17, 8, 7)]):
        inputs = case.inputs(shape, device=device, features=10)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            got = value_and_gradients(compiled, inputs)
        assert_same_bits(got, value_and_gradients(function, inputs))


@each_engine
@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(case, reentrant, device):
    inputs = leaves(case.inputs(device=device))
    torch.utils.checkpoint.checkpoint(case, *inputs, use_reentrant=reentrant).backward()
    want = value_and_gradients(case, inputs, torch.ones_like)
    assert_same_bits([x.grad for x in inputs if x.requires_grad], want[1:])


@pytest.mark.cuda
@each_engine
@pytest.mark.parametrize("form", [torch.Tensor.cuda, torch.Tensor.cpu, torch.Tensor.tolist])
def test_never_waits_for_the_gpu(case, form):
    inputs = case.inputs(device="cuda")
    function = partial(lambda lengths, *rest: case(*rest, *lengths), [form(x) for x in inputs[-2:]])
    want, stream = value_and_gradients(function, inputs[:-2]), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        stream.wait_stream(torch.cuda.default_stream())
        for cycles in (0, 2_000_000_000):  # the first round may wait, to allocate
            got = None
            torch.cuda._sleep(cycles)
            got = value_and_gradients(function, inputs[:-2])
    assert not stream.query()
    stream.synchronize()
    assert_same_bits(got, want)


@pytest.mark.cuda
@each_engine
@pytest.mark.parametrize("listed", [False, True])
def test_a_cuda_graph_follows_its_inputs(case, listed):
    inputs, later = (case.inputs(device="cuda") for _ in range(2))
    later[-3:] = inputs[-3:] if listed else later[-3:]
    lengths = [x.tolist() if listed else x for x in inputs[-2:]]
    step = partial(value_and_gradients, lambda *rest: case(*rest, *lengths), inputs[:-2])
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step()
    torch._foreach_copy_(inputs, later)
    graph.replay()
    assert_same_bits(got, step())


@pytest.mark.cuda
@of_cases([CTC, RNNT])
def test_memory_is_the_gradient_and_a_few_numbers_per_node(case):
    count, frames, labels, _ = shape = (8, 1000, 200, 64)
    inputs = case.inputs(shape, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    value_and_gradients(case, inputs)
    further = torch.cuda.max_memory_allocated() - before - inputs[0].nbytes
    assert further < (28 if case.transduces else 12) * count * frames * (labels + 1)
