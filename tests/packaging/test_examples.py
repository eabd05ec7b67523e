"""The examples that need no more than a few seconds."""

import pytest
import torch

from examples import count_regression, ppo_cartpole


def test_count_regressions_match_statsmodels(device):
    names, fits = count_regression.fit_both(device.type)
    assert [len(ours) for ours, _ in fits.values()] == [len(names) + 1, len(names) + 2]
    for ours, theirs in fits.values():
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


@pytest.mark.filterwarnings("ignore:You are trying to run PPO on the GPU")
def test_patched_ppo_runs_the_core_and_makes_the_same_updates(device):
    plain, patched = ppo_cartpole.train_both(2, device.type)
    assert (plain.core_calls, patched.core_calls) == (0, 2 * 4 * 8)
    assert patched.value_losses == pytest.approx(plain.value_losses, rel=1e-5)
    torch.testing.assert_close(patched.weights, plain.weights, rtol=0, atol=1e-5)
