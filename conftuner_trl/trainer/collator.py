"""Label each row right or wrong, and mark where its confidence goes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence

from conftuner_trl.data.cells import read_grade, read_references
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.objects import plain
from conftuner_trl.data.reading import BadRowError, to_records
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.grading import get_grader, grade
from conftuner_trl.prompting.encoding import ChatEncoder, end_of_turn
from conftuner_trl.prompting.prompts import OwnPrompt, Prompt
from conftuner_trl.prompting.rows import LabelledRow, Part, check_length
from conftuner_trl.prompting.spec import Spec
from conftuner_trl.records import Record, updated

_PADDING = -100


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
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt: Prompt | None = None,
        grader: str | Callable[..., bool | None] = "auto",
        max_length: int | None = 4096,
        rated_parts: str | None = None,
    ) -> None:
        self.prompt, self.rated_parts = prompt or (OwnPrompt() if rated_parts else Prompt()), rated_parts
        if not isinstance(tokenizer, ChatEncoder):  # a run gives its encoder, whose end token is settled
            tokenizer.eos_token = end_of_turn(tokenizer)
            tokenizer = ChatEncoder.for_prompt(tokenizer, self.prompt)
        self.encoder = tokenizer
        self.levels = Spec(self.prompt, parts=rated_parts).levels(self.encoder)
        self.max_length = max_length
        self._grade = get_grader(grader)

    def read(self, rows: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """The rows as records. Those that are records already, or are encoded, stay as they are."""
        found: dict[int, Mapping[str, Any]] = dict(enumerate(rows))
        if table := {i: (f"Row {i + 1}", plain(row)) for i, row in found.items() if not _is_record(row)}:
            try:
                records = to_records(list(table.values()), "The dataset", ["question"], Columns(), is_log=True)
            except BadRowError as error:
                raise ConfTunerError(error.problem) from error
            for (i, (_, row)), record in zip(table.items(), records, strict=True):
                if record.get("response") is None:
                    raise ConfTunerError(
                        f"Each row needs a question, a response, and either correct or references. Got: {row!r:.200}"
                    )
                found[i] = row | {"correct": None} | record
        return list(found.values())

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
        record = self._graded(self.read([row])[0])
        record["correct"] = self.label(record)
        parts = self.rated_parts or ("fields" if self.prompt.is_own and "fields" in record else None)
        encoded = Spec(self.prompt, parts=parts).encode(record, self.levels)
        self.check_length(row, len(encoded.prompt_ids) + len(encoded.answer_ids))
        return {
            "prompt_ids": list(encoded.prompt_ids),
            "answer_ids": list(encoded.answer_ids),
            "correct": encoded.correct,
            "fields": [asdict(field) for field in encoded.parts],
            "group": encoded.group,
        }

    def encode_all(self, rows: Sequence[Mapping[str, Any]], processes: int | None = None) -> list[dict[str, Any]]:
        """Encode the rows, in that many `processes` if given."""
        rows = self.read(rows)
        if not processes or not rows:
            return [self.encode(row) for row in rows]
        # Mapping over indices lets the rows have columns that Arrow couldn't hold.
        indices = Dataset.from_dict({"index": range(len(rows))})
        options = {"input_columns": "index", "remove_columns": "index", "new_fingerprint": "encoded"}
        return indices.map(lambda index: self.encode(rows[index]), num_proc=processes, **options).to_list()

    def encode_unlabelled(
        self, rows: Sequence[Mapping[str, Any]], has_fields: bool, processes: int | None = None
    ) -> list[dict[str, Any]]:
        """Encode the rows without any grade. Their replies get a slot for each field if the labelled ones do."""
        unknown: dict[str, Any] = {"correct": None, "references": [], "wrong_spans": None}
        unknown |= {"fields": {}} if has_fields else {}
        return self.encode_all(
            [row if "prompt_ids" in row else {**row, **unknown} for row in self.read(rows)], processes
        )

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
            `part_cue_ids`, `part_span` and `part_correct`: [parts, tokens], [parts, 2] and [parts] for each row, padded
                with -100. A part is a sentence or a JSON field, and its span counts the reply's tokens.
            `index`: [batch], each row's place in the training set, if it has one. The teacher's targets go by it.
        """
        labelled = [LabelledRow.of(self.encode(row)) for row in self.read(rows)]
        if any(row.correct is None and "prompt_ids" not in given for row, given in zip(labelled, rows, strict=True)):
            raise ConfTunerError("A row has no label and could not be graded. Give it `correct`, or leave it out.")
        tokens = [torch.tensor([*row.prompt_ids, *row.answer_ids, *self.levels.cue]) for row in labelled]
        most = max(len(row.parts) for row in labelled)
        width = max((len(part.cue_ids) for row in labelled for part in row.parts), default=0)
        cues, spans = torch.full((len(rows), most, width), _PADDING), torch.full((len(rows), most, 2), _PADDING)
        for i, row in enumerate(labelled):
            for j, part in enumerate(row.parts):
                cues[i, j, : len(part.cue_ids)] = torch.tensor(part.cue_ids)
                spans[i, j] = torch.tensor([part.start, part.stop])
        labels = pad_sequence([torch.tensor(row.labels()) for row in labelled], True, _PADDING)
        batch = {
            "input_ids": pad_sequence(tokens, batch_first=True, padding_value=self.encoder.tokenizer.eos_token_id),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True),
            "answer_position": torch.tensor([len(row.prompt_ids) for row in labelled]),
            "confidence_position": torch.tensor([len(row) - 1 for row in tokens]),
            "correct": labels[:, 0],
            "part_cue_ids": cues,
            "part_span": spans,
            "part_correct": labels[:, 1:],
        }
        if all("prompt_ids" in row and "index" in row for row in rows):
            batch["index"] = torch.tensor([row["index"] for row in rows])
        return batch

    def unpad(self, batch: Mapping[str, Any]) -> list[LabelledRow]:
        """The rows that a batch's tensors hold, for a forward pass that packs them."""
        return _unpad(batch, len(self.levels.cue))


def _is_record(row: Mapping[str, Any]) -> bool:
    is_asked, is_gradable = row.get("question") or row.get("messages"), {"correct", "references", "expected"} & set(row)
    return "prompt_ids" in row or bool(is_asked and is_gradable and isinstance(row.get("response"), str))


def _unpad(batch: Mapping[str, Any], cue_length: int) -> list[LabelledRow]:
    def label(value: float) -> Any:  # a subclass may have smoothed it
        return None if math.isnan(value) else bool(value) if value in (0, 1) else value

    rows = []
    for i, tokens in enumerate(batch["input_ids"].cpu()):
        seen, start, end = (batch[key][i].cpu() for key in ("attention_mask", "answer_position", "confidence_position"))
        spans = slice(int(start)), slice(int(start), int(end) + 1 - cue_length)
        prompt, answer = (tuple(tokens[span][seen[span].bool()].tolist()) for span in spans)
        columns = (batch[key][i].tolist() for key in ("part_cue_ids", "part_span", "part_correct") if key in batch)
        parts = tuple(
            Part("", tuple(token for token in cue if token != _PADDING), first, last, label(correct))
            for cue, (first, last), correct in zip(*columns, strict=True)
            if first != _PADDING
        )
        rows.append(LabelledRow(prompt, answer, label(float(batch["correct"][i])), parts))
    return rows
