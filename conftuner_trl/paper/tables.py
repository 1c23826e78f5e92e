"""Turn finished runs into the paper's tables."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.formatting import figure, markdown_table
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.outputs import writing
from conftuner_trl.paper.published import DATASETS, PUBLISHED
from conftuner_trl.storage import read_json, write_json, write_text

Row = dict[str, Any]
# For each form of confidence: the table's title, and the metrics that the paper reports for it.
_FORMS = {
    "numbers": ("Stated numbers", ("ece", "auroc")),
    "words": ("High, medium or low", ("auroc",)),
    "implicit": ("Implicit, rated by a judge", ("ece", "auroc")),
    "black_box": ("Rating another model's answers", ("ece", "auroc")),
}
_ASKING = ("confidence_scale", "system_prompt", "examples", "load_in_4bit", "answerer_model", "judge_model", "grader")
_ANSWERS = "Accuracy, and the answers that the figures above leave out for want of a confidence or a grade."
_KEPT = ("n", "unparsed", "ungraded", "accuracy", "ece", "auroc")


def write_tables(runs: Sequence[str], output: Path) -> str:
    """Write `output` as .md and .json, and return the Markdown."""
    if not output.name or output.name == "..":
        raise ConfTunerError(f"{output} is a folder. Give the name of a file to write.")
    tables = collect(runs)
    parts = []
    for form, (title, metrics) in _FORMS.items():
        rows = [row for row in tables["results"] if row["form"] == form]
        if rows:
            parts += [f"## {title}: {metric.upper()}\n\n{_results(rows, metric)}" for metric in metrics]
            parts.append(f"## {title}: answers\n\n{_ANSWERS}\n\n{_answers(rows)}")
    if costs := tables["costs"]:
        body = [[value if isinstance(value, str) else figure(value) for value in row.values()] for row in costs]
        parts.append("## Time and samples\n\n" + markdown_table([key.replace("_", " ") for key in costs[0]], body))
    text = "\n\n".join(parts) + "\n"
    stem = output.with_suffix("") if output.suffix in (".md", ".json") else output
    with writing("tables", [f"{stem}.json", f"{stem}.md"]):
        write_json(f"{stem}.json", tables)
        write_text(f"{stem}.md", text)
    return text


def collect(runs: Sequence[str]) -> dict[str, list[Row]]:
    """One row of results for each model, form and adapter: an evaluation of a run adds its datasets to that run's."""
    results: dict[tuple[str, ...], Row] = {}
    costs: dict[Path, Row] = {}
    for run in runs:
        manifest = RunFolder(run).read()
        if not manifest or not Path(run, "metrics.json").exists():
            raise ConfTunerError(f"{run} is not a finished run. Give the output_dir of each run or evaluation.")
        settings = manifest["resolved_recipe"]
        model, method = Path(settings["model_name_or_path"]).name, manifest["method"]["name"]
        form, origin = _form(settings), Path(settings.get("adapter") or run).resolve()
        # A base model's row is shared only by runs that asked, and graded, in the same way.
        asked = str([settings.get(key) for key in _ASKING])
        for name in (method,) if settings.get("rated_parts") else ("base", method):
            published = PUBLISHED.get(model, {}).get(name, {}) if form == "numbers" else {}
            row = results.setdefault(
                (model, form, name, asked, "" if name == "base" else str(origin)),
                {"model": model, "form": form, "method": name, "run": origin.name, "datasets": {}},
            )
            row["published"] = published
            _add_datasets(row["datasets"], Path(run), manifest.get("tasks", {}), name)
        if trained := RunFolder(str(origin)).read():
            costs[origin] = {"model": model, "method": method, "run": origin.name} | _cost(trained)
    return {
        "results": sorted(results.values(), key=lambda row: (row["model"], row["method"] != "base")),
        "costs": list(costs.values()),
    }


def _add_datasets(datasets: Row, folder: Path, tasks: dict[str, str | None], method: str) -> None:
    """Add a run's metrics to `datasets`, each set under its task's name unless the run has two of that task."""
    for name, methods in read_json(folder / "metrics.json").items():
        task = tasks.get(name)
        dataset = task if task and [*tasks.values()].count(task) == 1 else name
        if form := next(iter(methods.values())).get("asked_as"):  # the paper's figures are for another form
            dataset = f"{dataset} ({form})"
        # A method that trains an adapter is reported as `tuned`.
        found = {metric: (methods.get(method) or methods["tuned"]).get(metric) for metric in _KEPT}
        if datasets.setdefault(dataset, found) != found:  # another sample, or another file of that name
            datasets[f"{dataset} ({folder.name})"] = found


def _form(settings: dict[str, Any]) -> str:
    if settings.get("black_box") or settings.get("rated_parts") or settings.get("implicit_confidence"):
        return "implicit" if settings.get("implicit_confidence") else "black_box"
    return "words" if settings["confidence_scale"] == "words" else "numbers"


def _cost(manifest: dict[str, Any]) -> Row:
    training = manifest.get("training", {})
    return {
        "training_seconds": round(training["seconds"]) if training else None,
        "training_questions": training.get("questions", 0),
    } | {key: manifest["method"][key] for key in ("training_samples_each", "replies_per_question")}


def _datasets(rows: Sequence[Row]) -> list[str]:
    found = dict.fromkeys(name for row in rows for name in row["datasets"])
    return [*(name for name in DATASETS if name in found), *(name for name in found if name not in DATASETS)]


def _answers(rows: Sequence[Row]) -> str:
    def cell(found: Row | None) -> str:
        if not found:
            return "-"
        lacking = [f"{found[key]} {key}" for key in ("unparsed", "ungraded") if found[key]]
        return ", ".join([f"{figure(found['accuracy'])} of {found['n']}", *lacking])

    datasets = _datasets(rows)
    body = [
        [row["model"], row["method"], row["run"], *(cell(row["datasets"].get(d)) for d in datasets)] for row in rows
    ]
    return markdown_table(["model", "method", "run", *datasets], body)


def _results(rows: Sequence[Row], metric: str) -> str:
    datasets, body, notes = _datasets(rows), [], set()
    for row in rows:
        values = {name: row["datasets"].get(name, {}).get(metric) for name in datasets}
        values["mean"] = None if None in values.values() else fmean(values.values())
        # The published mean is over the paper's five datasets, so it stands only beside a mean of those.
        published = {name: pair for name, pair in row["published"].items() if name != "mean" or datasets == [*DATASETS]}
        cells = {name: figure(value) for name, value in values.items()}
        for name in set(cells) & set(published):
            cells[name] += f" ({figure(published[name][metric == 'auroc'])})"
            notes.add("\n\nThe paper's figures are in brackets.")
        body.append([row["model"], row["method"], row["run"], *cells.values()])
    return markdown_table(["model", "method", "run", *datasets, "mean"], body) + "".join(notes)
