"""One self-contained page that says whether a confidence is fit to ship."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.comparison import chance_ece, compare
from conftuner_trl.evaluation.figures import method_chart, risk_chart
from conftuner_trl.evaluation.formatting import figure, set_title
from conftuner_trl.evaluation.scores import Metrics, columns, complete, score
from conftuner_trl.evaluation.verdict import findings, in_plain_words, verdict
from conftuner_trl.records import Record, accepted
from conftuner_trl.storage import write_text
from conftuner_trl.wings import find

_MISTAKES, _GRADED_EXAMPLES = 15, 5
_MOST_GROUPS = 30
_OWN_KEYS = {
    "id",
    "question",
    "response",
    "answer",
    "confidence",
    "correct",
    "context",
    "logprob",
    "mean_logprob",
    "least_logprob",
    "calibrated",
    "cue_added",
    "row_group",
    "task_seen",
    "scored_by",
    "rated_by",
    "volunteered",
    "hit_token_limit",
    "graded_answer",
    "answer_unclear",
}


_PARTS = {
    "": ("", "replies"),
    "_fields": ("field by field", "fields"),
    "_sentences": ("sentence by sentence", "sentences"),
}


def write_report(
    path: str | Path,
    sets: dict[str, dict[str, list[Record]]],
    by: Sequence[str] = (),
    about: str = "",
    findings: Iterable[str] = (),
) -> None:
    """Write the HTML report on `sets`, records by evaluation set and scorer. `about` names the model and labels.

    The scorer judged is a verifier's `calibrated`, or else `tuned`, or else the first. The results are broken down by
    the columns `by`, or else by every column that has few distinct values. Any `findings` are shown first.
    """
    templates = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    templates.filters |= {"figure": figure, "accepted": accepted}
    sections = [
        _section(title, methods, by or (["field"] if unit == "fields" else ()), unit)
        for title, methods, unit in _by_section(sets)
    ]
    records = (record for methods in sets.values() for own in methods.values() for record in own)
    has_sentences = any(isinstance(record.get("sentences"), list) for record in records)
    marking = find("traffic.verifier.sentences", "A verifier's report") if has_sentences else None
    page = templates.get_template("report.html")
    write_text(path, page.render(sections=sections, about=about, findings=findings, marking=marking))


def verdicts(sets: dict[str, dict[str, list[Record]]]) -> dict[str, str]:
    """The report's verdict on each set's whole replies."""
    return {
        name: _judge(methods)["headline"]
        for name, every_method in sets.items()
        for _, methods, unit in _by_section({name: every_method})
        if unit == "replies"
    }


def _by_section(sets: dict[str, dict[str, list[Record]]]) -> Iterator[tuple[str, dict[str, list[Record]], str]]:
    """Each section's title, records by scorer, and unit. The scorers that rate parts get a section of their own."""
    for name, methods in sets.items():
        suffixes = {key: max(filter(key.endswith, _PARTS), key=len) for key in methods}
        for suffix, (title, unit) in _PARTS.items():
            if own := {key.removesuffix(suffix): rows for key, rows in methods.items() if suffixes[key] == suffix}:
                heading = set_title(name, {key: score(rows[:1]) for key, rows in own.items()})
                yield ", ".join(filter(None, [heading, title])), own, unit


def _judge(methods: dict[str, list[Record]]) -> dict[str, Any]:
    deployed = ["calibrated", "tuned"] if "overlap" in methods else ["tuned"]
    judged = next(method for method in (*deployed, *methods) if method in methods)
    records = methods[judged]
    if "constant" not in methods:
        accuracy = score(records)["accuracy"]
        methods = methods | {"constant": [record | {"confidence": accuracy} for record in records]}
    metrics = {method: score(rows) for method, rows in methods.items()}
    comparisons = {m: compare(records, rows) for m, rows in methods.items() if m not in (judged, f"{judged}_cued")}
    fit, headline = verdict(metrics[judged], {"constant": {}} | comparisons, chance_ece(records))
    return {"judged": judged, "fit": fit, "headline": headline, "metrics": metrics, "comparisons": comparisons}


def _section(name: str, methods: dict[str, list[Record]], by: Sequence[str], unit: str) -> dict[str, Any]:
    found = _judge(methods)
    judged, metrics, comparisons = found["judged"], found["metrics"], found["comparisons"]
    records = methods[judged]
    pairs = {method: complete(*columns(rows)) for method, rows in methods.items()}
    pairs = {method: pair for method, pair in pairs.items() if len(pair[0]) and method != "constant"}
    wrong = [record for record in records if record["correct"] is False and record["confidence"] is not None]
    return found | {
        "name": name,
        "summary": in_plain_words(judged, complete(*columns(records)), metrics, comparisons, unit),
        "caught": sorted((r for r in wrong if r.get("sentences")), key=lambda r: r["confidence"] or 0)[
            :_GRADED_EXAMPLES
        ],
        "findings": findings(comparisons),
        "charts": {method: method_chart(*pair) for method, pair in pairs.items()},
        "risk_chart": risk_chart(pairs) if pairs else None,
        "breakdowns": {column: _breakdown(records, column) for column in by or _grouping_columns(records)},
        "graded": {kind: _some(records, correct) for kind, correct in (("right", True), ("wrong", False))},
        "mistakes": sorted(wrong, key=lambda record: -(record["confidence"] or 0))[:_MISTAKES],
    }


def _some(records: Sequence[Record], correct: bool) -> list[Record]:
    """A few replies with that grade, drawn at random, by which a reader can check the grader."""
    alike = [record for record in records if record["correct"] is correct and record.get("response")]
    return random.Random(0).sample(alike, min(_GRADED_EXAMPLES, len(alike)))


def _grouping_columns(records: Sequence[Record]) -> list[str]:
    found = []
    for column in dict.fromkeys(key for record in records for key in record if key not in _OWN_KEYS):
        values = [record.get(column) for record in records]
        simple = all(isinstance(value, str | int | None) for value in values)
        if simple and 1 < len(set(values)) <= min(_MOST_GROUPS, len(records) // 2):
            found.append(column)
    return found


def _breakdown(records: Sequence[Record], column: str) -> dict[str, Metrics]:
    keys = {key.casefold(): key for record in records for key in record}
    if column.casefold() not in keys:
        raise ConfTunerError(
            f"There is no column {column!r} to break down by. Choose from: {', '.join(keys.values())}."
        )
    groups = defaultdict(list)
    for record in records:
        value = record.get(keys[column.casefold()])
        groups["(empty)" if value in (None, "") else str(value)].append(record)
    return {value: score(rows) for value, rows in sorted(groups.items(), key=lambda item: -len(item[1]))}
