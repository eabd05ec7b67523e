"""The same values, laid out in memory in several ways."""

import torch


def embedded(x, shape, view):
    """The values of `x`, in a view of a larger tensor that is NaN elsewhere."""
    filler = torch.nan if x.is_floating_point() else -7
    return view(torch.full(shape, filler, dtype=x.dtype, device=x.device)).copy_(x)


def padded(x, margins):
    if x.dim() == 0:
        return x
    width = x.shape[-1]
    before, after = margins(width)
    return embedded(
        x, (*x.shape[:-1], before + width + after), lambda t: t[..., before : before + width]
    )


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "offset": lambda x: embedded(x, (x.numel() + 1,), lambda t: t[1:].view(x.shape)),
    "aligned_slice": lambda x: padded(x, lambda width: (8, -width % 8)),
    "unaligned_slice": lambda x: padded(x, lambda _: (1, 2)),
    "every_other": lambda x: embedded(x, (*x.shape, 2), lambda t: t[..., 1]),
}


def channels_at(axis, x):
    """The last axis takes the place of `axis` in memory."""
    return x.movedim(-1, axis).contiguous().movedim(axis, -1)
