"""The one path from every function to the C core or to torch ops."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from gpuloss import _checks, _dtypes, _fallback, _rebuild
from gpuloss._backend import UnsupportedError, state
from gpuloss._extension import core
from gpuloss._table import POINTWISE, STRIPS, Loss

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TRACING_TYPES = (FakeTensor, FunctionalTensor)
_MISSING_KERNELS = None if core.HAS_CUDA else _rebuild.for_missing_kernels()
_warned_of_missing_kernels = False

core.set_hooks(_fallback.evaluate, _fallback.differentiate, _rebuild.for_this_gpu)
_library = torch.library.Library("gpuloss", "IMPL")
_library.impl("loss", _fallback.evaluate, "FuncTorchDynamicLayerFrontMode")


def _has_own_dispatch(tensor: Tensor) -> bool:
    inherited = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return not (inherited or isinstance(tensor, _TRACING_TYPES))


def _screen(names: Sequence[str], tensors: Sequence[Tensor], lead: Tensor) -> str | None:
    """Checks devices and dtypes, and returns why the C core cannot read a tensor, if so."""
    gap = None
    device = lead.device
    for index, tensor in enumerate(tensors):
        if tensor.device != device:
            _checks.same_device(names[index], tensor, "the rest", lead)
        if tensor.dtype not in _dtypes.READABLE:
            if tensor.is_complex():
                raise TypeError(f"{names[index]} must be real, not {tensor.dtype}")
            gap = f"{names[index]} has dtype {tensor.dtype}"
        elif tensor.layout is not torch.strided or tensor.is_nested:
            gap = f"{names[index]} is sparse or nested"
        elif type(tensor) not in _PLAIN_TYPES and _has_own_dispatch(tensor):
            gap = f"{names[index]} is a {type(tensor).__name__}"
    return gap


def _warn_of_missing_kernels() -> None:
    global _warned_of_missing_kernels
    if not _warned_of_missing_kernels and not is_compiling():
        _warned_of_missing_kernels = True
        warnings.warn(f"Using torch ops. {_MISSING_KERNELS}", stacklevel=5)


def _uses_core(loss: Loss, lead: Tensor, gap: str | None) -> bool:
    mode = state.mode
    if mode == "torch":
        return False
    if lead.is_cuda:
        if _MISSING_KERNELS:
            gap = _MISSING_KERNELS
            if mode == "auto":
                _warn_of_missing_kernels()
    elif not (lead.is_cpu or lead.is_meta):
        gap = f"the inputs are on {lead.device}"
    elif mode == "auto" and loss.engine != STRIPS:
        return False  # ATen's vectorised, threaded loops beat the host engines
    if gap and mode == "native":
        raise UnsupportedError(f"The C core does not cover this {loss.name} call: {gap}")
    return not gap


def run(
    loss: Loss,
    inputs: tuple[Tensor, ...],
    parameters: tuple[float, ...],
    reduction: str,
    mask: Tensor | None,
    divisor: Tensor | float | None,
    out_dtype: torch.dtype | None,
    dim: int = -1,
    gap: str | None = None,
) -> Tensor:
    """`dim` is negative. `gap` is a reason, known to the caller, why the core cannot do this."""
    code = _checks.reduction_code(reduction)
    if mask is None and divisor is None and out_dtype is None and not (gap or is_compiling()):
        result = core.try_loss(loss.name, inputs, parameters, dim, code, state.mode)
        if result is not None:
            return result

    lead = inputs[0]
    for other in inputs[1:]:
        if loss.engine == POINTWISE:
            if other.shape != lead.shape:
                _checks.broadcast_shape(loss, inputs)
            if lead.is_cpu and lead.dim() == 0:
                lead = other
    gap = _screen(loss.input_names, inputs, lead) or gap
    dtype = loss.result_dtype(*inputs) if out_dtype is None else _checks.out_dtype(out_dtype)

    device_divisor, host_divisor = None, None
    if mask is not None:
        _checks.mask(loss, inputs, dim, mask)
        gap = _screen(("mask",), (mask,), lead) or gap
    if divisor is not None:
        _checks.divisor(divisor, reduction)
        if isinstance(divisor, Tensor):
            device_divisor = divisor
            gap = _screen(("divisor",), (divisor,), lead) or gap
        elif is_compiling():
            # As a tensor it can change from step to step without compiling again.
            device_divisor = torch.full((), divisor, dtype=torch.float64, device=lead.device)
        else:
            host_divisor = float(divisor)

    call = (loss.name, inputs, parameters, dim, code, mask, device_divisor, host_divisor, dtype)
    if not _uses_core(loss, lead, gap):
        if loss.torch_op is not None and mask is None and divisor is None and out_dtype is None:
            return loss.torch_op(*inputs, *parameters, code)
        return _fallback.evaluate(*call)
    if device_divisor is not None and device_divisor.requires_grad:
        # The kernels treat it as a constant, so divide outside them. A zero stays with them,
        # since they know whether any term was kept.
        wide = _dtypes.arithmetic(dtype, *(tensor.dtype for tensor in inputs))
        nonzero = device_divisor != 0
        total = run(loss, inputs, parameters, "mean", mask, nonzero.to(wide), wide, dim)
        return (total / torch.where(nonzero, device_divisor, 1)).to(dtype)
    if is_compiling() or has_torch_function((*inputs, mask, device_divisor)):
        traced: Tensor = torch.ops.gpuloss.loss(
            loss.name, list(inputs), list(parameters), *call[3:]
        )
        return traced
    return core.loss(*call)
