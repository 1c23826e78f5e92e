"""What each part of the default loss buys, and how well the paper's loss does alone at several settings.

Every run is the `smollm2` recipe, scored on the validation questions. Finished runs in the output folder are kept, so
the same command goes on after an interruption. Other arguments are passed on to each run.
"""

import argparse
import contextlib
import sys
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from torch import Tensor

from conftuner_trl.bundled import run_script
from conftuner_trl.evaluation.formatting import figure, markdown_table
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.run.recipe import parse_recipe
from conftuner_trl.storage import read_own_records
from conftuner_trl.trainer.objective import Objective

NO_BRIER = "no Brier score"  # its weight is no key of a recipe
LOSSES: dict[str, dict[str, object]] = {
    "default": {},
    NO_BRIER: {},
    "no answer KL": {"answer_kl_weight": 0},
    "no format term": {"format_weight": 0},
    "no probe start": {"probe_init": False},
    "no teacher": {"teacher_weight": 0},
    "paper": {"teacher_weight": 0, "format_weight": 0, "answer_kl_weight": 0},
}
Figures = dict[str, float | None]


def figures(folder: Path, flags: list[str]) -> Figures:
    """Those of one run. A reply that states no confidence is given the cue, so that every answer is scored."""
    with contextlib.redirect_stdout(sys.stderr):
        methods = run_script(parse_recipe(["smollm2", *flags, f"--output_dir={folder}"]))["validation"]
    scored = methods.get("tuned_cued", methods["tuned"])
    before, after = (
        read_own_records(RunFolder(str(folder)).records_path(f"validation/{m}")) for m in ("base", "tuned")
    )
    return {
        "AUROC": scored["auroc"],
        "Brier": scored["brier"],
        "ECE": scored["ece"],
        "Valid confidence": 1 - (methods["tuned"]["unparsed_share"] or 0),
        "Answers kept": fmean(old["answer"] == new["answer"] for old, new in zip(before, after, strict=True)),
        "Accuracy": scored["accuracy"],
    }


def no_scores(_: Objective, log_q: Tensor, *__: object) -> Tensor:
    return log_q.new_zeros(len(log_q))


def summary(runs: list[Figures]) -> dict[str, str]:
    """The means over the seeds, and the AUROC's range."""
    values = {key: [value for one in runs if (value := one[key]) is not None] for key in runs[0]}
    cells = {key: figure(fmean(found) if found else None) for key, found in values.items()}
    if len(values["AUROC"]) > 1:
        cells["AUROC"] += f" ({min(values['AUROC']):.3f} to {max(values['AUROC']):.3f})"
    return {"Seeds": str(len(runs))} | cells


def schedule(text: str) -> tuple[float, int]:
    rate, epochs = text.split(":")
    return float(rate), int(epochs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="holds train.jsonl and validation.jsonl")
    parser.add_argument("output", type=Path)
    parser.add_argument("--ours", type=schedule, default="1e-3:2", metavar="RATE:EPOCHS", help="for all other losses")
    parser.add_argument(
        "--paper",
        type=schedule,
        nargs="+",
        default=[(1e-4, 2), (1e-4, 8), (3e-4, 2), (3e-4, 4), (1e-3, 2)],
        metavar="RATE:EPOCHS",
        help="those to try for the paper's loss",
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument(
        "--repeated", nargs="+", choices=LOSSES, default=list(LOSSES), help="the others get only the first seed"
    )
    parser.add_argument("--only", nargs="+", choices=LOSSES, default=list(LOSSES), help="the losses to try")
    args, overrides = parser.parse_known_args()
    shared = {"train_data": args.folder / "train.jsonl", "eval_data": args.folder / "validation.jsonl", "data_seed": 0}

    rows = []
    for loss in args.only:
        for rate, epochs in args.paper if loss == "paper" else [args.ours]:
            name = f"{loss}, rate {rate:g}, {epochs} epochs"
            runs: list[Figures] = []
            keys = shared | LOSSES[loss] | {"learning_rate": rate, "num_train_epochs": epochs}
            flags = [*(f"--{key}={value}" for key, value in keys.items()), "--fit_calibrated=false"]
            for seed in args.seeds if loss in args.repeated else args.seeds[:1]:
                # data_seed fixes the rows' order as well as their choice, and the probes don't depend on the seed.
                seeded = [f"--seed={seed}", *(["--shuffle_dataset=true"] if runs else [])]
                with (
                    patch.object(Objective, "brier_scores", no_scores) if loss == NO_BRIER else contextlib.nullcontext()
                ):
                    runs.append(figures(args.output / f"{name}, seed {seed}", [*flags, *seeded, *overrides]))
            rows.append({"Loss": name} | summary(runs))
    print(markdown_table(list(rows[0]), [list(row.values()) for row in rows]))


if __name__ == "__main__":
    main()
