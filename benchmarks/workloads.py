"""What is timed: a loss, with a shape, a dtype and a variant."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.losses import (
    LOSSES,
    WITH_OWN_SHAPES,
    Function,
    Shape,
)

_LOSS_SCALE = 65536.0  # GradScaler's first


@dataclass(frozen=True)
class Workload:
    # Bound by: "small" the host, "large", "tokens" and "segments" the memory, "products" and
    # "heads" the tensor cores, "sequences" the memory or a recursion's latency.
    group: str
    loss: str
    shape: Shape
    dtype: torch.dtype = torch.float32
    # "mask", "channels-last", "broadcast" for a second input of one row, "mixed" for
    # float32 in all inputs but the first, or "sliced" for rows padded to a multiple of 64.
    # For other upstream gradients: "loss / 4", "loss / 3", "none" for one per term, and
    # "loss scale" or "mixed loss scale" for float16 under autocast.
    variant: str = ""
    # On small inputs compile's time is its own overhead, whatever the loss. For the multilabel
    # margin it asks for terabytes.
    compiled: bool = True

    @property
    def name(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.loss} {'x'.join(map(str, self.shape))} {dtype} {self.variant}".strip()

    def inputs(self) -> list[Tensor]:
        torch.manual_seed(0)
        inputs = [make(self.shape) for make in LOSSES[self.loss].makers]
        for index, tensor in enumerate(inputs[:1] if "mixed" in self.variant else inputs):
            inputs[index] = tensor.to(self.dtype) if tensor.is_floating_point() else tensor
        if self.variant == "mask":
            inputs.append(torch.rand(self.shape, device="cuda") < 0.9)
        elif self.variant == "broadcast":
            inputs[1] = inputs[1][0].clone()
        elif self.variant == "sliced":
            width = self.shape[-1]
            inputs[0] = torch.nn.functional.pad(inputs[0], (0, -width % 64))[:, :width]
        elif self.variant == "channels-last":
            inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
        return inputs

    def functions(self) -> tuple[Function, Function]:
        """gpuloss's and the plain one, each over `inputs()`."""
        loss = LOSSES[self.loss]
        if self.variant == "none":
            return partial(loss.fused, reduction="none"), partial(loss.plain, reduction="none")
        if self.variant != "mask":
            return loss.fused, loss.plain

        def fused(first: Tensor, second: Tensor, mask: Tensor) -> Tensor:
            masked: Tensor = loss.fused(first, second, mask=mask)
            return masked

        def plain(first: Tensor, second: Tensor, mask: Tensor) -> Tensor:
            terms: Tensor = loss.plain(first, second, reduction="none")
            return torch.where(mask, terms, 0.0).sum() / mask.sum()

        return fused, plain

    def in_loop(self, function: Function) -> Function:
        """With what a training loop does to the loss, which compile therefore does not see."""
        if self.variant.startswith("loss / "):
            steps = int(self.variant.removeprefix("loss / "))
            return lambda *inputs: function(*inputs) / steps
        if self.variant.endswith("loss scale"):
            under_autocast = torch.autocast("cuda", torch.float16)(function)
            return lambda *inputs: under_autocast(*inputs) * _LOSS_SCALE
        return function

    def upstream(self, inputs: list[Tensor]) -> Tensor | None:
        """A gradient for each term, if the loss is not reduced."""
        return torch.rand_like(self.functions()[0](*inputs)) if self.variant == "none" else None


_SQUARE, _LARGE, _IMAGES = (16384, 16384), (16384, 8192), (16, 19, 512, 1024)
_ON_SQUARES = ("value", "Poisson", "hinge", "chi-square")
_MEMORY_BOUND = [name for name in LOSSES if name not in WITH_OWN_SHAPES]
_OTHERS = [name for name in _MEMORY_BOUND if name not in (*_ON_SQUARES, "cross-entropy")]
_TOKENS, _ODD, _PAIRS = (8192, 131072), (8192, 50257), (4096, 131072)
_DTYPES = (torch.float32, torch.bfloat16)
# Each is also timed with other upstream gradients.
_SCALED = [
    Workload("large", "MSE", _LARGE),
    Workload("large", "triplet", _LARGE),
    Workload("large", "cross-entropy", (32768, 4096)),
    Workload("tokens", "cross-entropy", _TOKENS, torch.bfloat16),
]

WORKLOADS = [
    *(Workload("small", loss, (64, 64), compiled=False) for loss in _MEMORY_BOUND),
    *(Workload("small", loss, (4096, 512), compiled=loss in _ON_SQUARES) for loss in _MEMORY_BOUND),
    Workload("small", "smoothed cross-entropy", (256, 1000)),
    Workload("small", "linear cross-entropy", (64, 64, 64), compiled=False),
    Workload("small", "linear cross-entropy", (4096, 512, 512), compiled=False),
    *(Workload("large", loss, _SQUARE, dtype) for dtype in _DTYPES for loss in _ON_SQUARES),
    *(
        Workload("large", loss, _LARGE, dtype, compiled=loss != "multilabel margin")
        for dtype in _DTYPES
        for loss in _OTHERS
    ),
    *(Workload("large", "cross-entropy", (32768, 4096), dtype) for dtype in _DTYPES),
    *(
        Workload("large", "cross-entropy", _IMAGES, dtype, variant)
        for variant in ("", "channels-last")
        for dtype in _DTYPES
    ),
    Workload("small", "CIoU", (4096, 4)),
    *(Workload("large", f"sigmoid focal{form}", (16, 120087, 80)) for form in ("", " of classes")),
    Workload("large", "BCE with logits", _LARGE, torch.bfloat16, "mixed"),
    Workload("large", "Poisson", _SQUARE, variant="broadcast"),
    Workload("large", "Poisson", _SQUARE, variant="mask"),
    Workload("large", "chi-square", (65536, 4096)),
    Workload("large", "chi-square", (4096, 50257)),
    *(
        Workload("tokens", loss, shape, torch.bfloat16, variant)
        for loss, shape, variant in [
            ("token cross-entropy", _TOKENS, ""),
            ("token cross-entropy", _ODD, ""),
            ("token cross-entropy", _ODD, "sliced"),
            ("capped cross-entropy", _TOKENS, ""),
            ("token statistics", _TOKENS, ""),
            ("distillation", _PAIRS, ""),
            ("Jensen-Shannon", _PAIRS, ""),
        ]
    ),
    Workload("tokens", "token cross-entropy", (32768, 4096)),
    *(replace(plain, variant=how) for plain in _SCALED for how in ("loss / 4", "loss / 3", "none")),
    *(replace(plain, dtype=torch.float16, variant="loss scale") for plain in _SCALED),
    Workload("large", "MSE", _LARGE, torch.float16, "mixed loss scale"),
    Workload("segments", "Dice + CE", (2, 14, 128, 128, 128)),
    Workload("segments", "Dice + CE", (2, 105, 96, 96, 96), torch.bfloat16),
    *(
        Workload("segments", "Dice + CE", _IMAGES, torch.bfloat16, variant)
        for variant in ("", "channels-last")
    ),
    Workload("segments", "Dice + CE", (2, 14, 127, 129, 131), torch.float16, "loss scale"),
    Workload("segments", "Dice + CE", (12, 3, 513, 1025)),
    *(
        Workload("sequences", loss, shape, dtype, compiled=False)
        for loss, shape, dtype in [
            ("CTC from logits", (32, 800, 200, 32), torch.float32),
            ("CTC from logits", (32, 8000, 200, 32), torch.float32),
            ("CTC from logits", (32, 8000, 2000, 32), torch.float32),
            ("CTC from logits", (64, 400, 80, 1024), torch.float32),
            ("CTC from logits", (256, 64, 25, 6625), torch.float32),
            ("CTC from logits", (256, 64, 25, 6625), torch.bfloat16),
            ("CTC", (64, 400, 80, 1024), torch.float32),
            ("RNN-T", (16, 300, 60, 1024), torch.float32),
            ("RNN-T", (16, 300, 60, 1024), torch.bfloat16),
            ("RNN-T", (16, 300, 60, 29), torch.float32),
            ("RNN-T", (16, 3000, 600, 29), torch.float32),
            ("linear RNN-T", (16, 300, 60, 1024, 512), torch.bfloat16),
        ]
    ),
    Workload("products", "FastAP", (256, 128)),
    Workload("products", "FastAP", (4096, 512)),
    Workload("products", "FastAP", (16384, 512)),
    *(
        Workload("products", loss, (32768, 768), torch.bfloat16)
        for loss in ("CLIP", "InfoNCE", "SigLIP", "SupCon", "NT-Xent", "multi-similarity")
    ),
    Workload("products", "batch-hard triplet", (16384, 512)),
    Workload("products", "ArcFace under autocast", (1024, 512, 1_000_000)),
    Workload("products", "CLIP", (256, 512)),
    Workload("products", "CLIP", (16384, 512)),
    *(
        Workload("heads", loss, shape, torch.bfloat16)
        for loss, shape in [
            ("linear cross-entropy", (8192, 4096, 128256)),
            ("linear cross-entropy", (8192, 2304, 256000)),
            ("linear cross-entropy", (8192, 896, 151936)),
            ("linear cross-entropy", (8192, 768, 50257)),
            ("linear cross-entropy, half ignored", (8192, 4096, 128256)),
            ("log-probabilities", (8192, 4096, 128256)),
            ("log-probabilities, frozen head", (8192, 4096, 128256)),
            ("log-probabilities", (8192, 1536, 151936)),
            ("log-probabilities, frozen head", (8192, 1536, 151936)),
            ("linear token statistics", (8192, 4096, 128256)),
            ("linear distillation", (4096, 1536, 151936, 4096)),
        ]
    ),
]
