"""A set of questions together with the way that they are asked and graded."""

from collections.abc import Sequence
from dataclasses import dataclass

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.grading import Grader, grade
from conftuner_trl.grading.clarifying import ModelClarifier
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.records import Record, updated


@dataclass
class Split:
    """One training or evaluation set of a run.

    Attributes:
        name: what its results are reported under.
        source: the file, task or Hub dataset that it was read from.
        task_name: the named task that it belongs to, if any.
        records: one for each question.
        answered: whether the records came with replies.
        gradable: whether a new reply to each question could be graded.
        spec: how the questions are asked, and their replies rated.
        first_limit: the tokens that a reply is given at first. See `answer`.
        answers_per_question: how many answers to each question are trained on, the greedy one among them.
        grader: how the replies are graded.
        auto_rules: which rules that means, if it is `auto`.
        fingerprint: a digest of all that, by which a rerun notices a change.
    """

    name: str
    source: str
    task_name: str | None
    records: list[Record]
    answered: bool
    gradable: bool
    spec: Spec
    first_limit: int
    answers_per_question: int
    grader: Grader
    auto_rules: str
    fingerprint: str

    def grade(self, replies: Sequence[Record], reader: LocalModel) -> list[Record]:
        """The replies with their grades. Where a rule can't tell which answer one gave, the `reader` says."""
        return grade(replies, self.grader, self.prompt.scale, ModelClarifier(reader, self.prompt))

    @property
    def prompt(self) -> Prompt:
        """The prompt that its questions are asked under."""
        return self.spec.prompt

    @property
    def max_new_tokens(self) -> int:
        """The most tokens that a reply to it may take."""
        return self.spec.max_new_tokens

    def with_source(self, records: list[Record]) -> list[Record]:
        """The records, marked as this set's, so that the collator gives them its prompt."""
        return [updated(record, {"row_source": self.source}) for record in records]
