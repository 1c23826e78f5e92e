"""Run a script, and write the seconds of each stage of its job to a file: stages.py OUTPUT SCRIPT [its arguments]"""

import resource
import runpy
import sys
import time
from collections import defaultdict
from typing import Any

import torch
from meters import wait_for_device

from conftuner_trl import ConfTunerTrainer, Run
from conftuner_trl.adapters.variants import StatingSpec
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.models.local import LocalModel
from conftuner_trl.run import stages
from conftuner_trl.storage import write_json

# A stage's time leaves out that of any other which it calls.
STAGES: list[tuple[Any, str, str]] = [
    (ModelSource, "load", "loading weights"),
    (stages, "try_out", "trial"),
    (LocalModel, "generate", "answering"),
    (StatingSpec, "teach", "teacher"),
    (StatingSpec, "start_adapter", "probes"),
    (ConfTunerTrainer, "train", "training"),
    (StatingSpec, "calibrate", "calibrating"),
    (LocalModel, "tuned_levels", "rating"),
    (Run, "save", "saving and checking"),
    (stages, "check_adapter", "saving and checking"),
    (stages, "save_results", "report"),
]


def main() -> None:
    output, *sys.argv = sys.argv[1:]
    seconds: dict[str, float] = defaultdict(float)
    running, last = ["other"], time.perf_counter()

    def charge() -> None:
        nonlocal last
        wait_for_device()
        is_trial = "trial" in running and running[-1] != "loading weights"
        seconds["trial" if is_trial else running[-1]] += (now := time.perf_counter()) - last
        last = now

    def staged(function: Any, name: str) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            charge()
            running.append(name)
            try:
                return function(*args, **kwargs)
            finally:
                charge()
                running.pop()

        return wrapper

    for owner, attribute, name in STAGES:
        setattr(owner, attribute, staged(getattr(owner, attribute), name))
    runpy.run_path(sys.argv[0], run_name="__main__")
    charge()
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    peaks = {"host": host} | ({"card": torch.cuda.max_memory_reserved() / 1e9} if torch.cuda.is_available() else {})
    write_json(output, {"seconds": sum(seconds.values()), "stages": seconds, "peak_gigabytes": peaks})


if __name__ == "__main__":
    main()
