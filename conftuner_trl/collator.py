"""Label each row right or wrong, and mark where its confidence goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from .encoding import ChatEncoder
from .errors import ConfTunerError
from .grading import get_grader, grade
from .levels import LevelTree
from .prompts import Prompt
from .records import Record
from .replies import parse_reply
from .scale import get_scale
from .tasks.cells import read_grade, read_references


@dataclass(frozen=True)
class LabelledRow:
    """`answer_ids` is the reply up to and including the line break before its confidence."""

    prompt_ids: tuple[int, ...]
    answer_ids: tuple[int, ...]
    correct: bool

    @classmethod
    def of(cls, encoded: Record) -> "LabelledRow":
        if encoded["correct"] is None:
            raise ConfTunerError("A row has no label and could not be graded. Give it `correct`, or leave it out.")
        return cls(tuple(encoded["prompt_ids"]), tuple(encoded["answer_ids"]), encoded["correct"])


class CorrectnessCollator:
    """Batches rows of `question`, `response`, and either `correct` or `references`.

    Any confidence that a response states is dropped: the loss needs only the label.

    Args:
        tokenizer: a tokenizer with a chat template.
        prompt: the prompt that the responses were written for, and the scale.
        grader: labels rows that have no `correct`. A rule's name, or a function of (question, answer, references).
        max_length: the most tokens in a row. A longer one is refused, never cut.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt: Prompt | None = None,
        grader: str | Callable[..., bool | None] = "auto",
        max_length: int | None = 4096,
    ) -> None:
        self.prompt = prompt or Prompt()
        self.encoder = ChatEncoder(tokenizer, self.prompt.chat_template_kwargs)
        self.levels = LevelTree(self.encoder, get_scale(self.prompt.scale))
        self.max_length = max_length
        self._grade = get_grader(grader)

    def label(self, row: Record) -> bool | None:
        """The row's own label, else the grader's verdict. None if there is neither."""
        if (correct := read_grade(row.get("correct"))) is not None:
            return correct
        row = {**row, "references": read_references(row.get("references"))}
        return grade([row], self._grade, self.prompt.scale)[0]["correct"]

    def encode(self, row: Record) -> Record:
        """The row's `prompt_ids`, `answer_ids` and `correct`. A row that has them already is returned as it is."""
        if "prompt_ids" in row:
            return row
        asked = row.get("question") or row.get("messages")
        if not asked or not isinstance(row.get("response"), str) or not {"correct", "references"} & set(row):
            raise ConfTunerError(
                f"Each row needs a question, a response, and either correct or references. Got: {row!r:.200}"
            )
        prompt = self.encoder.prompt(self.prompt.messages(row))
        answer = self.encoder.body(parse_reply(row["response"], self.prompt.scale).body, row.get("response_ids"))
        self.check_length(row, len(prompt) + len(answer))
        return {"prompt_ids": prompt, "answer_ids": answer, "correct": self.label(row)}

    def check_length(self, row: Record, tokens: int) -> None:
        """Refuse a row whose prompt and answer, `tokens` long, leave no room for the confidence line."""
        tokens += len(self.levels.cue) + max(map(len, self.levels.paths))
        if self.max_length and tokens > self.max_length:
            raise ConfTunerError(
                f"The row that asks {row.get('question')!r:.60} takes {tokens} tokens with its reply, and max_length "
                f"is {self.max_length}. Raise max_length or shorten the row."
            )

    def __call__(self, rows: Sequence[Record]) -> dict[str, Any]:
        """Right-padded `input_ids` and `attention_mask` that end with the cue, and for each row `correct` and
        `confidence_position`, whose logits predict the confidence. `rows` holds the same without padding."""
        labelled = [LabelledRow.of(self.encode(row)) for row in rows]
        tokens = [torch.tensor([*row.prompt_ids, *row.answer_ids, *self.levels.cue]) for row in labelled]
        return {
            "input_ids": pad_sequence(tokens, batch_first=True, padding_value=self.encoder.tokenizer.eos_token_id),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True),
            "confidence_position": torch.tensor([len(row) - 1 for row in tokens]),
            "correct": torch.tensor([float(row.correct) for row in labelled]),
            "rows": labelled,
        }
