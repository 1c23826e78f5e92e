"""Give a table's rows the grades that a second file holds."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from conftuner_trl.data.cells import ScaleError, read_grade, read_text
from conftuner_trl.data.columns import USUAL_NAMES, Columns, has_path
from conftuner_trl.data.files import SKIP_HINT, BadRow, FileFormat, Table, column_key, is_blank, read_table
from conftuner_trl.data.paths import MISSING, at_path
from conftuner_trl.errors import ConfTunerError

# A category's `value` is any number that its owner chose, so its name comes first.
_LABEL_NAMES = (*USUAL_NAMES["correct"].split(), "string_value", "stringvalue", "value", "score")
# A tracing tool keeps scores of every kind in one table, and names the kind in one of these columns.
_KIND_NAMES = ("name", "key", "score_name", "metric", "annotation_name")


def selected(table: Table, condition: str | None, source: str) -> list[bool]:
    """For each row, whether it meets the condition `COLUMN=VALUE`. A row that could not be parsed might."""
    if not condition or condition.endswith("=*"):
        return [True] * len(table)
    path, equals, wanted = condition.partition("=")
    kept = [
        isinstance(row, BadRow) or str(at_path(row, path)).strip().casefold() == wanted.casefold() for _, row in table
    ]
    if not equals or not any(kept):
        raise ConfTunerError(f"No row of {source} has {condition}. Write the condition as COLUMN=VALUE.")
    return kept


def join_labels(table: Table, source: str, columns: Columns) -> tuple[list[dict[str, Any]], list[str], Table]:
    """For each row, the `correct` and any `wrong_spans` that its labels give. Then what to say, and any bad labels.

    A row whose labels disagree gets none.
    """
    if not (columns.labels and columns.join):
        raise ConfTunerError("--labels goes with --join, the column that both files have, such as --join trace_id.")
    ours, _, theirs = columns.join.partition("=")
    theirs = theirs or ours
    headings = {column_key(name) for name in (*_LABEL_NAMES, theirs, columns.correct_column or "correct")}
    labels = read_table(Path(columns.labels), FileFormat(headings, columns.encoding, None, columns.skip_bad_rows))
    labels = [
        row for row, kept in zip(labels, selected(labels, columns.only_labels, columns.labels), strict=True) if kept
    ]
    names = [columns.correct_column] if columns.correct_column else [n for n in _LABEL_NAMES if has_path(labels, n)]
    column = names[0] if names else "correct"
    for rows, name, path, flag in (
        (table, source, ours, "join"),
        (labels, columns.labels, theirs, "join"),
        (labels, columns.labels, column, "correct_column"),
    ):
        if not has_path(rows, path):
            listing = ", ".join(map(str, rows[0][1]))[:300]
            raise ConfTunerError(f"{name} has no column {path!r}. Its columns are: {listing}. Name one with --{flag}.")
    kind = _one_kind(labels, columns, theirs)

    by_key, bad, read = defaultdict(list), [], {}
    for place, label in labels:
        try:
            if isinstance(label, BadRow):
                raise ConfTunerError(label.reason)
            column = next((name for name in names if not is_blank(_cell(label, name))), names[0])
            if (correct := read_grade(_cell(label, column), columns.correct_from)) is not None:
                read[place] = column, _cell(label, column)
                more = {"wrong_spans": _cell(label, columns.wrong_spans_column or "wrong_spans")}
                more["audit"] = str(_cell(label, "audit")).lower() == "true"
                by_key[read_text(_cell(label, theirs))].append(
                    {"correct": correct} | {k: v for k, v in more.items() if v}
                )
        except ConfTunerError as error:
            if isinstance(error, ScaleError) or not columns.skip_bad_rows:
                hint = "" if isinstance(error, ScaleError) else SKIP_HINT
                raise ConfTunerError(f"{place}: {error}. {hint}") from error
            bad.append((f"{place}: {error}.", label))
    keys = [_key(row, ours) for _, row in table]
    rows_of = Counter(filter(None, keys))
    split = {key for key, given in by_key.items() if len({label["correct"] for label in given}) > 1}
    orphans = sum(len(given) for key, given in by_key.items() if key not in rows_of)
    if not by_key:
        raise ConfTunerError(
            f"The column {names[0]!r} of {columns.labels} is empty. Fill it in, or see --correct_column."
        )
    if not rows_of.keys() & by_key.keys():
        raise ConfTunerError(f"No label in {columns.labels} has the {ours!r} of a row in {source}. Check --join.")
    said = [
        f"Labels from {' and '.join(dict.fromkeys(repr(name) for name, _ in read.values()))} of {columns.labels}: "
        f"{sum(not key or key not in by_key for key in keys)} rows "
        f"found no label, {orphans} labels found no row, "
        f"and the labels of {sum(rows_of[key] for key in split)} rows disagreed."
    ]
    said += [f"They score {kind!r}, and a high score is taken to mean that the reply is right."] if kind else []
    said += zero_warning([cell for _, cell in read.values()], columns)
    if shared := sum(rows_of[key] > 1 for key in by_key):
        said.append(f"Warning: {shared} labels each went to several rows. To keep one of each, see --only_rows.")
    joined = [
        {} if not key or key not in by_key else {"correct": None} if key in split else max(by_key[key], key=len)
        for key in keys
    ]
    return joined, said, bad


def _cell(row: dict[str, Any], path: str) -> Any:
    return None if (found := at_path(row, path)) is MISSING else found


def _key(row: dict[str, Any], path: str) -> str:
    cell = _cell(row, path)
    return "" if isinstance(cell, dict | list) else read_text(cell)


def zero_warning(grades: list[Any], columns: Columns) -> list[str]:
    """What to say of a column in which 0 may mean that nobody voted."""
    is_unclear = columns.correct_from is None and {"-1", "0"} <= {str(grade).removesuffix(".0") for grade in grades}
    return ["Warning: the labels have both -1 and 0, and both count as wrong. If 0 is no vote, empty it."] * is_unclear


def _one_kind(labels: Table, columns: Columns, key: str) -> str | None:
    """What the labels say that they score, unless the user chose it. Several kinds are refused."""
    found = None
    for name in () if columns.only_labels else (name for name in _KIND_NAMES if name != key):
        given = (_cell(label, name) for _, label in labels)
        kinds = sorted({kind.strip() for kind in given if isinstance(kind, str)} - {""})
        if len(kinds) > 1:
            raise ConfTunerError(
                f"{columns.labels} has labels of several kinds: {', '.join(kinds)[:200]}. Choose one, as in "
                f"--only_labels {name}={kinds[0]}, or keep them all with --only_labels {name}=*."
            )
        found = found or next(iter(kinds), None)
    return found
