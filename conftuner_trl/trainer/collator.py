"""Label each row right or wrong, and mark where its confidence goes."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from datasets import Dataset

from conftuner_trl.adapters.variants import variant_of
from conftuner_trl.data.cells import read_grade, read_references
from conftuner_trl.data.objects import as_replies
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.grading import get_grader, grade
from conftuner_trl.grading.rules import AnswerKey, RuleGrader
from conftuner_trl.groups import with_groups
from conftuner_trl.prompting.encoding import ChatEncoder, end_of_turn
from conftuner_trl.prompting.prompts import OwnPrompt, Prompt
from conftuner_trl.records import Record, updated
from conftuner_trl.rows.batch import pad_rows
from conftuner_trl.rows.lengths import check_length
from conftuner_trl.rows.origins import Origin, with_origin
from conftuner_trl.rows.row import LabelledRow


class CorrectnessCollator:
    """Batches rows that have a reply, and a label or what to grade it by. Their columns are read as a file's are.

    Any confidence that a response states is dropped: the loss needs only the label. A subclass may override `label`,
    `encode` or `__call__`, and the trainer uses what they return.

    Args:
        tokenizer: a tokenizer with a chat template. Its `eos_token` is set to the one that closes the template's turns.
        prompt: the prompt that the responses were written for, and the scale.
        grader: labels rows that have no `correct`. A rule's name, or a function of (question, answer, references).
        max_length: the most tokens in a row. A longer one is refused, never cut.
        rated_parts: `sentences` for a verifier, whose rows may have `wrong_spans`.
        task_prompts: the prompt for the rows of each `row_source` that has one of its own.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt: Prompt | None = None,
        grader: str | Callable[..., bool | None] = "auto",
        max_length: int | None = 4096,
        rated_parts: str | None = None,
        task_prompts: Mapping[str, Prompt] | None = None,
    ) -> None:
        self.prompt, self.task_prompts = prompt or (OwnPrompt() if rated_parts else Prompt()), task_prompts or {}
        self.variant, self.max_length = variant_of(self.prompt.from_application, rated_parts), max_length
        if not isinstance(tokenizer, ChatEncoder):  # a run gives its encoder, whose end token is settled
            tokenizer.eos_token = end_of_turn(tokenizer)
            tokenizer = ChatEncoder.for_prompt(tokenizer, self.prompt)
        self.encoder, self.levels = tokenizer, self.variant(self.prompt).levels(tokenizer)
        self._grader, self._key = get_grader(grader), AnswerKey()

    def label(self, row: Mapping[str, Any]) -> bool | None:
        """The row's own label, else the grader's verdict. None if there is neither."""
        return self._graded([row])[0]["correct"]

    def _graded(self, rows: Sequence[Mapping[str, Any]]) -> list[Record]:
        """The rows with their labels. `auto` keeps the classes of the first set, so a held-out set gets its rule."""
        records = [updated(row, {"correct": read_grade(row.get("correct"))}) for row in rows]
        waiting = [i for i, record in enumerate(records) if record["correct"] is None and not record.get("was_graded")]
        asked = [records[i] | {"references": read_references(records[i].get("references"))} for i in waiting]
        grader = self._grader
        if isinstance(grader, RuleGrader):
            self._key = self._key.extended(asked)
            grader = RuleGrader(grader.name, self._key)
        for i, record in zip(waiting, grade(asked, grader, self.prompt.scale), strict=True):
            records[i] = record | {"was_graded": True}
        return records

    def label_all(self, rows: Any) -> list[Record]:
        """A list or a `Dataset` as records, each with its label, its group and its origin. Encoded rows stay so."""
        records = as_replies(rows)
        if any("prompt_ids" in row for row in records):
            return records
        return [with_origin(record | {"correct": self.label(record)}) for record in self._graded(with_groups(records))]

    def encode(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of the row's `LabelledRow`. The trainer calls this once for each row, after `label`."""
        record = row if isinstance(row.get("row_origin"), Origin) else self.label_all([row])[0]
        prompt = self.task_prompts.get(str(record.get("row_source")), self.prompt)
        encoded = self.variant(prompt, parts="fields" if "fields" in record else None).encode(record, self.levels)
        check_length(record, len(encoded.prompt_ids) + len(encoded.answer_ids), self.levels, self.max_length)
        return encoded.to_dict()

    def encode_all(self, records: Sequence[Record], processes: int | None = None) -> Dataset:
        """Encode labelled records, in that many `processes` if given."""
        if not processes:
            return Dataset.from_list(list(map(self._encoded, records)))
        # Only indices and text pass through Arrow here, so the records may have any columns, and any labels unknown.
        indices = Dataset.from_dict({"index": range(len(records))})
        options = {"input_columns": "index", "num_proc": processes, "new_fingerprint": "encoded"}
        texts = indices.map(lambda index: {"row": json.dumps(self._encoded(records[index]))}, **options)["row"]
        return Dataset.from_list(list(map(json.loads, texts)))

    def _encoded(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {key: row[key] for key in row if key != "index"} if "prompt_ids" in row else self.encode(row)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Batch the rows.

        Returns:
            `input_ids` and `attention_mask`: [batch, tokens], padded on the right. Each row ends with the cue.
            `answer_position`: [batch], where each reply starts.
            `confidence_position`: [batch], the cue's last token, whose logits predict the confidence.
            `correct`: [batch], 1 for a right answer and 0 for a wrong one. NaN for an unlabelled row.
            `weight`: [batch], each row's `row_weight`, or 1. It scales the row's Brier score and teacher term.
            `part_cue_ids`, `part_span` and `part_correct`: [parts, tokens], [parts, 2] and [parts] for each row, padded
                with -100. A part is a sentence or a JSON field, and its span counts the reply's tokens.
            `index`: [batch], each row's place in the training set, if it has one. The teacher's targets go by it.
        """
        labelled = [LabelledRow.from_dict(self._encoded(row)) for row in rows]
        if any(row.correct is None and "prompt_ids" not in given for row, given in zip(labelled, rows, strict=True)):
            raise ConfTunerError("A row has no label and could not be graded. Give it `correct`, or leave it out.")
        batch = pad_rows(labelled, self.levels)
        if all("prompt_ids" in row and "index" in row for row in rows):
            batch["index"] = torch.tensor([row["index"] for row in rows])
        return batch
