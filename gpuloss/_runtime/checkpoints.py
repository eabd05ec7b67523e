"""Makes torch's checkpoints recompute under the settings of their forward pass.

A checkpoint pairs what its two runs saved by their order. So both must run the same implementation,
though the second may come after a `with` block has ended, or on autograd's own thread.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple


class Setting(NamedTuple):
    read: Callable[[], Any]
    replay: Callable[[Any], contextlib.AbstractContextManager[Any]]
    initial: Any  # its value until it is first carried


_carried: list[Setting] = []


def _replaying(name: str) -> property:
    """For the attribute in which a checkpoint keeps the function that it will run again."""

    def remember(checkpoint: Any, function: Callable[..., Any]) -> None:
        values = {setting: setting.read() for setting in _carried}
        vars(checkpoint).update({name: function, "gpuloss_settings": values})

    def recompute(checkpoint: Any, *arguments: Any, **keywords: Any) -> Any:
        values = vars(checkpoint).get("gpuloss_settings", {})
        with contextlib.ExitStack() as stack:
            for setting in _carried:
                stack.enter_context(setting.replay(values.get(setting, setting.initial)))
            return vars(checkpoint)[name](*arguments, **keywords)

    return property(lambda checkpoint: functools.partial(recompute, checkpoint), remember)


@functools.cache
def carry(setting: Setting) -> None:
    """Call it before the setting changes. A program that changes none finds torch untouched."""
    from torch.utils.checkpoint import CheckpointFunction, _CheckpointFrame

    _carried.append(setting)
    reentrant = vars(CheckpointFunction)["_backward_cls"]
    # A property also reaches the checkpoints that were taken before now.
    for kind, name in ((_CheckpointFrame, "recompute_fn"), (reentrant, "run_function")):
        setattr(kind, name, _replaying(name))
