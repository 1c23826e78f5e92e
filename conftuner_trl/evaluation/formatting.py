"""Metrics as text: single figures, and Markdown tables that also read well in a terminal."""

import re
from collections.abc import Sequence

from conftuner_trl.evaluation.scores import Metrics


def figure(value: float | None) -> str:
    """A count as it is, any other number to three decimals, and a dash for None."""
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.3f}"


def set_title(name: str, methods: dict[str, Metrics]) -> str:
    """A set's name, with the form that its questions were put in if that isn't their own, and whether it was seen."""
    metrics = next(iter(methods.values()))
    form, seen = metrics.get("asked_as"), {True: "a seen task", False: "an unseen task"}.get(metrics.get("seen"))  # type: ignore[arg-type]
    return ", ".join(filter(None, [name, form and f"in its {form} form", seen]))


def metrics_table(methods: dict[str, Metrics]) -> str:
    """A Markdown table of the main metrics, with one row for each scorer."""
    keys = {"n": "n", "accuracy": "accuracy", "ECE": "ece", "AUROC": "auroc", "Brier": "brier", "levels": "levels"}
    keys |= {"unparsed": "unparsed_share", "cue added": "cue_added_share", "ungraded": "ungraded"}
    if any("auroc_within_writer" in metrics for metrics in methods.values()):
        keys["AUROC within a writer"] = "auroc_within_writer"
    rows = [[name, *(figure(metrics.get(key)) for key in keys.values())] for name, metrics in methods.items()]
    return markdown_table(["method", *keys], rows)


def summary_table(rows: dict[str, Metrics]) -> str:
    """A Markdown table with a line for each named row, and a column for each of its keys."""
    heading = [key.replace("_", " ") for key in next(iter(rows.values()))]
    return markdown_table(["", *heading], [[name, *map(figure, row.values())] for name, row in rows.items()])


def markdown_table(heading: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    """A Markdown table with its cells escaped, and aligned so that it also reads well in a terminal."""
    rows = [[re.sub(r"([\\|<\[`*])", r"\\\1", " ".join(cell.split())) for cell in row] for row in (heading, *body)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
