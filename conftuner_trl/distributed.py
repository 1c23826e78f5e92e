"""Share work that isn't training among the processes that accelerate launched."""

import atexit
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import psutil
import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from conftuner_trl.errors import ConfTunerError

Item = TypeVar("Item")
Result = TypeVar("Result")
_last_barrier: list[Any] = []


def gather_from_each(work: Callable[[], Result]) -> list[Result]:
    """Every process's result. An error on one is raised on all, so that none is left waiting."""
    try:
        outcome: Result | ConfTunerError = work()
    except ConfTunerError as error:
        outcome = error
    results = gather_object([outcome])
    settle()
    for result in results:
        if isinstance(result, ConfTunerError):
            raise result
    return results


def run_on_main(work: Callable[[], Result]) -> Result:
    """Do the work once, and give every process its result."""
    return gather_from_each(lambda: [work()] if PartialState().is_main_process else [])[0][0]


def map_across_processes(work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]) -> list[Result]:
    """One result per item, in order, each computed by exactly one process."""
    state = PartialState()
    share = items[state.process_index :: state.num_processes]
    parts = gather_from_each(lambda: work(share) if share else [])
    return [parts[i % len(parts)][i // len(parts)] for i in range(len(items))]


def print_main(message: str) -> None:
    """Print on the main process only."""
    PartialState().print(message, flush=True)


def settle() -> None:
    """Wait until gloo's threads have let go of the collectives so far. Every process calls this.

    A collective returns before its thread has freed its tensors, which takes the GIL. If Python starts to shut down in
    between, it ends that thread inside a destructor, and the process aborts. Closing the group doesn't join the
    threads, because torch keeps the group in default arguments. A barrier takes the lock that they free under, and has
    no Python tensors itself.
    """
    if torch.distributed.is_initialized() and torch.distributed.get_backend() == "gloo":
        _last_barrier[:] = [torch.distributed.barrier(async_op=True)]  # kept, so that no thread is left to free it
        _last_barrier[0].wait()


def close_group_at_exit() -> None:
    """Close the process group at exit. Call it only after success: after a failure, closing could hang."""
    if torch.distributed.is_initialized():
        atexit.register(PartialState().destroy_process_group)


def configure_process() -> None:
    """Quieten all but the main process, and give each its share of the cores."""
    if not PartialState().is_main_process:
        logging.getLogger("conftuner_trl").setLevel(logging.ERROR)
    use_own_cores()


def use_own_cores() -> None:
    """Undo the single thread that `accelerate launch` sets. The teacher is fitted on the CPU even beside a GPU."""
    if "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        cores = min(allowed or 1, psutil.cpu_count(logical=False) or 1)
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
