"""One entry of `train_data` or `eval_data`: a source alone, or a mapping that gives it settings of its own."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from glob import glob
from pathlib import Path
from typing import Any

from conftuner_trl.data.columns import FLAGS, Columns
from conftuner_trl.data.files import READERS
from conftuner_trl.data.tasks import TASKS
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.options import nested

_COUNTS = ("max_samples", "max_new_tokens", "answers_per_question")
_SPLIT_WORD = re.compile(
    r"(?<![^\W_])(?:train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev|eval|held.?out)(?![^\W_])", re.I
)


@dataclass(frozen=True)
class Entry:
    """One dataset of a mixture, with its own settings. The first seven keys are those of TRL's `DatasetConfig`.

    Attributes:
        path: a file, a task name, `task:file`, or a Hub dataset as `org/name[:config][@split]`.
        name: a Hub dataset's config.
        data_dir: a folder of that dataset.
        data_files: its files.
        split: its split.
        columns: the only columns to read.
        fraction: its share of the mixture, which the largest sets are cut to.
        revision: a Hub dataset's branch, tag or commit.
        task: what its rows' task is called. An evaluation set is *seen* if a training set has the same.
        weight: how much each of its labels counts in the loss.
        max_samples: how many of its rows to use, in place of the run's cap.
        grader: its grader, in place of the run's.
        max_new_tokens: its longest reply, in place of the run's.
        answers_per_question: how many answers to each of its questions are trained on, in place of the run's.
        preserve: whether its rows are ungraded conversations, on which the model is held to the starting one.
        flags: its column flags, in place of the run's.
    """

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: Any = None
    split: str | None = None
    columns: list[str] | None = None
    fraction: float | None = None
    revision: str | None = None
    task: str | None = None
    weight: float = 1.0
    max_samples: int | None = None
    grader: str | None = None
    max_new_tokens: int | None = None
    answers_per_question: int | None = None
    preserve: bool = False
    flags: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Any) -> "Entry":
        """The entry for a recipe's value: a `path` alone, or a mapping of keys, which may be JSON text."""
        if not isinstance(given, dict) and not str(given).startswith("{"):
            return cls(str(given))
        keys = dict(given if isinstance(given, dict) else nested("An entry of the data", given, dict))
        if isinstance(keys.get("columns"), dict):  # such as {question: prompt}
            keys |= {f"{key}_column": column for key, column in keys.pop("columns").items()}
        own = {key.name for key in fields(cls)} - {"flags"}
        if unknown := [key for key in keys if key not in {*own, *FLAGS}]:
            close = get_close_matches(str(unknown[0]), {*own, *FLAGS}, 1)
            fix = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(sorted(own))} and the column flags."
            raise ConfTunerError(f"An entry of the data has the unknown key {unknown[0]!r}. {fix}")
        if not isinstance(keys.get("path"), str):
            raise ConfTunerError(f"The entry {keys} has no `path`. Give a file, a task name or a Hub dataset.")
        given_keys = {key: _typed(key, value) for key, value in keys.items() if value is not None}
        flags = {key: value for key, value in given_keys.items() if key in FLAGS}
        return cls(**{key: value for key, value in given_keys.items() if key in own}, flags=flags)

    def __post_init__(self) -> None:
        if not isinstance(cut := self.flags.get("correct_from", 0), int | float):
            raise ConfTunerError(f"correct_from of {self.path} is {cut!r}. Give a number, such as 4.")
        if not isinstance(self.preserve, bool):
            raise ConfTunerError(f"preserve of {self.path} is {self.preserve!r}. It must be true or false.")
        for key in ("weight", "fraction", *_COUNTS):
            value, is_count = getattr(self, key), key in _COUNTS
            if value is not None and not (type(value) in (int, int if is_count else float) and 0 < value < 1e12):
                wanted = "a whole number" if is_count else "a number"
                raise ConfTunerError(f"{key} of {self.path} is {value!r}. It must be {wanted} above 0.")
        if self.file and (self.name or self.split or self.data_dir or self.data_files or self.revision):
            raise ConfTunerError(
                f"{self.path} is a file, so it has no name, split, revision or data_files. Did you mean `task`?"
            )

    @property
    def known_task(self) -> str | None:
        """The built-in task that `path` names, if any."""
        name = self.path.partition(":")[0]
        return name if name in TASKS else None

    @property
    def file(self) -> str | None:
        """The file that it names, alone or after a task, if it names one."""
        if self.known_task:
            return self.path.partition(":")[2] or None
        path = Path(self.path)
        return self.path if (path.exists() and not path.is_dir()) or path.suffix.lower() in {*READERS, ".xls"} else None

    def files(self) -> list[str]:
        """Its `file`, or else its folder and those of its `data_files` that are on this machine."""
        listed = list(self.data_files.values()) if isinstance(self.data_files, dict) else [self.data_files]
        names = [name for some in listed for name in (some if isinstance(some, list) else [some]) if name]
        found = [file for name in names for file in ([name] if Path(name).is_file() else sorted(glob(name)))]
        folders = [name for name in (self.path, self.data_dir) if name and not self.known_task and Path(name).is_dir()]
        return [self.file] if self.file else found + folders

    @property
    def source(self) -> str:
        """Its name in errors and in the log."""
        if files := not self.file and self.files():
            return files[0]
        return self.path + (f":{self.name}" if self.name else "") + (f"@{self.split}" if self.split else "")

    @property
    def task_name(self) -> str:
        """Its `task`, or else its name less any split: `facts` for both facts_train.jsonl and facts/train.jsonl."""
        if name := self.task or self.known_task:
            return str(name)
        if not self.files():
            return self.source.partition("@")[0].rpartition("/")[2]
        path = Path(self.files()[0]).absolute()
        return _SPLIT_WORD.sub("", path.stem).strip("_-. ") or path.parent.name

    def read_with(self, columns: Columns) -> Columns:
        """The run's column flags, with its own in their place."""
        return replace(columns, **self.flags) if self.flags else columns


def _typed(key: str, value: Any) -> Any:
    """The value as its key takes it. YAML reads `1e3` as text, and the name of a sheet such as `2024` as a number."""
    if key not in ("weight", "fraction", "correct_from", *_COUNTS):
        is_text = type(value) in (int, float) and key not in ("skip_bad_rows", "replies_are_answers")
        return str(value) if is_text else value
    with suppress(ValueError):
        value = float(value) if isinstance(value, str) else value
    return int(value) if key in _COUNTS and isinstance(value, float) and value.is_integer() else value
