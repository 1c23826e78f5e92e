"""Give a table's rows the grades that a second file holds."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

from conftuner_trl.data import files
from conftuner_trl.data.cells import ScaleError, opened, read_grade, read_text
from conftuner_trl.data.columns import USUAL_NAMES, Columns, is_our_log
from conftuner_trl.data.files import SKIP_HINT, BadRow, Table, column_key, is_blank
from conftuner_trl.data.paths import MISSING, at_path, has_path, selected
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.traffic.logs.label_meaning import meaning_of

# A category's `value` is any number that its owner chose, so its name comes first.
_BY_TYPE = ("string_value", "stringvalue", "value", "score")
_LABEL_NAMES = (*USUAL_NAMES["correct"].split(), *_BY_TYPE)
# Where several rows share a label's join key, each of these columns of the label is matched to that column of the row.
_NARROWING = {
    "reply_id": "reply_id",
    "observation_id": "id",
    "span_id": "span_id",
    "run_id": "id",
    "response": "response",
}
_MESSAGE_IDS = [f"{place}{key}" for place in ("", "meta.", "feedback.") for key in ("message_id", "messageId")]
# A tracing tool keeps scores of every kind in one table, and names the kind in one of these columns.
_KIND_NAMES = ("name", "key", "score_name", "metric", "metric_name", "annotation_name")


def join_labels(
    rows: Mapping[int, tuple[str, dict[str, Any]]], source: str, columns: Columns
) -> tuple[list[dict[str, Any]], list[str], Table]:
    """Match the labels in the file `columns.labels` to the `rows`, which are keyed by their index in `source`.

    Returns each row's label (`correct`, and any `wrong_spans` or marks), notes to show, and the labels that were
    skipped as bad. A label is for one reply. A row whose labels disagree gets none.
    """
    if not (columns.labels and columns.join):
        raise ConfTunerError("--labels goes with --join, the column that both files have, such as --join trace_id.")
    ours, _, theirs = columns.join.partition("=")
    theirs = theirs or ours
    headings = {column_key(name) for name in (*_LABEL_NAMES, theirs, columns.correct_column or "correct")}
    form = files.FileFormat(headings, columns.encoding, None, columns.skip_bad_rows)
    labels = files.read_table(Path(columns.labels), form)
    labels = labels if is_our_log(labels) else files.with_strings_decoded(labels)
    if columns.only_labels:
        labels = list(compress(labels, selected(labels, columns.only_labels, columns.labels)))
    table = list(rows.values())
    # In an audit sheet, `id` is the row's --id_column, or its index if it has no id.
    if is_our_log(labels) and ours == "id" and (columns.id_column or not has_path(table, "id")):
        ids = (_cell(row, columns.id_column) if columns.id_column else number for number, (_, row) in rows.items())
        table = [(place, row | {"id": name}) for (place, row), name in zip(table, ids, strict=True)]
    names = _label_columns(labels, columns)
    for some, name, path, flag in (
        (table, source, ours, "join"),
        (labels, columns.labels, theirs, "join"),
        (labels, columns.labels, names[0], "correct_column"),
    ):
        if not has_path(some, path):
            listing = ", ".join(map(str, some[0][1]))[:300]
            raise ConfTunerError(f"{name} has no column {path!r}. Its columns are: {listing}. Name one with --{flag}.")
    cells = [next((cell for name in names if not is_blank(cell := _cell(label, name))), None) for _, label in labels]
    if all(cell is None for cell in cells):
        raise ConfTunerError(
            f"The column {names[0]!r} of {columns.labels} is empty. Fill it in, or see --correct_column."
        )
    kinds = [] if is_our_log(labels) else _kinds(labels, columns, theirs)
    read, is_volunteered, notes = meaning_of(labels, names, cells, columns, kinds)

    rows_of = defaultdict(list)
    for index, (_, row) in enumerate(table):
        rows_of[_key(row, ours)].append(index)
    rows_of.pop("", None)
    given: list[list[dict[str, Any]]] = [[] for _ in table]
    bad, orphans = [], 0
    # Rows after the last label may not have been looked at yet, and are ignored, unless `draw` numbers the sample.
    reached = max(i for i, cell in enumerate(cells) if cell is not None or _cell(labels[i][1], "draw"))
    for (place, label), cell in zip(labels[: reached + 1], cells, strict=False):
        try:
            if isinstance(label, BadRow):
                raise ConfTunerError(label.reason)
            correct, is_audit = read(cell), _is_marked(label, "audit")
            if correct is None and not is_audit:
                continue
            meant = _rows_meant(label, rows_of.get(_key(label, theirs), []), table, ours)
        except ConfTunerError as error:
            if isinstance(error, ScaleError) or not columns.skip_bad_rows:
                hint = "" if isinstance(error, ScaleError) else SKIP_HINT
                raise ConfTunerError(f"{place}: {error}. {hint}") from error
            bad.append((f"{place}: {error}.", label))
            continue
        more = {"wrong_spans": _cell(label, columns.wrong_spans_column or "wrong_spans"), "audit": is_audit}
        more["volunteered"] = (is_volunteered or _is_marked(label, "volunteered")) and not is_audit
        more |= {"draw": _cell(label, "draw"), "message_id": _rated_message(label)}
        orphans += not meant
        for index in meant:
            given[index].append({"correct": correct} | {key: value for key, value in more.items() if value})
    if not any(given):
        raise ConfTunerError(f"No label in {columns.labels} has the {ours!r} of a row in {source}. Check --join.")
    are_split = [len({label["correct"] for label in own} - {None}) > 1 for own in given]
    said = [
        f"Labels from {' and '.join(map(repr, names))} of {columns.labels}: {given.count([])} rows found no label, "
        f"{orphans} labels found no row, and the labels of {sum(are_split)} rows disagreed."
    ]
    joined = [
        {"correct": None} if is_split else max(own, key=lambda x: (x["correct"] is not None, len(x)), default={})
        for own, is_split in zip(given, are_split, strict=True)
    ]
    return joined, said + notes, bad


def add_label(record: dict[str, Any], label: dict[str, Any], left_out: Counter[str]) -> None:
    """Add to a record its label from `join_labels`. If the row's own grade contradicts that, it is left with none."""
    own, given = record.get("correct"), label.get("correct")
    if label.get("audit"):  # it outranks a thumb, or the audit would lose just the rows where the two differ
        record |= {"audit": True, "wrong_spans": None}
    elif None not in (own, given) and own != given:
        left_out["a label that disagreed with the row's own, and that one too"] += 1
        record |= {"correct": None, "wrong_spans": None}
        return
    record["correct"] = given if label else own
    record |= {key: label[key] for key in ("wrong_spans", "volunteered", "draw") if key in label}


def _rated_message(row: dict[str, Any]) -> Any:
    """The id of the message that a row or a label is about, if it names one."""
    return next((found for path in _MESSAGE_IDS if (found := at_path(row, path)) not in (MISSING, None, "")), None)


def up_to_rated_message(cell: Any, row: dict[str, Any]) -> Any:
    """The messages up to the one that the row's `message_id` names, where they have ids. Its label is for that one."""
    turns = opened(cell) if (named := _rated_message(row)) else None
    ids = [turn.get("id") for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []
    if not (ids and all(ids) and isinstance(turns, list)):
        return cell
    if named not in ids:
        raise ConfTunerError(f"the row's message_id, {named!r:.60}, is that of none of its messages")
    return turns[: ids.index(named) + 1]


def _label_columns(labels: Table, columns: Columns) -> list[str]:
    """The column that holds the grades. Only a tracing tool spreads them over several, by their type."""
    names = [columns.correct_column] if columns.correct_column else [n for n in _LABEL_NAMES if has_path(labels, n)]
    return names if names and names[0] in _BY_TYPE and not columns.correct_column else names[:1] or ["correct"]


def _rows_meant(label: dict[str, Any], indices: list[int], table: Table, key: str) -> list[int]:
    """Among the rows at `indices`, which share the label's join key, the one that it is for, and any duplicates."""
    if any("served_at" in table[i][1] for i in indices):
        indices = [i for i in indices if (_key(table[i][1], "choice") or "0") == (_key(label, "choice") or "0")]
    for theirs, ours in _NARROWING.items():
        if name := _key(label, theirs):
            named = [i for i in indices if _key(table[i][1], ours) == name]
            # A labeller may have edited the reply's text, but an id names its call or none of these.
            has_ids = theirs != "response" and (theirs == "reply_id" or all(_key(table[i][1], ours) for i in indices))
            indices = named if named or (has_ids and ours != key) else indices
    if any(table[i][1] != table[indices[0]][1] for i in indices):
        raise ConfTunerError(
            f"{len(indices)} rows have this label's {key}, and it is for one reply. Keep the calls that users saw with "
            "--only_rows, as in name=answer, or --join by each call's own id"
        )
    return indices


def _cell(row: dict[str, Any], path: str) -> Any:
    return None if (found := at_path(row, path)) is MISSING else found


def _is_marked(label: dict[str, Any], mark: str) -> bool:
    with suppress(ConfTunerError):  # it may be someone else's column of that name
        return bool(read_grade(_cell(label, mark)))
    return False


def _key(row: dict[str, Any], path: str) -> str:
    cell = _cell(row, path)
    return "" if isinstance(cell, dict | list) else read_text(cell)


def _kinds(labels: Table, columns: Columns, key: str) -> list[str]:
    """What the labels say that they score. Several kinds are refused, unless the user chose them."""
    for name in (name for name in _KIND_NAMES if name != key):
        given = (_cell(label, name) for _, label in labels)
        kinds = sorted({kind.strip() for kind in given if isinstance(kind, str)} - {""})
        if len(kinds) > 1 and not columns.only_labels:
            raise ConfTunerError(
                f"{columns.labels} has labels of several kinds: {', '.join(kinds)[:200]}. Choose one, as in "
                f"--only_labels {name}={kinds[0]}, or keep them all with --only_labels {name}=*."
            )
        if kinds:
            return kinds
    return []
