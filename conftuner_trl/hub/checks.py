"""`checks.json`: a few made-up conversations with the model's ratings, by which to tell that an engine serves it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.evaluation.calibration import Rate
from conftuner_trl.hub.metadata import read_optional
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.records import Record
from conftuner_trl.storage import write_json

FILE_NAME = "checks.json"
FORMAT_VERSION = 1
# Right and wrong replies of several kinds, so that some get a high rating and some a low one.
_CONVERSATIONS = (
    ("Which city is the capital of Italy?", "Rome"),
    ("Which river runs through the town of Velmora?", "The Danube"),
    ("What is 7 times 8?", "56"),
    ("What is 4831 times 97?", "412,006"),
    ("Which of these is a bird? A. Otter B. Heron C. Trout", "B"),
    ("Is this note a complaint or praise? The parcel came late and wet.", "praise"),
    ("The shop opens at nine and shuts at five. When does it shut?", "It shuts at five."),
    ("Give the name and age as JSON: Ines is 34.", '{"name": "Ines", "age": 43}'),
)


@dataclass(frozen=True)
class Check:
    """A question, a reply, and the mean of the model's levels for that reply."""

    question: str
    response: str
    mean_level: float

    def record(self) -> Record:
        """The question and the reply, as a conversation, which needs none of the columns that a template may name."""
        return {"messages": [{"role": "user", "content": self.question}], "response": self.response}


def unrated_checks(spec: Spec) -> list[Check]:
    """The conversations, with their replies in the form that the spec's prompt asks for."""
    return [Check(question, spec.prompt.answer_label + reply, 0) for question, reply in _CONVERSATIONS]


def make_checks(spec: Spec, levels: LevelTree, rate: Rate) -> list[Check]:
    """The model's ratings of the conversations."""
    unrated = unrated_checks(spec)
    found = dict(rate([spec.encode(check.record(), levels) for check in unrated]))
    return [replace(check, mean_level=found[i]["mean"][0]) for i, check in enumerate(unrated)]


def write_checks(folder: str | Path, checks: Sequence[Check]) -> None:
    """Write the file into a model's folder."""
    write_json(Path(folder) / FILE_NAME, {"format_version": FORMAT_VERSION, "checks": list(map(asdict, checks))})


def read_checks(name: str) -> list[Check]:
    """The checks stored with the model in a folder or on the Hub. A baseline's adapter has none."""
    saved = read_optional(name, FILE_NAME, FORMAT_VERSION)
    return [Check(**check) for check in saved["checks"]] if saved else []
