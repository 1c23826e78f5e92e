"""What each part of the default loss buys, and how well the paper's loss does alone at its own best settings.

Every run is the `smollm2` recipe, scored on the validation questions. Finished runs in the output folder are kept, so
the same command goes on after an interruption. Other arguments are passed on to each run.
"""

import argparse
import contextlib
import sys
from pathlib import Path
from statistics import fmean

from conftuner_trl.experiment.recipe import load_recipe
from conftuner_trl.metrics.formatting import summary_table
from conftuner_trl.workflows.run import run

PAPER = {"teacher_weight": 0, "format_weight": 0, "answer_kl_weight": 0}
WITHOUT: dict[str, dict[str, object]] = {
    "default": {},
    "no teacher": {"teacher_weight": 0},
    "no probe start": {"probe_init": False},
    "no format term": {"format_weight": 0},
    "no answer KL": {"answer_kl_weight": 0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="holds train.jsonl and validation.jsonl")
    parser.add_argument("output", type=Path)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-5, 1e-4, 3e-4, 1e-3], help="for the paper's loss")
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 2, 4], help="for the paper's loss")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args, overrides = parser.parse_known_args()
    data = {"train_data": args.folder / "train.jsonl", "eval_data": args.folder / "validation.jsonl", "data_seed": 0}

    def figures(name: str, settings: dict[str, object], seeds: list[int]) -> dict[str, float]:
        """Means over the seeds. A reply that states no confidence is given the cue, so that every row is scored."""
        found = []
        for seed in seeds:
            keys = data | settings | {"seed": seed, "p_true": False, "output_dir": args.output / f"{name}, seed {seed}"}
            with contextlib.redirect_stdout(sys.stderr):
                methods = run(load_recipe("smollm2", [*(f"--{k}={v}" for k, v in keys.items()), *overrides]))
            tuned, cued = (methods["validation"].get(key) for key in ("tuned", "tuned_cued"))
            assert tuned
            scores = {key: (cued or tuned)[key] for key in ("accuracy", "auroc", "ece", "brier")}
            found.append(scores | {"valid": 1 - tuned["unparsed_share"]})
        return {key: fmean(float("nan") if one[key] is None else one[key] for one in found) for key in found[0]}

    grid: dict[str, dict[str, object]] = {
        f"paper, rate {rate:g}, {epochs} epochs": {**PAPER, "learning_rate": rate, "num_train_epochs": epochs}
        for epochs in args.epochs
        for rate in args.rates
    }
    search = {name: figures(name, settings, args.seeds[:1]) for name, settings in grid.items()}
    # By AUROC, since a model that has lost its answers gets a low Brier score for nothing.
    best = max(search, key=lambda name: search[name]["auroc"] if search[name]["auroc"] >= 0 else 0)
    parts = {name: figures(name, settings, args.seeds) for name, settings in (WITHOUT | {best: grid[best]}).items()}
    print(f"{summary_table(search)}\n\n{summary_table(parts)}")


if __name__ == "__main__":
    main()
