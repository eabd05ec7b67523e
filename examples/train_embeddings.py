"""Trains a small encoder with FastAP on synthetic classes, and reports its retrieval precision."""

import torch
from torch import Tensor, nn

import gpuloss

CLASSES, SIGNAL, NOISE = 32, 8, 56


def make_batch(prototypes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """A few features tell the classes apart, and the encoder must learn to ignore the rest."""
    labels = torch.randint(CLASSES, (size,), device=prototypes.device)
    signal = prototypes[labels] + 0.2 * torch.randn(size, SIGNAL, device=prototypes.device)
    return torch.cat([signal, 2 * torch.randn(size, NOISE, device=prototypes.device)], 1), labels


@torch.no_grad()
def precision_at_one(encoder: nn.Module, features: Tensor, labels: Tensor) -> float:
    unit = nn.functional.normalize(encoder(features))
    nearest = (unit @ unit.T).fill_diagonal_(-2).argmax(1)
    return (labels[nearest] == labels).float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    prototypes = torch.randn(CLASSES, SIGNAL, device=device)
    held_out = make_batch(prototypes, 1024)
    encoder = nn.Linear(SIGNAL + NOISE, 16, device=device)
    optimizer = torch.optim.Adam(encoder.parameters(), lr=1e-2)
    criterion = gpuloss.FastAPLoss()
    for step in range(201):
        features, labels = make_batch(prototypes, 256)
        loss = criterion(encoder(features), labels)
        if step % 50 == 0:
            precision = precision_at_one(encoder, *held_out)
            print(f"step {step:3}  loss {loss.item():.3f}  precision@1 {precision:.3f}")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
