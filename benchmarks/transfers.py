"""Run the `ministral` recipe on a simulated accelerator, and count the waits and the bytes that cross, by stage.

The model is tiny and random. A *wait* is a read of the device, for which the host must let it catch up. Those that
transformers, PEFT or accelerate make are counted apart. Other arguments are passed on to the run.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from traceback import walk_stack
from typing import Any
from unittest.mock import patch

import torch
from random_job import SIZES, write_job, write_model
from simulated_device import Simulated, runs_on
from torch import Tensor
from workload import make_rows, make_tokenizer

import conftuner_trl
from conftuner_trl import ConfTunerTrainer
from conftuner_trl.bundled import run_script
from conftuner_trl.engine.slots import SlotCache
from conftuner_trl.evaluation.formatting import markdown_table
from conftuner_trl.run.recipe import parse_recipe

# An operation belongs to the stage of the outermost of these functions that it is called from.
STAGES = {
    "try_out": "trial",
    "generate": "answering",
    "reply_targets": "teacher",
    "start_as_probes": "probes",
    "training_step": "training",
    "tuned_levels": "rating",
    "_maybe_log_save_evaluate": "logging and checkpoints",
    "save_adapter": "saving",
}
COLUMNS = ("waits", "library_waits", "bytes_down", "uploads", "bytes_up", "state_bytes")
RANK = 19
_OURS, _TORCH = (str(Path(str(package.__file__)).parent) for package in (conftuner_trl, torch))
# No other tensor of the tiny model's job has these widths: of a head's keys, of hidden states, and the teacher's input.
_STATE_WIDTHS = {SIZES["tiny"]["head_dim"], *(SIZES["tiny"]["hidden_size"] * count for count in range(1, 7))}


class Counting(Simulated):
    """Adds up `COLUMNS` by stage. `state_bytes` are those of keys, values and hidden states, either way."""

    def __init__(self) -> None:
        super().__init__()
        self.by_stage: dict[str, Counter[str]] = defaultdict(Counter)

    def here(self) -> tuple[Counter[str], bool]:
        """The present stage's counts, and whether it is our code that is calling torch."""
        codes = [frame.f_code for frame, _ in walk_stack(None)]
        names = [code.co_name for code in codes]
        stage = next((STAGES[name] for name in reversed(names) if name in STAGES), "other")
        callers = (code.co_filename for code in codes[names.index("__torch_function__") + 1 :])
        is_ours = next(file for file in callers if not file.startswith(_TORCH)).startswith(_OURS)
        return self.by_stage["loading" if "_apply" in names else stage], is_ours

    def waited(self, tensor: Tensor | None) -> None:
        counts, is_ours = self.here()
        counts["waits" if is_ours else "library_waits"] += 1
        self._crossed(counts, "bytes_down", tensor)

    def uploaded(self, tensor: Tensor) -> None:
        counts, _ = self.here()
        counts["uploads"] += 1
        self._crossed(counts, "bytes_up", tensor)

    def _crossed(self, counts: Counter[str], column: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            counts[column] += tensor.nbytes
            is_state = tensor.is_floating_point() and tensor.dim() > 1 and tensor.shape[-1] in _STATE_WIDTHS
            # The adapter's own weights are as wide.
            is_weight = counts is self.by_stage["loading"] or tensor.shape[:1] == (RANK,) and tensor.dim() == 2
            counts["state_bytes"] += tensor.nbytes * (is_state and not is_weight)


def count(rows: int, reply_tokens: int, flags: list[str]) -> dict[str, Any]:
    """The counts by stage, and the waits for each unit of work."""
    counting, units = Counting(), Counter[str]()

    def counted(owner: Any, name: str, unit: str, amount: Any = lambda _: 1) -> Any:
        method = getattr(owner, name)

        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not any(frame.f_code.co_name == "try_out" for frame, _ in walk_stack(None)):
                units[unit] += amount(self)
            return method(self, *args, **kwargs)

        return patch.object(owner, name, wrapper)

    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        write_model(Path(scratch, "model"), make_tokenizer(make_rows(None, 200)), "tiny", reply_tokens)
        job = [*write_job(Path(scratch), rows, rows // 2), "--load_in_4bit=false", "--activation_checkpointing=false"]
        recipe = parse_recipe(["ministral", *job, f"--lora_r={RANK}", *flags])
        with (
            counted(SlotCache, "step", "decoding_step"),
            counted(ConfTunerTrainer, "compute_loss", "training_step"),
            counted(ConfTunerTrainer, "train", "teacher_row", lambda trainer: len(trainer.train_dataset)),
            runs_on(counting),
        ):
            run_script(recipe)
    stages = {"training_step": "training", "decoding_step": "answering", "teacher_row": "teacher"}
    return {
        **{f"waits_per_{unit}": counting.by_stage[stage]["waits"] / units[unit] for unit, stage in stages.items()},
        **{f"uploads_per_{unit}": counting.by_stage[stage]["uploads"] / units[unit] for unit, stage in stages.items()},
        **{f"{unit}s": number for unit, number in units.items()},
        "state_bytes": sum(counts["state_bytes"] for counts in counting.by_stage.values()),
        "stages": {
            stage: {column: counts[column] for column in COLUMNS} for stage, counts in counting.by_stage.items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rows", type=int, default=96, help="training questions; half as many are tested")
    parser.add_argument("--reply_tokens", type=int, default=24, help="about how long a reply is")
    parser.add_argument("--json", action="store_true")
    args, flags = parser.parse_known_args()
    found = count(args.rows, args.reply_tokens, flags)
    if args.json:
        return print(json.dumps(found))
    table = [[stage, *(f"{number:,}" for number in counts.values())] for stage, counts in found.pop("stages").items()]
    print(
        markdown_table(["Stage", *COLUMNS], table), *(f"{key}: {value:.3g}" for key, value in found.items()), sep="\n"
    )


if __name__ == "__main__":
    main()
