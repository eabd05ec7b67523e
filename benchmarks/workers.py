"""Compiles in several processes at once, which then take turns to measure on an idle machine."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.synchronize import Barrier, Lock
from types import FunctionType
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
_ITEMS_PER_ROUND = 11  # of each process


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """With static shapes, and in code of its own, by which the compiler remembers a function."""

    def program(*inputs: Any) -> Any:
        return function(*inputs)

    own = FunctionType(program.__code__.replace(), globals(), closure=program.__closure__)
    return torch.compile(own, dynamic=False)


def _attempt(action: Callable[[], Any]) -> Any:
    """Returns an error, since the other processes wait for this one."""
    try:
        return action()
    except Exception as error:
        return RuntimeError(f"{type(error).__name__}: {str(error)[:200]}")
    finally:
        torch.cuda.empty_cache()


def _work(
    prepare: Callable[[Item], Callable[[], Result]],
    rounds: list[Sequence[Item]],
    together: Barrier,
    turn: Lock,
    results: Any,
) -> None:
    for items in rounds:
        ready = [_attempt(partial(prepare, item)) for item in items]
        together.wait()
        with turn:
            for item, measure in zip(items, ready, strict=True):
                if isinstance(measure, Exception):  # the others may have taken all the memory
                    measure = _attempt(partial(prepare, item))
                results.put(
                    (item, measure if isinstance(measure, Exception) else _attempt(measure))
                )
        together.wait()


def in_turns(
    prepare: Callable[[Item], Callable[[], Result]], items: Sequence[Item], jobs: int
) -> Iterator[tuple[Item, Result]]:
    """`prepare` returns what measures an item. Results come as they are ready, and errors last."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    jobs, context = min(jobs, len(items)), multiprocessing.get_context("spawn")
    shared = (context.Barrier(jobs), context.Lock(), results := context.Queue())
    size = jobs * _ITEMS_PER_ROUND
    for job in range(jobs):
        rounds = [items[first + job : first + size : jobs] for first in range(0, len(items), size)]
        context.Process(target=_work, args=(prepare, rounds, *shared), daemon=True).start()
    failures = []
    for _ in items:
        item, result = results.get()
        if isinstance(result, Exception):
            failures.append(f"{item}: {result}")
        else:
            yield item, result
    if failures:
        raise SystemExit("\n".join(failures))
