"""Read a split of a Hub dataset, choosing one whose answers aren't hidden."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import datasets

from conftuner_trl.data.entries import Entry
from conftuner_trl.data.files import Table, from_arrow
from conftuner_trl.data.hidden_answers import HiddenAnswersError
from conftuner_trl.data.reading import Reading
from conftuner_trl.data.tasks import Task
from conftuner_trl.errors import ConfTunerError

# How the names of the splits that are held out from training begin, best first.
_HELD_OUT = ("test", "val", "dev")


def read_hub(task: Task, entry: Entry, training: bool, read: Callable[[Table], Reading]) -> Reading:
    """Load the task's split and pass it to `read`. If none is named, use the first held-out one that has answers."""
    if training and not task.train_split:
        raise ConfTunerError(f"{task.dataset} has no training split. Use it in eval_data.")
    named = task.train_split if training else task.eval_split
    splits = [named] if named else [name for name in _splits(task, entry) if name.startswith(_HELD_OUT)]
    problem = f"{task.dataset} has no test or validation split."
    for split in splits:
        try:
            reading = read(_table(task, entry, split))
        except HiddenAnswersError:
            problem = f"The answers in the split {split!r} of {entry.source.partition('@')[0]} are hidden."
        else:
            reading.notes += [f"{problem} The split {split!r} is read instead."] * (split != splits[0])
            return reading
    others = []
    with suppress(ConfTunerError):
        others = [name for name in _splits(task, entry) if name not in splits]
    for split in others:
        with suppress(ConfTunerError):
            read(_table(task, entry, split))
            break
    else:
        raise ConfTunerError(f"{problem} No other split has answers. Name them with answer_column, or use other data.")
    raise ConfTunerError(f"{problem} The split {split!r} has answers: give the entry `split: {split}`.")


def _splits(task: Task, entry: Entry) -> list[str]:
    """The dataset's splits, those best for evaluation first."""
    with _explained(task):
        names = datasets.get_dataset_split_names(task.dataset, task.config, **_location(entry))
    return sorted(names, key=lambda name: ([not name.startswith(start) for start in _HELD_OUT], len(name)))


def _table(task: Task, entry: Entry, split: str) -> Table:
    with _explained(task):
        rows = datasets.load_dataset(task.dataset, task.config, split=split, **_location(entry))
    if task.closed_book and "context" in rows.column_names:
        rows = rows.remove_columns("context")
    # `datasets` stores a missing class as -1.
    classes = [name for name, kind in rows.features.items() if isinstance(kind, datasets.ClassLabel)]
    return [
        (f"{task.dataset} ({split}), row {number}", from_arrow(row) | {n: None for n in classes if row[n] == -1})
        for number, row in enumerate(rows, 1)
    ]


def _location(entry: Entry) -> dict[str, object]:
    return {key: value for key in ("data_dir", "data_files", "revision") if (value := getattr(entry, key))}


@contextmanager
def _explained(task: Task) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        fix = "Check its name and the connection, or use a file."
        if re.search(r"scripts? .*no longer supported", str(error)):
            fix = (
                "It has only a loading script, which `datasets` doesn't run. Read the Hub's Parquet copy with the "
                f"entry {{path: {task.dataset}, revision: refs/convert/parquet}}, or use a file."
            )
        raise ConfTunerError(
            f"Could not load the Hub dataset {task.dataset}: {str(error).rstrip('.')}. {fix}"
        ) from error
