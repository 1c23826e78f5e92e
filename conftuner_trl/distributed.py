"""Share work that isn't training among the processes that accelerate launched."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

from .errors import ConfTunerError

Item = TypeVar("Item")
Result = TypeVar("Result")


def on_each(work: Callable[[], Result]) -> list[Result]:
    """Every process's result. An error on one is raised on all, so that none is left waiting."""
    try:
        outcome: Result | ConfTunerError = work()
    except ConfTunerError as error:
        outcome = error
    results = []
    for result in gather_object([outcome]):
        if isinstance(result, ConfTunerError):
            raise result
        results.append(result)
    return results


def on_main(work: Callable[[], Result]) -> Result:
    """Do the work once, and give every process its result."""
    return on_each(lambda: [work()] if PartialState().is_main_process else [])[0][0]


def spread(work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]) -> list[Result]:
    """One result per item, in order, each computed by exactly one process."""
    state = PartialState()
    share = items[state.process_index :: state.num_processes]
    parts = on_each(lambda: work(share) if share else [])
    return [parts[i % len(parts)][i // len(parts)] for i in range(len(items))]


def say(message: str) -> None:
    PartialState().print(message, flush=True)
