"""What the table does not cover of the PPO losses: ties, statistics, shapes and other libraries."""

import itertools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from compare import (
    assert_same_bits,
    leaves,
    modes,
    ran_in_the_core,
    reductions,
    value_and_gradients,
)
from table import BY_NAME

import gpuloss
from gpuloss import functional as G

monitored = pytest.mark.parametrize(
    "case", [BY_NAME["ppo_dual"], BY_NAME["value_clipped"]], ids=["policy", "value"]
)
DISTANCES = ["l2", "l1", "smooth_l1"]


def expected_statistics(case, inputs, mask=None):
    first, second, third = torch.broadcast_tensors(*(x.detach() for x in inputs))
    if case.function is G.value_loss:
        terms = [(first - third).abs() > case.options["clip"]]
    else:
        ratio, log_ratio = (first - second).exp(), first.double() - second.double()
        outside = (ratio < 1 - case.options["clip"]) | (ratio > 1 + case.options["clip_high"])
        terms = [outside, log_ratio.expm1() - log_ratio]
    kept = torch.ones_like(first, dtype=torch.bool) if mask is None else mask.expand(first.shape)
    return [each[kept].double().mean().to(first.dtype) for each in terms]


def grid(*axes, device):
    return list(torch.tensor(list(itertools.product(*axes)), device=device).t().contiguous())


def assert_as_written_out(case, inputs, mode, **options):
    with gpuloss.backend(mode):
        got = value_and_gradients(case.function, inputs, reduction="none", **options)
    torch.testing.assert_close(got, value_and_gradients(case.oracle, inputs, **options))


@pytest.mark.parametrize("distance", DISTANCES)
def test_a_tie_that_rounding_makes_halves_as_in_torch(distance, device):
    inputs = list(torch.tensor([[0.25 + 2**-24] * 2, [-4, 4], [0, 0]], device=device))
    options = {"clip": 0.25, "distance": distance}
    got = value_and_gradients(
        lambda v, r, old: G.value_loss(v, r, old_values=old, reduction="none", **options), inputs
    )
    assert_same_bits(got, value_and_gradients(BY_NAME["value"].oracle, inputs, **options))
    assert torch.equal(got[1], got[3])


@modes
@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("pessimistic", [True, False])
@pytest.mark.parametrize("clip", [0.0, 0.5, math.inf])
def test_value_ties_and_bounds(mode, distance, pessimistic, clip, device):
    """These numbers are exact, and meet every bound, midpoint and kink."""
    quarters = [n / 4 for n in range(-8, 9)]
    inputs = grid(quarters, quarters, [0.0, 0.25], device=device)
    options = {"clip": clip, "pessimistic": pessimistic, "distance": distance}
    with gpuloss.backend(mode):
        got = value_and_gradients(
            lambda v, r, old: G.value_loss(v, r, old_values=old, reduction="none", **options),
            inputs,
        )
    assert_same_bits(got, value_and_gradients(BY_NAME["value"].oracle, inputs, **options))


@modes
@pytest.mark.parametrize(
    "options",
    [{}, {"clip": 0.0}, {"clip": 0.0, "clip_high": 0.3}, {"clip": 1.5, "dual_clip": 1.1}],
    ids=str,
)
def test_policy_ties_and_bounds(mode, options, device):
    inputs = grid([-1.0, -0.1, 0.0, 0.1, 1.0], [0.0, -1.0], [-2.0, 0.0, 3.0], device=device)
    assert_as_written_out(BY_NAME["ppo"], inputs, mode, **options)


@modes
def test_a_ratio_at_the_dual_clip_gets_half_the_gradient(mode, device):
    inputs = [torch.full((4,), x, device=device) for x in (1.0, 0.0, -2.0)]
    assert_as_written_out(BY_NAME["ppo"], inputs, mode, dual_clip=inputs[0].exp()[0].item())


@modes
@pytest.mark.parametrize("dual", [False, True])
def test_a_ratio_at_a_clip_gets_torchs_gradient(mode, dual, device):
    inputs = grid([-0.25, 0.25], [0.0], [-2.0, 0.0, 3.0], device=device)
    low, high = inputs[0].exp()[[0, -1]].tolist()
    options = {"clip": 1 - low, "clip_high": high - 1, "dual_clip": high if dual else None}
    assert_as_written_out(BY_NAME["ppo"], inputs, mode, **options)


@modes
def test_a_step_at_the_clip_does_not_count_as_clipped(mode, device):
    values, returns, old = grid([-0.5, 0.5, 0.75, 0.0], [1.0], [0.0], device=device)
    with gpuloss.backend(mode):
        stats = G.value_loss(values, returns, old_values=old, clip=0.5, return_stats=True)
    assert stats.clip_fraction == 0.25


@modes
def test_first_epoch(mode, device):
    log_probs, advantages = torch.randn(2, 4096, device=device)
    log_probs.requires_grad_()
    with gpuloss.backend(mode):
        stats = G.ppo_policy_loss(log_probs, log_probs.detach(), advantages, return_stats=True)
    stats.loss.backward()
    assert_same_bits([log_probs.grad], [-advantages / 4096])
    assert stats.clip_fraction == 0
    assert stats.approx_kl == 0


@modes
def test_a_branch_that_is_not_taken_leaks_no_nan(mode, device):
    inputs = grid([200.0, math.inf], [0.0], [2.0, -2.0], device=device)
    with gpuloss.backend(mode):
        got = value_and_gradients(G.ppo_policy_loss, inputs, dual_clip=3.0, reduction="sum")
        moved = value_and_gradients(
            lambda v, old, r: G.value_loss(v, r, old_values=old, clip=1, pessimistic=False), inputs
        )
    assert got[0].item() == pytest.approx(2 * (6 - 2.4))
    assert not torch.stack([got[1], got[2], moved[1]]).any()
    assert all(x.isfinite().all() for x in (*got, *moved))


@monitored
@modes
@reductions
@pytest.mark.parametrize("mask_shape", [None, (37, 52), (37, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_statistics(case, mode, reduction, mask_shape, dtype, device):
    inputs = case.inputs((37, 52), dtype, device)
    mask = mask_shape and torch.rand(mask_shape, device=device) < 0.6
    if mask_shape:
        inputs[0] = torch.where(mask, inputs[0], torch.nan)
    keywords = {"reduction": reduction, "mask": mask}
    with gpuloss.backend(mode):
        alone = value_and_gradients(case, inputs, **keywords)
        for _ in range(2):  # the second call takes a shortcut
            loss, *statistics = case(*leaves(inputs), return_stats=True, **keywords)
            torch.testing.assert_close(
                statistics, expected_statistics(case, inputs, mask), rtol=1e-6, atol=0
            )
            assert not any(x.requires_grad for x in statistics)
            assert ran_in_the_core(loss) == (mode == "native")
        beside = value_and_gradients(
            lambda *x: case(*x, return_stats=True, **keywords).loss, inputs
        )
    assert_same_bits(beside, alone)


@monitored
@pytest.mark.cuda
@reductions
@pytest.mark.parametrize("shape", [(3000, 4100), (3001, 1001)])
def test_statistics_over_many_blocks(case, reduction, shape):
    inputs, mask = case.inputs(shape, device="cuda"), torch.rand(shape, device="cuda") < 0.6
    first, second = (case(*inputs, mask=mask, reduction=reduction, return_stats=True) for _ in "12")
    assert_same_bits(first, second)
    torch.testing.assert_close(
        list(first[1:]), expected_statistics(case, inputs, mask), rtol=1e-6, atol=0
    )


@monitored
@pytest.mark.parametrize(
    "keywords",
    [
        lambda: {"divisor": 7},
        lambda: {"divisor": torch.tensor(7.0, requires_grad=True)},
        lambda: {"expect_grad": 1.75},
        lambda: {"expect_grad": 1.0, "mask": torch.tensor(True)},
        lambda: {"out_dtype": torch.bfloat16},
    ],
)
def test_statistics_ignore_the_other_keywords(case, keywords, device):
    inputs = leaves(case.inputs((64, 128), device=device))
    loss, *statistics = case(*inputs, return_stats=True, **keywords())
    torch.testing.assert_close(statistics, expected_statistics(case, inputs))
    alone = case(*inputs, **keywords())
    assert_same_bits(*([x, *torch.autograd.grad(x, inputs)] for x in (loss, alone)))


@monitored
@modes
@pytest.mark.parametrize("shape", [(0,), (5,)])
def test_statistics_of_nothing_are_zero(case, mode, shape, device):
    inputs = case.inputs(shape, device=device)
    with gpuloss.backend(mode):
        results = case(*inputs, mask=torch.zeros(shape, device=device), return_stats=True)
    assert not torch.stack(results).any()


@modes
@pytest.mark.parametrize("size", [1e-6, 1e-4, 1e-2, 0.05, 0.4, 3.0])
def test_approx_kl_keeps_its_digits(mode, size, device):
    steps = torch.randn(1000, device=device) * size
    with gpuloss.backend(mode):
        stats = G.ppo_policy_loss(steps, torch.zeros_like(steps), steps, return_stats=True)
    want = (steps.double().expm1() - steps).mean()
    torch.testing.assert_close(stats.approx_kl.double(), want, rtol=1e-6, atol=0)


@monitored
@pytest.mark.parametrize("transform", ["compile", "vmap", "grad", "forward_ad", "meta"])
def test_statistics_under_transforms(case, transform, device):
    x, *rest = case.inputs(device=device)

    def function(first):
        return case(first, *rest, return_stats=True)

    want = function(x)
    if transform == "compile":
        torch.compiler.reset()
        leaf = x.clone().requires_grad_()
        got = torch.compile(function, fullgraph=True, backend="aot_eager")(leaf)
        assert type(got) is type(want)
        assert not got.clip_fraction.requires_grad
        torch.testing.assert_close(
            torch.autograd.grad(got.loss, leaf), torch.autograd.grad(function(leaf).loss, leaf)
        )
    elif transform == "vmap":
        got = [each[0] for each in torch.func.vmap(function)(x[None])]
    elif transform == "grad":
        got = torch.func.grad(lambda first: (function(first).loss, function(first)), has_aux=True)(
            x
        )[1]
    elif transform == "forward_ad":
        with torch.autograd.forward_ad.dual_level():
            got = [each.detach() for each in function(torch.autograd.forward_ad.make_dual(x, x))]
    else:
        got = case(*(each.to("meta") for each in (x, *rest)), return_stats=True)
        assert [(each.shape, each.dtype) for each in got] == [((), torch.float32)] * len(want)
        return
    torch.testing.assert_close(list(got), list(want))


def test_the_named_tuples():
    x = torch.randn(5)
    policy = gpuloss.PPOPolicyLoss(return_stats=True)(x, x, x)
    value = gpuloss.ValueLoss(return_stats=True)(x, -x)
    assert policy._fields == ("loss", "clip_fraction", "approx_kl")
    assert value._asdict() == {"loss": G.value_loss(x, -x), "clip_fraction": 0}
    assert type(pickle.loads(pickle.dumps(policy))) is gpuloss.PPOPolicyStats
    assert type(value) is gpuloss.ValueStats


@pytest.mark.parametrize(
    "shapes",
    [((6, 8), (6, 8), (6, 1)), ((6, 8), (8,), ()), ((6, 1), (6,), (6,)), ((6,), (6,), (6, 1))],
    ids=str,
)
def test_policy_terms_have_the_shape_of_log_probs(shapes, device):
    inputs = [torch.randn(shape, device=device) / 4 for shape in shapes]

    def paired(first, *rest):
        rest = [x.reshape(first.shape) if x.numel() == first.numel() else x for x in rest]
        return BY_NAME["ppo"].oracle(first, *rest)

    got = value_and_gradients(G.ppo_policy_loss, inputs, reduction="none")
    assert got[0].shape == shapes[0]
    torch.testing.assert_close(got, value_and_gradients(paired, inputs))


def test_a_mask_pairs_as_the_inputs_do(device):
    values, returns = torch.randn(2, 6, device=device)
    mask = returns > returns.median()
    for loss, rest in ((G.value_loss, [returns]), (G.ppo_policy_loss, [returns, returns])):
        assert loss(values[:, None], *rest, mask=mask) == loss(values, *rest, mask=mask)


def test_second_derivatives_at_an_advantage_of_zero():
    point = torch.zeros(3, dtype=torch.float64)
    got, want = (
        torch.autograd.functional.hessian(lambda x, f=f: f(*x), point)
        for f in (G.ppo_policy_loss, BY_NAME["ppo"].oracle)
    )
    torch.testing.assert_close(got, want)


def test_statistics_follow_float32_but_outlast_its_overflow(device):
    value, old = torch.tensor([[0.18], [-0.02]], device=device)  # 0.2 apart, once that is rounded
    assert G.value_loss(value, old, old_values=old, clip=0.2, return_stats=True).clip_fraction == 0
    steps = torch.tensor([90.0] + [0.0] * 99, device=device)
    stats = G.ppo_policy_loss(steps, 0 * steps, 1 + steps, return_stats=True)
    assert stats.approx_kl.item() == pytest.approx(math.exp(90) / 100)


X = torch.ones(4, 3)


@modes
@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: G.value_loss(X, X, clip=0.2), ValueError, "old_values is None"),
        (lambda: G.value_loss(X, X, old_values=X), ValueError, "clip is None"),
        (lambda: G.value_loss(X, X, old_values=X[0], clip=1), ValueError, r"old_values \[3\]"),
        (
            lambda: G.value_loss(X, X, old_values=1.0, clip=1),
            TypeError,
            "old_values must be a Tensor",
        ),
        (lambda: G.value_loss(X, X, old_values=X, clip=-1), ValueError, "clip must be at least 0"),
        (
            lambda: G.value_loss(X, X, distance="huber"),
            ValueError,
            "distance must be .* not 'huber'",
        ),
        (lambda: G.ppo_policy_loss(X, X, X[:, 0]), ValueError, r"advantages \[4\]"),
        (lambda: G.ppo_policy_loss(X[0], X, X), ValueError, r"old_log_probs \[4, 3\]"),
        (lambda: G.ppo_policy_loss(X, X, X, clip=math.nan), ValueError, "clip must be at least 0"),
        (lambda: G.ppo_policy_loss(X, X, X, clip=None), TypeError, "clip must be a number"),
        (lambda: G.ppo_policy_loss(X, X, X, clip_high=-0.1), ValueError, "clip_high must be"),
        (lambda: G.ppo_policy_loss(X, X, X, dual_clip=1), ValueError, "dual_clip must be above 1"),
    ],
)
def test_bad_arguments(mode, call, error, cause):
    with gpuloss.backend(mode), pytest.raises(error, match=cause):
        call()


def test_reproduces_the_first_update_of_stable_baselines(device):
    """Its logged figures are means over minibatches, so there is one, and no learning."""
    from stable_baselines3 import PPO

    model = PPO(
        "MlpPolicy",
        "CartPole-v1",
        n_steps=64,
        batch_size=64,
        n_epochs=1,
        clip_range_vf=0.05,
        normalize_advantage=False,
        seed=0,
        device="cpu",
    )
    model.learn(64)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        batch = next(model.rollout_buffer.get())
        values, log_probs, _ = model.policy.evaluate_actions(
            batch.observations, batch.actions.long().flatten()
        )
    model.train()
    batch = batch._make(x.to(device) for x in batch)
    policy = G.ppo_policy_loss(
        log_probs.to(device), batch.old_log_prob, batch.advantages, return_stats=True
    )
    value = G.value_loss(
        values.to(device), batch.returns, old_values=batch.old_values, clip=0.05, pessimistic=False
    )
    names = ("policy_gradient_loss", "clip_fraction", "approx_kl", "value_loss")
    logged = [model.logger.name_to_value[f"train/{name}"] for name in names]
    assert 0 < policy.clip_fraction < 1
    assert value != F.mse_loss(values.to(device).flatten(), batch.returns)
    assert [x.item() for x in (*policy, value)] == pytest.approx(logged, rel=1e-5)
