"""A loss as Python sees it: the core's descriptor, and what only torch knows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from gpuloss._runtime import dtypes
from gpuloss._runtime.extension import core

# As in gpuloss.h.
NONE, MEAN, SUM = range(3)
POINTWISE, ROWWISE, STRIPS, OVERLAPS, LATTICE = range(5)
ANY, REAL, WHOLE, REAL_OR_ZERO = range(4)
# Where autocast makes torch's result float32.
NOWHERE, OFF_THE_CPU, EVERYWHERE = range(3)


class Parameter(NamedTuple):
    """A gpuloss_parameter."""

    name: str
    range: str
    least: float
    most: float
    kind: int


@dataclass(frozen=True)
class Loss:
    # From the descriptor, as in gpuloss_loss_info.
    name: str
    engine: int
    input_names: tuple[str, ...]
    input_count: int
    parameters: tuple[Parameter, ...]
    label_input: int
    outputs: int
    mean_by_weights: bool
    statistic_names: tuple[str, ...]

    # The unreduced loss in torch ops, from the inputs and then the parameters. A pointwise one
    # leaves the weight to the caller, and a rowwise one has its classes last. It may return a pair:
    # the terms, and what each counts in a mean. That of overlaps or of a lattice reduces too: it
    # takes the inputs as one list, then the mask, the reduction and the divisor.
    reference: Callable[..., Any]
    result_dtype: dtypes.Rule = dtypes.at_least_float32
    # torch's own op, from the reduction, the parameters and the inputs. It lies below
    # torch.nn.functional, so it neither repeats a warning nor sees `gpuloss.patch`. It returns None
    # for a call that it cannot take.
    torch_op: Callable[..., Tensor | None] | None = None
    divides_torch_op: bool = False  # torch itself divides that op's sum by a number
    # Whether a DTensor may take that op, given the inputs, the parameters and the reduction.
    suits_dtensors: Callable[..., bool] | None = None
    # Of pairs: torch ops would be slower even on the CPU, and autocast leaves its products alone.
    needs_the_core: bool = False
    autocast: int = EVERYWHERE
    floating: tuple[int, ...] = ()  # the inputs that torch refuses as integers
    bad_data: type[Exception] = RuntimeError
    # From the reference's arguments, the terms of each statistic.
    statistics: Callable[..., list[Tensor]] | None = None
    # How torch nests its ops, which decides the terms' strides: see csrc/torch/term_strides.h. A
    # second one serves if the first parameter is not 0.
    nestings: tuple[str, ...] = ("(01)",)
    # Bounds a term's derivative by a head's logit, given the inputs after the logits and the
    # parameters. Without it the descriptor's bound serves.
    head_slope: Callable[[Sequence[Tensor], Sequence[float]], Tensor | float] | None = None

    def leading(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The inputs that broadcast together."""
        count = 1 if self.engine in (STRIPS, OVERLAPS, LATTICE) else self.label_input
        return inputs[:count] if count else inputs


# The ops know a loss by its name.
BY_NAME: dict[str, Loss] = {}


def declare(name: str, reference: Callable[..., Any], **of_torch: Any) -> Loss:
    """`name` is that of a file in csrc/losses."""
    described = core.describe(name)
    described |= {key: tuple(described[key]) for key in ("input_names", "statistic_names")}
    described["parameters"] = tuple(Parameter(*each) for each in described["parameters"])
    loss = BY_NAME[name] = Loss(name, reference=reference, **described, **of_torch)
    return loss
