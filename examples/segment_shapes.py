"""Trains a small U-Net on generated shapes, with gpuloss's Dice and cross-entropy and with MONAI's.

Needs matplotlib and monai.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from monai.losses.dice import DiceCELoss
from monai.networks.nets.unet import UNet
from torch import Tensor, nn

import gpuloss

SIDE, BATCH, CLASSES = 64, 16, 4


class Run(NamedTuple):
    model: nn.Module
    losses: list[float]


def draw(count: int, device: str) -> tuple[Tensor, Tensor]:
    """Noisy images of a disc, a square and a ring, all equally bright, and their classes."""
    labels = torch.zeros(count, 1, SIDE, SIDE, dtype=torch.uint8)
    grid = torch.stack(torch.meshgrid(*[torch.arange(SIDE)] * 2, indexing="ij"))
    for label in range(1, CLASSES):
        centres, radii = torch.rand(count, 2, 1, 1) * SIDE, 6 + 5 * torch.rand(count, 1, 1, 1)
        distance = (grid - centres).norm(torch.inf if label == 2 else 2, 1, keepdim=True) / radii
        labels[(distance < 1) & (distance > (0.6 if label == 3 else -1))] = label
    images = (labels > 0) + 0.3 * torch.randn(labels.shape)
    return images.to(device), labels.to(device)


def train(criterion: nn.Module, steps: int, device: str) -> Run:
    torch.manual_seed(0)
    model = UNet(2, 1, CLASSES, (16, 32, 64, 64), (2, 2, 2), num_res_units=1).to(device)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=5e-3), []
    for _ in range(steps):
        images, labels = draw(BATCH, device)
        loss = criterion(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return Run(model.eval(), losses)


def train_both(steps: int, device: str) -> dict[str, Run]:
    criteria = {
        "gpuloss": gpuloss.DiceCrossEntropyLoss(batch=True),
        "MONAI": DiceCELoss(to_onehot_y=True, softmax=True, batch=True),
    }
    return {name: train(criterion, steps, device) for name, criterion in criteria.items()}


def plot(runs: dict[str, Run], pictures: dict[str, Tensor], path: Path) -> None:
    figure = Figure(figsize=(11, 2.6), layout="constrained")
    curves, *others = figure.subplots(1, 1 + len(pictures), width_ratios=[2, *[1] * len(pictures)])
    for (name, run), style in zip(runs.items(), ("-", "--"), strict=True):
        curves.plot(run.losses, style, linewidth=1, label=name)
    curves.set(xlabel="step", ylabel="Dice + cross-entropy", yscale="log")
    curves.legend()
    for axes, (name, picture) in zip(others, pictures.items(), strict=True):
        colours = {"cmap": "gray"} if picture.is_floating_point() else {"vmax": CLASSES - 1}
        axes.imshow(picture[0, 0].cpu(), interpolation="nearest", **colours)
        axes.set(title=name, xticks=[], yticks=[])
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--plot", type=Path, default=Path("shapes.png"))
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    runs = train_both(options.steps, device)
    images, labels = draw(256, device)
    pictures = {"image": images, "classes": labels}
    for name, run in runs.items():
        with torch.no_grad():
            pictures[name] = run.model(images).argmax(1, keepdim=True)
        chosen = pictures[name] == torch.arange(CLASSES, device=device).view(-1, 1, 1)
        missed = gpuloss.functional.dice_loss(
            chosen.float(), labels, activation="none", batch=True, include_background=False
        )
        print(f"{name}: last loss {run.losses[-1]:.4f}, held-out Dice score {1 - missed:.3f}")
    plot(runs, pictures, options.plot)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
