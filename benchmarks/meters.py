"""Time, peak memory, and the machine's matrix-multiply rate."""

import gc
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch


def wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds taken, and the result."""
    gc.collect()
    wait_for_device()
    start = time.perf_counter()
    result = work()
    wait_for_device()
    return time.perf_counter() - start, result


def peak_bytes(work: Callable[[], Any], device: str) -> int:
    """The most tensor memory that `work` holds at once, above what was held before."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(accumulate(size for _, size in events))


def matmul_rate(device: str, dtype: torch.dtype) -> float:
    """The best of five large products, in operations a second."""
    size = 8192 if device == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(timed(lambda: matrix @ matrix)[0] for _ in range(5))
