"""Trains Stable-Baselines3's PPO on CartPole twice from one seed: as it is, and under `patch`.

Nothing in the library is edited. Its value loss is F.mse_loss, which `patch` replaces.
Needs stable-baselines3.
"""

import argparse
from typing import Any, NamedTuple

import torch
from stable_baselines3 import PPO
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import gpuloss

ROLLOUT = 512


class CoreCalls(TorchDispatchMode):
    """Counts the forward passes of gpuloss's C core."""

    count = 0

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += op is torch.ops.gpuloss.loss_forward.default
        return op(*args, **(kwargs or {}))


class Run(NamedTuple):
    value_losses: list[float]  # the mean of each update
    weights: Tensor
    core_calls: int


def train(updates: int, device: str) -> Run:
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=ROLLOUT, n_epochs=4, seed=0, device=device)
    value_losses = []
    with CoreCalls() as calls:
        for _ in range(updates):
            model.learn(ROLLOUT, reset_num_timesteps=False)
            value_losses.append(float(model.logger.name_to_value["train/value_loss"]))
    weights = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()
    return Run(value_losses, weights, calls.count)


def train_both(updates: int, device: str) -> tuple[Run, Run]:
    plain = train(updates, device)
    with gpuloss.patch(), gpuloss.backend("native"):  # the C core on the CPU too
        return plain, train(updates, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=5)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain, patched = train_both(parser.parse_args().updates, device)
    print(f"{'value loss':18}{'torch':>12}{'gpuloss':>12}")
    for update, (a, b) in enumerate(zip(plain.value_losses, patched.value_losses, strict=True), 1):
        print(f"{f'update {update}':18}{a:12.5f}{b:12.5f}")
    print(f"{'calls of the core':18}{plain.core_calls:12}{patched.core_calls:12}")
    print(f"The weights differ by at most {(plain.weights - patched.weights).abs().max():.1e}.")


if __name__ == "__main__":
    main()
