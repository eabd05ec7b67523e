"""The targets and lengths of a batch of sequences, in every form, as the core takes them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gpuloss._runtime import checks
from gpuloss._runtime.dispatch import holds_data
from gpuloss._runtime.lattices import BAD_INPUT_LENGTH, BAD_TARGET_LENGTH, BAD_TOTAL_LENGTH

Lengths = Tensor | Sequence[int]

_INDICES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device == device:
        return tensor
    # A clone is not pinned, so the copy has read it by the time it returns.
    return tensor.clone().to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def _checked_lengths(name: str, given: Lengths, count: int, lead: Tensor) -> Tensor | list[int]:
    """A list wherever a check here spares a GPU's assertion."""
    if not isinstance(given, Tensor | list | tuple):
        raise TypeError(f"{name} must be a Tensor or a tuple of ints, not {type(given).__name__}")
    size = given.numel() if isinstance(given, Tensor) else len(given)
    if size != count:
        raise RuntimeError(f"{name} must be of size batch_size, which is {count}, but has {size}")
    if not isinstance(given, Tensor):
        return [checks.integer(name, length) for length in given]
    if given.dtype in (torch.uint16, torch.uint32, torch.uint64):
        given = given.long()
    if given.dtype not in _INDICES:
        raise RuntimeError(f"{name} must be integral, not {given.dtype}")
    flat = given if given.dim() == 1 else given.reshape(-1)
    is_listed = flat.is_cpu and lead.is_cuda and not is_compiling() and holds_data(flat)
    return flat.tolist() if is_listed else _moved(flat, lead.device)


def _check_list(name: str, lengths: list[int], most: int, cause: str) -> None:
    for index, length in enumerate(lengths):
        if not 0 <= length <= most:
            raise RuntimeError(f"{cause}: {name}[{index}] is {length}, outside 0 to {most}")


def _on_device(lengths: Tensor | list[int], device: torch.device) -> Tensor:
    if isinstance(lengths, Tensor):
        return lengths
    is_captured = (
        device.type == "cuda" and not is_compiling() and torch.cuda.is_current_stream_capturing()
    )
    if is_captured and lengths:  # a graph would copy from memory that is gone by then
        return torch.stack([torch.full((), length, device=device) for length in lengths])
    return _moved(torch.tensor(lengths, dtype=torch.int64, device="cpu"), device)


def fitted(
    names: Sequence[str],
    given: tuple[Tensor, Lengths, Lengths],
    lead: Tensor,
    sizes: tuple[int, int, int],
    is_masked: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The targets and both lengths. `sizes` is the sequences, and the most frames and labels."""
    targets, (count, most_frames, most_labels) = given[0], sizes
    if targets.dim() == 2 and targets.shape[0] != count:
        raise RuntimeError(
            f"targets has shape {list(targets.shape)}, but there are {count} sequences"
        )
    frames = _checked_lengths(names[1], given[1], count, lead)
    lengths = _checked_lengths(names[2], given[2], count, lead)
    if isinstance(frames, list) and not is_masked:
        _check_list(names[1], frames, most_frames, BAD_INPUT_LENGTH)
    if isinstance(lengths, list) and not is_masked:
        _check_list(names[2], lengths, most_labels, BAD_TARGET_LENGTH)
        if targets.dim() == 2:
            targets = targets[:, : max([0, *lengths])]
        elif sum(lengths) != most_labels:
            raise RuntimeError(f"{BAD_TOTAL_LENGTH}: {sum(lengths)}, and not {most_labels}")
    if targets.dtype not in _INDICES:
        targets = targets.long()  # as torch does
    device = lead.device
    return _moved(targets, device), _on_device(frames, device), _on_device(lengths, device)
