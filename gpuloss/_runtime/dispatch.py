"""The one path from every function to the C core or to torch ops."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling
from torch.overrides import has_torch_function
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from gpuloss._runtime import checks, dtypes, fallback, rebuild, shortcuts
from gpuloss._runtime.backend import UnsupportedError, state
from gpuloss._runtime.compiled import routes  # noqa: F401 (it defines the op)
from gpuloss._runtime.extension import core
from gpuloss._runtime.formulas import is_dtensor, kept_by
from gpuloss._runtime.keywords import Keywords
from gpuloss._runtime.loss import EVERYWHERE, MEAN, OFF_THE_CPU, POINTWISE, ROWWISE, SUM, Loss
from gpuloss._runtime.stand_ins import StandIn

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, StandIn)
_TRACING_TYPES = (FakeTensor, FunctionalTensor)
_MISSING_KERNELS = None if core.HAS_CUDA else rebuild.for_missing_kernels()
_warned_of_missing_kernels = False


def _has_own_dispatch(tensor: Tensor) -> bool:
    inherited = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return not (inherited or type(tensor) is StandIn or isinstance(tensor, _TRACING_TYPES))


def holds_data(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, _TRACING_TYPES) or _has_own_dispatch(tensor))


def runs_as_it_is(tensor: Tensor) -> bool:
    """Whether no trace or transform sees it, so that its values and `requires_grad` can be read."""
    if is_compiling() or torch._C._get_tracing_state() or is_in_torch_dispatch_mode():
        return False
    is_wrapped = torch._C._are_functorch_transforms_active()
    return holds_data(tensor) and not is_wrapped and unpack_dual(tensor).tangent is None


def screen(names: Sequence[str], tensors: Sequence[Tensor], lead: Tensor) -> str | None:
    """Checks devices and dtypes, and returns why the C core cannot read a tensor, if so."""
    gap = None
    device = lead.device
    for index, tensor in enumerate(tensors):
        if tensor.device != device:
            checks.same_device(names[index], tensor, "the rest", lead)
        if tensor.dtype not in dtypes.READABLE:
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
        checks.warn(f"Using torch ops. {_MISSING_KERNELS}")


def refuse_if_native(name: str, gap: str) -> None:
    if state.mode == "native":
        raise UnsupportedError(f"The C core does not cover this {name} call: {gap}")


def uses_core(name: str, lead: Tensor, gap: str | None, on_cpu: bool) -> bool:
    """`on_cpu` is what `auto` does there."""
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
    elif mode == "auto" and not on_cpu:
        return False  # ATen's vectorised, threaded loops beat the host engines
    if gap:
        refuse_if_native(name, gap)
    return not gap


def result_dtype(
    loss: Loss, inputs: Sequence[Tensor], lead: Tensor, out_dtype: torch.dtype | None = None
) -> torch.dtype:
    if out_dtype is not None:
        return checks.out_dtype(out_dtype)
    dtype = loss.result_dtype(*inputs)
    if dtype in (torch.float32, torch.float64):
        return dtype
    widens = loss.autocast == EVERYWHERE or (loss.autocast == OFF_THE_CPU and not lead.is_cpu)
    return torch.float32 if widens and dtypes.autocast_is_on(lead.device.type) else dtype


def _try_torch_op(
    loss: Loss,
    inputs: Sequence[Tensor],
    parameters: Sequence[float],
    reduction: int,
    divisor: Tensor | float | None,
) -> Tensor | None:
    """torch's ops refuse some mixed dtypes, in forward or only in backward."""
    floating = {tensor.dtype for tensor in inputs if tensor.dtype.is_floating_point}
    if loss.torch_op is None or len(floating) > 1:
        return None
    suits = loss.suits_dtensors
    if is_dtensor(inputs[0]) and not (suits and suits(inputs, parameters, reduction)):
        return None
    if divisor is None:
        return loss.torch_op(reduction, parameters, *inputs)
    divides = loss.divides_torch_op and not isinstance(divisor, Tensor)
    if not (divides and floating <= {torch.float32, torch.float64}):
        return None
    total = loss.torch_op(SUM, parameters, *inputs)
    return None if total is None else total / divisor


def _require_real(names: Sequence[str], tensors: Sequence[Tensor | None]) -> None:
    for name, tensor in zip(names, tensors, strict=False):
        if tensor is not None and tensor.is_complex():
            raise TypeError(f"{name} must be real, not {tensor.dtype}")


def as_tensor(number: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    if is_compiling():  # as a factor it can change from step to step without compiling again
        return torch.ones((), dtype=dtype, device=device) * number
    return torch.full((), number, dtype=dtype, device=device)


def divide_outside(
    mean_with: Callable[[Tensor], Tensor], divisor: Tensor, wide: torch.dtype
) -> Tensor:
    """The kernels treat a divisor as a constant, so one that needs a gradient divides after them.
    A zero stays with them, since they know whether any term was kept."""
    nonzero = divisor != 0
    return mean_with(nonzero.to(wide)) / torch.where(nonzero, divisor, 1)


def is_exporting() -> bool:
    """Dynamo must run this, not trace it: in torch 2.11 it would always find it true."""
    return torch.compiler.is_exporting()


# What torch.compiler.assume_constant_result does, without importing the compiler.
vars(is_exporting)["_dynamo_marked_constant"] = True


def _chooses_route(loss: Loss) -> bool:
    compiles = is_compiling() and not is_exporting()
    has_routes = loss.engine in (POINTWISE, ROWWISE) and loss.outputs == 1
    return compiles and state.mode == "auto" and has_routes


def _loss_of(results: Sequence[Tensor], statistics: list[Tensor] | None) -> Tensor:
    if statistics is not None:
        statistics.extend(results[1:])
    return results[0]


def run(
    loss: Loss,
    inputs: tuple[Tensor, ...],
    parameters: tuple[float, ...],
    code: int,
    keywords: Keywords,
    dim: int = -1,
    gap: str | None = None,
    inplace: bool = False,
    names: Sequence[str] = (),
    on_cpu: bool = False,
    statistics: list[Tensor] | None = None,
) -> Tensor:
    """`dim` is negative. `gap` is a reason, known to the caller, why the core cannot do this.
    `names` replace the loss's own for its inputs, and `on_cpu` is as in `uses_core`. A monitored
    loss appends to `statistics`."""
    mask, divisor = keywords.get("mask"), keywords.get("divisor")
    out_dtype, expect_grad = keywords.get("out_dtype"), keywords.get("expect_grad")
    lead, names = inputs[0], names or loss.input_names
    for other in loss.leading(inputs)[1:]:
        if not checks.same_shape(other.shape, lead.shape):
            checks.broadcast_shape(loss.input_names, loss.leading(inputs))
        if loss.engine == POINTWISE and lead.is_cpu and lead.dim() == 0:
            lead = other
    checks.floating(loss, inputs)
    gap = screen(names, inputs, lead) or gap
    dtype = result_dtype(loss, inputs, lead, out_dtype)

    device_divisor, host_divisor = None, None
    if mask is not None:
        checks.mask(mask, checks.term_shape(loss, inputs, dim))
        gap = screen(("mask",), (mask,), lead) or gap
    if divisor is not None:
        checks.divisor(divisor, code)
        if isinstance(divisor, Tensor):
            device_divisor = divisor
            gap = screen(("divisor",), (divisor,), lead) or gap
        elif is_compiling() or isinstance(divisor, torch.SymInt):
            device_divisor = as_tensor(divisor, torch.float64, lead.device)
        else:
            host_divisor = checks.number("divisor", divisor)
    if expect_grad is not None:
        checks.expect_grad(expect_grad, lead)
    if gap:
        _require_real(("mask", "divisor"), (mask, device_divisor))
        if loss.torch_op is None:
            _require_real(names, inputs)

    call = (loss.name, inputs, parameters, dim, code, mask, device_divisor, host_divisor, dtype)
    if not uses_core(loss.name, lead, gap, on_cpu):
        if mask is None and out_dtype is None:
            result = _try_torch_op(loss, inputs, parameters, code, divisor)
            if result is not None:
                return result
        _require_real(names, inputs)
        if statistics is None:
            return fallback.evaluate(*call)
        return _loss_of(fallback.evaluate_monitored(*call), statistics)
    if device_divisor is not None and device_divisor.requires_grad:
        wide = dtypes.arithmetic(dtype, *(tensor.dtype for tensor in inputs))

        def mean_with(constant: Tensor) -> Tensor:
            own: Keywords = {"mask": mask, "divisor": constant, "out_dtype": wide}
            rest = (dim, None, inplace, names, on_cpu, statistics)
            return run(loss, inputs, parameters, MEAN, own, *rest)

        return divide_outside(mean_with, device_divisor, wide).to(dtype)
    if is_compiling() or has_torch_function((*inputs, mask, device_divisor)):
        listed = (loss.name, list(inputs), list(parameters), *call[3:])
        if statistics is not None:
            return _loss_of(torch.ops.gpuloss.monitored_loss(*listed), statistics)
        op = torch.ops.gpuloss.compiled_loss if _chooses_route(loss) else torch.ops.gpuloss.loss
        traced: Tensor = op(*listed)
        return traced
    host_expected = None
    if expect_grad is not None and not isinstance(expect_grad, Tensor):
        expect_grad, host_expected = None, checks.number("expect_grad", expect_grad)
    hints = (expect_grad, host_expected, inplace, statistics is not None)
    return _loss_of(shortcuts.loss(*call, *hints), statistics)


def run_paired(
    loss: Loss,
    given: tuple[Tensor, ...],
    parameters: tuple[float, ...],
    reduction: str,
    keywords: Keywords,
) -> Tensor:
    """For inputs and a mask that pair element by element, as `checks.paired` has it."""
    inputs = checks.paired(loss, *given)
    keywords["mask"] = checks.paired_mask(keywords.get("mask"), inputs[0])
    return run(loss, inputs, parameters, checks.reduction(reduction), keywords)


def reduce_terms(terms: Tensor, code: int, keywords: Keywords) -> Tensor:
    """The keywords of every loss, for terms that were computed elsewhere."""
    mask, divisor = keywords.get("mask"), keywords.get("divisor")
    out_dtype, expect_grad = keywords.get("out_dtype"), keywords.get("expect_grad")
    if expect_grad is not None:
        checks.expect_grad(expect_grad, terms)
    if mask is None and divisor is None and out_dtype is None:
        return terms.mean() if code == MEAN else terms.sum() if code == SUM else terms
    if mask is not None:
        checks.mask(mask, terms.shape)
    if divisor is not None:
        checks.divisor(divisor, code)
    dtype = terms.dtype if out_dtype is None else checks.out_dtype(out_dtype)
    wide = terms.to(dtypes.arithmetic(dtype, terms.dtype))
    return fallback.reduce(wide, code, None if mask is None else kept_by(mask), divisor).to(dtype)
