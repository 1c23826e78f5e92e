"""Label each row right or wrong, and mark where its confidence goes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence

from conftuner_trl.data.cells import read_grade, read_references
from conftuner_trl.data.conversations import read_messages, take_reply
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.grading import get_grader, grade
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.rows import LabelledRow, check_length, encode_row
from conftuner_trl.prompting.scales import get_scale
from conftuner_trl.records import Record, updated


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
        self.encoder = ChatEncoder.for_prompt(tokenizer, self.prompt)
        self.levels = LevelTree(self.encoder, get_scale(self.prompt.scale))
        self.max_length = max_length
        self._grade = get_grader(grader)

    def label(self, row: Mapping[str, Any]) -> bool | None:
        """The row's own label, else the grader's verdict. None if there is neither."""
        return self._graded(row)["correct"]

    def _graded(self, row: Mapping[str, Any]) -> Record:
        if (correct := read_grade(row.get("correct"))) is not None:
            return updated(row, {"correct": correct})
        record = updated(row, {"references": read_references(row.get("references")), "correct": None})
        return grade([record], self._grade, self.prompt.scale)[0]

    def encode(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The row's `prompt_ids`, `answer_ids`, `correct` and `fields`. A row that has them is returned as it is."""
        if "prompt_ids" in row:
            return dict(row)
        if row.get("messages") and row["messages"][-1]["role"] == "assistant" and row.get("response") is None:
            take_reply(row := {**row, "messages": read_messages(row["messages"])}, is_log=True)
        asked, can_be_graded = (
            row.get("question") or row.get("messages"),
            {"correct", "references", "expected"} & set(row),
        )
        if not asked or not isinstance(row.get("response"), str) or not can_be_graded:
            raise ConfTunerError(
                f"Each row needs a question, a response, and either correct or references. Got: {row!r:.200}"
            )
        record = self._graded(row)
        with_fields = self.prompt.is_own and "fields" in record
        encoded = encode_row(record, self.prompt, self.encoder, self.levels, with_fields)
        self.check_length(row, len(encoded.prompt_ids) + len(encoded.answer_ids))
        return {
            "prompt_ids": list(encoded.prompt_ids),
            "answer_ids": list(encoded.answer_ids),
            "correct": encoded.correct,
            "fields": [asdict(field) for field in encoded.fields],
            "group": encoded.group,
        }

    def encode_all(self, rows: Sequence[Mapping[str, Any]], processes: int | None = None) -> list[dict[str, Any]]:
        """Encode the rows, in that many `processes` if given."""
        if not processes or not rows:
            return [self.encode(row) for row in rows]
        # Mapping over indices lets the rows have columns that Arrow couldn't hold.
        indices = Dataset.from_dict({"index": range(len(rows))})
        options = {"input_columns": "index", "remove_columns": "index", "new_fingerprint": "encoded"}
        return indices.map(lambda index: self.encode(rows[index]), num_proc=processes, **options).to_list()

    def check_length(self, row: Mapping[str, Any], tokens: int) -> None:
        """Refuse a row whose prompt and answer, `tokens` long, leave no room for the confidence line."""
        check_length(row, tokens, self.levels, self.max_length)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Batch the rows.

        Returns:
            `input_ids` and `attention_mask`: [batch, tokens], padded on the right. Each row ends with the cue.
            `answer_position`: [batch], where each reply starts.
            `confidence_position`: [batch], the cue's last token, whose logits predict the confidence.
            `correct`: [batch], 1 for a right answer and 0 for a wrong one. NaN for an unlabelled row.
            `rows`: the same rows without padding, with any fields of each.
        """
        labelled = [LabelledRow.of(self.encode(row)) for row in rows]
        if any(row.correct is None and "prompt_ids" not in given for row, given in zip(labelled, rows, strict=True)):
            raise ConfTunerError("A row has no label and could not be graded. Give it `correct`, or leave it out.")
        tokens = [torch.tensor([*row.prompt_ids, *row.answer_ids, *self.levels.cue]) for row in labelled]
        return {
            "input_ids": pad_sequence(tokens, batch_first=True, padding_value=self.encoder.tokenizer.eos_token_id),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True),
            "answer_position": torch.tensor([len(row.prompt_ids) for row in labelled]),
            "confidence_position": torch.tensor([len(row) - 1 for row in tokens]),
            "correct": torch.tensor([row.labels()[0] for row in labelled]),
            "rows": labelled,
        }

    def unpad(self, batch: Mapping[str, Any]) -> list[LabelledRow]:
        """The rows that a batch's tensors hold, for a forward pass that packs them."""
        columns = (batch[key].tolist() for key in ("input_ids", "answer_position", "confidence_position"))
        return [
            replace(
                row, prompt_ids=tuple(tokens[:start]), answer_ids=tuple(tokens[start : end + 1 - len(self.levels.cue)])
            )
            for row, tokens, start, end in zip(batch["rows"], *columns, strict=True)
        ]
