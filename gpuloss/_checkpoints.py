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


def _remember(frame: Any, recompute: Callable[..., Any]) -> None:
    values = {setting: setting.read() for setting in _carried}
    vars(frame).update(recompute_fn=recompute, gpuloss_settings=values)


def _recompute(frame: Any, *arguments: Any) -> Any:
    values = vars(frame).get("gpuloss_settings", {})
    with contextlib.ExitStack() as stack:
        for setting in _carried:
            stack.enter_context(setting.replay(values.get(setting, setting.initial)))
        return vars(frame)["recompute_fn"](*arguments)


@functools.cache
def carry(setting: Setting) -> None:
    """Call it before the setting changes. A program that changes none finds torch untouched."""
    from torch.utils.checkpoint import _CheckpointFrame

    _carried.append(setting)
    # A property also reaches the checkpoints that were taken before now.
    _CheckpointFrame.recompute_fn = property(
        lambda frame: functools.partial(_recompute, frame), _remember
    )
