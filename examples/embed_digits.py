"""Embeds scikit-learn's digits with each loss on labels, and with pytorch-metric-learning's FastAP.

Needs matplotlib, pytorch-metric-learning and scikit-learn.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from pytorch_metric_learning import losses
from sklearn.datasets import load_digits
from sklearn.manifold import TSNE
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import gpuloss

STEPS, BATCH, FEATURES, DIGITS = 300, 256, 16, 10
PLOTTED = ("untrained", "FastAP", "pytorch-metric-learning")


class Digits(NamedTuple):
    pixels: Tensor
    labels: Tensor


class Result(NamedTuple):
    embeddings: Tensor  # of the held-out digits
    recall_at_one: float
    mean_average_precision: float


def load(device: str) -> tuple[Digits, Digits]:
    pixels, labels = load_digits(return_X_y=True)
    parts = train_test_split(pixels / 16, labels, test_size=0.3, stratify=labels, random_state=0)
    train, held_out, train_labels, held_out_labels = (torch.tensor(x).to(device) for x in parts)
    return Digits(train.float(), train_labels), Digits(held_out.float(), held_out_labels)


def new_encoder(device: str) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, FEATURES)).to(device)


def train(encoder: nn.Module, criterion: nn.Module, digits: Digits) -> None:
    optimizer = torch.optim.Adam([*encoder.parameters(), *criterion.parameters()], lr=3e-3)
    for _ in range(STEPS):
        batch = torch.randperm(len(digits.labels))[:BATCH]
        optimizer.zero_grad()
        criterion(encoder(digits.pixels[batch]), digits.labels[batch]).backward()
        optimizer.step()


@torch.no_grad()
def evaluate(encoder: nn.Module, digits: Digits) -> Result:
    """Each digit is a query against the others, by exact ranks."""
    unit = nn.functional.normalize(encoder(digits.pixels))
    ranking = (unit @ unit.T).fill_diagonal_(-2).argsort(1, descending=True)[:, :-1]
    hits = (digits.labels[ranking] == digits.labels[:, None]).double()
    precisions = hits.cumsum(1) / torch.ones_like(hits).cumsum(1)
    average_precisions = (precisions * hits).sum(1) / hits.sum(1)
    return Result(unit.cpu(), hits[:, 0].mean().item(), average_precisions.mean().item())


def plot(results: dict[str, Result], labels: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, (name, result) in zip(figure.subplots(1, len(results)), results.items(), strict=True):
        points = TSNE(random_state=0).fit_transform(result.embeddings.numpy())
        dots = axes.scatter(*points.T, c=labels, cmap="tab10", vmin=-0.5, vmax=9.5, s=8)
        axes.set(title=name, xticks=[], yticks=[])
    figure.colorbar(dots, ticks=range(10), label="digit")
    figure.savefig(path, dpi=90)


def main(arguments: list[str] | None = None) -> dict[str, Result]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("digits.png"), help="t-SNE goes here")
    path = parser.parse_args(arguments).plot
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training, held_out = load(device)
    results = {"untrained": evaluate(new_encoder(device), held_out)}
    for name, criterion in [
        ("FastAP", gpuloss.FastAPLoss()),
        ("pytorch-metric-learning", losses.FastAPLoss()),
        ("SupCon", gpuloss.SupConLoss()),
        ("NT-Xent", gpuloss.NTXentLoss()),
        ("multi-similarity", gpuloss.MultiSimilarityLoss(epsilon=0.1)),
        ("batch-hard triplet", gpuloss.BatchHardTripletLoss()),
        ("ArcFace", gpuloss.ArcFaceLoss(DIGITS, FEATURES, device=device)),
        ("CosFace", gpuloss.CosFaceLoss(DIGITS, FEATURES, device=device)),
    ]:
        encoder, start = new_encoder(device), time.perf_counter()
        train(encoder, criterion, training)
        results[name] = evaluate(encoder, held_out)
        print(f"{name} trained in {time.perf_counter() - start:.1f} s on {device}")
    print(f"\n{'held out':25}{'Recall@1':>9}{'mAP':>7}")
    for name, (_, recall, precision) in results.items():
        print(f"{name:25}{recall:9.3f}{precision:7.3f}")
    plot({name: results[name] for name in PLOTTED}, held_out.labels.cpu(), path)
    print(f"\nWrote {path}")
    return results


if __name__ == "__main__":
    main()
