"""Load the questions that a `train_data` or `eval_data` entry names."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from conftuner_trl.data.columns import FLAGS, Columns
from conftuner_trl.data.entries import Entry
from conftuner_trl.data.files import BadRow, Table, column_key, read_table
from conftuner_trl.data.reading import Reading, read_rows
from conftuner_trl.data.tasks import TASKS, Task
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.records import Record, has_label, is_gradable, without

# Only a log has such columns. Those of the second pattern may also be in a file of quiz questions.
_OF_A_LOG = re.compile(
    r"^(?:served_at|(?:trace|span|request|observation)_?id|latency.*|usage|.*_tokens|finish_reason)$"
)
_OF_A_LOG_OR_QUIZ = re.compile(r"^(?:model|timestamp|created.*|start_time|session_id|user_id|feedback|correct)$")


@dataclass
class QuestionSet:
    """The records of one `entry` of `train_data` or `eval_data`, which is reported as `name`."""

    name: str
    entry: Entry
    task: Task
    records: list[Record]
    reading: Reading | None = None

    @property
    def source(self) -> str:
        """The set's name in errors: its file, its task or its Hub dataset."""
        return self.entry.source

    @property
    def task_name(self) -> str | None:
        """The named task that the set belongs to, if any."""
        return self.entry.known_task

    def keep_only(self, check: Callable[[Record], None]) -> None:
        """Stop at a record that `check` raises an error for, or if bad rows are skipped, set it aside."""
        assert self.reading
        kept = []
        for record in self.records:
            try:
                check(record)
                kept.append(record)
            except ConfTunerError as error:
                # A record's place in the file is found again only for the few that are bad.
                name = record["id"], record.get("question")
                index = next(i for i, r in self.reading.records.items() if (r["id"], r.get("question")) == name)
                self.reading.reject(index, f"{self.reading.table[index][0]}: {error}")
        if not kept:
            raise ConfTunerError(f"No row of {self.source} is left. The first: {next(iter(self.reading.bad.values()))}")
        self.records = kept

    @property
    def takes_replies_for_answers(self) -> bool:
        """Whether the accepted answers came from `output` or a last turn, and so may be a model's unchecked replies."""
        if not self.reading or self.task_name or self.answered:
            return False
        is_said = self.reading.columns.answer_column or self.reading.columns.replies_are_answers
        return not is_said and bool(_place_of_replies(self.reading))

    @property
    def answered(self) -> bool:
        """Whether the set is a log that already has replies."""
        return any("response" in record for record in self.records)

    @property
    def gradable(self) -> bool:
        """Whether a new reply to each question could be graded."""
        return all(map(is_gradable, self.records))


def load_questions(given: Any, training: bool, columns: Columns | None = None, labelled: bool = True) -> QuestionSet:
    """Load the set that `given` names: a source, or the mapping of an `Entry`.

    `training` chooses a task's or a Hub dataset's split. A `labelled` set must have grades or accepted answers.
    """
    entry, columns = Entry.of(given), columns or Columns()
    source = entry.source
    task_name, _, location = entry.path.partition(":")
    if task_name in TASKS:
        task = TASKS[task_name]
        columns = Columns(encoding=columns.encoding, sheet=columns.sheet, skip_bad_rows=columns.skip_bad_rows)
        if task.answer_column:
            columns.answer_column, columns.answer_separator = task.answer_column, ";"
    else:
        task, location = Task(closed_book=False), entry.path
    if task.claims_nothing and labelled:
        raise ConfTunerError(f"Replies to {source} can't be right or wrong. Give it as unlabelled_data.")
    if entry.preserve and labelled:
        raise ConfTunerError(f"{source} has `preserve`, so it is not graded and can't be evaluated on.")
    columns = entry.read_with(columns)
    read = partial(_read_questions, entry, task, columns, labelled)

    if entry.file:
        name, reading = Path(entry.file).stem, read(read_table(Path(entry.file), columns.file_format()))
    elif task.rows:
        name, reading = task_name, read([(source, row) for row in task.rows(training)])
    else:
        from conftuner_trl.data.hub import read_hub

        if location and Path(location).is_dir():  # a dataset in a folder, which `datasets` finds the splits of
            task = replace(task, dataset=location, config=None, train_split="train", eval_split=None)
        elif location:
            found = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)(?::([^@]+))?(?:@(.+))?", location)
            if not found or not ("/" in found[1] or entry.data_files or entry.data_dir):
                raise ConfTunerError(
                    f"{source!r} is not a file, a Hub dataset (org/name) or a task. The tasks are: {', '.join(TASKS)}."
                )
            task = replace(
                task, dataset=found[1], config=found[2], train_split=found[3] or "train", eval_split=found[3]
            )
        if entry.split or entry.data_files or entry.data_dir:
            task = replace(task, train_split=entry.split or "train", eval_split=entry.split or "train")
        name = Path(source).stem if entry.files() else task_name.split("/")[-1]
        reading = read_hub(replace(task, config=entry.name or task.config), entry, training, read)
    return QuestionSet(name, entry, task, _without_blank_replies(list(reading.records.values())), reading)


def _read_questions(entry: Entry, task: Task, columns: Columns, labelled: bool, table: Table) -> Reading:
    """The table as records. If it must be `labelled`, it needs either graded replies or accepted answers."""
    source = entry.source
    if entry.columns:
        table = _with_only(entry.columns, table, source)
    if task.closed_book:
        table = _with_columns(table, lambda row: [name for name in row if name != "context"])

    if not labelled:
        columns = Columns(**{name: getattr(columns, name) for name in FLAGS})
        flags = {name: value for name, value in columns.remembered().items() if name.endswith("_column")}
        unset: dict[str, Any] = dict.fromkeys([*flags, "labels", "join"])  # it may lack the labelled set's columns
        columns = replace(columns, **unset).with_remembered(flags, table)
    reading = read_rows(table, source, ["question"], columns, is_log=not labelled, needs_labels=labelled)
    is_graded_log = {"correct", "wrong_spans"}.intersection(reading.found) or columns.labels
    if labelled and not (is_graded_log and any("response" in record for record in reading.records.values())):
        has_answers = {"references", "expected"}.intersection(reading.found)
        if not has_answers and any(record.get("response") for record in reading.records.values()):
            raise ConfTunerError(
                f"{source} has replies, and no labels or accepted answers. Name a column with --correct_column or "
                "--answer_column, or a second file with --labels."
            )
        reading = read_rows(table, source, ["question", "references"], columns)
        if not entry.known_task:
            _check_answers_are_not_replies(reading)
    reading.without_unratable()
    return reading


def load_log(given: Any, columns: Columns) -> QuestionSet:
    """`load_questions` for training a verifier, which also accepts a file that has replies and no labels."""
    entry = Entry.of(given)
    own = entry.read_with(columns)
    if entry.file and not (entry.known_task or own.labels or own.answer_column or own.replies_are_answers):
        table = read_table(Path(entry.file), own.file_format())
        table = _with_only(entry.columns, table, entry.source) if entry.columns else table
        reading = read_rows(table, entry.source, ["question"], own, is_log=True, needs_labels=False)
        reading.without_unratable()
        records = list(reading.records.values())
        if any(record.get("response") for record in records) and not any(map(has_label, records)):
            return QuestionSet(Path(entry.file).stem, entry, Task(closed_book=False), records, reading)
    return load_questions(given, True, columns)


def _check_answers_are_not_replies(reading: Reading) -> None:
    """Refuse an unlabelled log whose replies would be taken for the accepted answers."""
    if reading.columns.answer_column or reading.columns.replies_are_answers:
        return
    place = _place_of_replies(reading)
    names = {name for _, row in reading.table for name in row}
    is_named_answer = column_key((reading.found.get("references") or [""])[0]) == "answer"
    # A file with a column named `answer` is likely a quiz, so there a `model` or a `timestamp` is not sign enough.
    patterns = [_OF_A_LOG] if is_named_answer else [_OF_A_LOG, _OF_A_LOG_OR_QUIZ]
    signs = [name for name in names if any(pattern.match(column_key(name)) for pattern in patterns)]
    if (place or is_named_answer) and signs:
        raise unlabelled_log(reading, f"It has a column {signs[0]!r}, as a log does")


def _place_of_replies(reading: Reading) -> str | None:
    """The column or the "last turn" that gave the accepted answers, if a log would have its replies there."""
    if not (column := next(iter(reading.found.get("references") or reading.found.get("expected") or ()), None)):
        return "last turn" if all(map(is_gradable, reading.records.values())) else None
    is_reply = column_key(column) == "output" and "instruction" not in map(column_key, reading.table[0][1])
    return column if is_reply else None


def unlabelled_log(reading: Reading, cause: str) -> ConfTunerError:
    """The error for a file whose replies have no labels, and may not be right."""
    return ConfTunerError(
        f"{reading.source} has replies and no labels. {cause}. Name the labels with --correct_column or --labels, or "
        "if every reply is right, add --replies_are_answers."
    )


def _without_blank_replies(records: list[Record]) -> list[Record]:
    """The records without `response` if no row has a reply, so that the set is answered like any other."""
    is_log = any(record.get("response") is not None for record in records)
    return records if is_log else [without(record, "response") for record in records]


def _with_only(columns: Sequence[str], table: Table, source: str) -> Table:
    if missing := [name for name in columns if not any(name in row for _, row in table)]:
        raise ConfTunerError(f"`columns` has {missing[0]!r}, which {source} lacks.")
    return _with_columns(table, lambda row: [name for name in columns if name in row])


def _with_columns(table: Table, kept: Callable[[dict[str, Any]], list[str]]) -> Table:
    return [(place, row if isinstance(row, BadRow) else {n: row[n] for n in kept(row)}) for place, row in table]


def name_apart(sets: Sequence[QuestionSet]) -> None:
    """Make the sets' names unique, by adding a workbook's sheet, a file's folder or a Hub dataset's full address."""
    uses = Counter(questions.entry.file for questions in sets)
    for questions in sets:
        if (file := questions.entry.file) and uses[file] > 1 and questions.reading and questions.reading.columns.sheet:
            questions.name += f"-{questions.reading.columns.sheet}"
    counts = Counter(questions.name for questions in sets)
    for questions in sets:
        if counts[questions.name] > 1 and (files := questions.entry.files()):
            questions.name = f"{Path(files[0]).absolute().parent.name}/{questions.name}"
        elif counts[questions.name] > 1:
            questions.name = questions.source.replace(":", "/")
    for name, count in Counter(questions.name for questions in sets).items():
        if count > 1:
            raise ConfTunerError(f"Two entries of eval_data would both be reported as {name!r}. Rename or drop one.")
