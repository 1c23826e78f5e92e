"""A batch of rows as padded tensors, and what is left of it once the padding is dropped for packing."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.rows.row import LabelledRow, Part

_PADDING = -100


def pad_rows(rows: Sequence[LabelledRow], levels: LevelTree) -> dict[str, Tensor]:
    """Pad rows into a batch: the tokens, positions and labels that `CorrectnessCollator.__call__` describes."""
    tokens = [torch.tensor([*row.prompt_ids, *row.answer_ids, *levels.cue]) for row in rows]
    most = max(len(row.parts) for row in rows)
    width = max((len(part.cue_ids) for row in rows for part in row.parts), default=0)
    cues, spans = torch.full((len(rows), most, width), _PADDING), torch.full((len(rows), most, 2), _PADDING)
    for i, row in enumerate(rows):
        for j, part in enumerate(row.parts):
            cues[i, j, : len(part.cue_ids)] = torch.tensor(part.cue_ids)
            spans[i, j] = torch.tensor([part.start, part.stop])
    labels = pad_sequence([torch.tensor(row.labels()) for row in rows], True, _PADDING)
    return {
        "input_ids": pad_sequence(tokens, batch_first=True, padding_value=levels.tokenizer.eos_token_id),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True),
        "answer_position": torch.tensor([len(row.prompt_ids) for row in rows]),
        "confidence_position": torch.tensor([len(row) - 1 for row in tokens]),
        "correct": labels[:, 0],
        "weight": torch.tensor([row.weight for row in rows]),
        "part_cue_ids": cues,
        "part_span": spans,
        "part_correct": labels[:, 1:],
    }


def rows_of(batch: Mapping[str, Any], levels: LevelTree) -> list[LabelledRow]:
    """The tokens and labels that the tensors hold, with any change that a collator's subclass made to them."""

    def label(value: float) -> Any:  # a subclass may have smoothed it
        return None if math.isnan(value) else bool(value) if value in (0, 1) else value

    rows = []
    for i, tokens in enumerate(batch["input_ids"].cpu()):
        seen, start, end = (batch[key][i].cpu() for key in ("attention_mask", "answer_position", "confidence_position"))
        spans = slice(int(start)), slice(int(start), int(end) + 1 - len(levels.cue))
        prompt, answer = (tuple(tokens[span][seen[span].bool()].tolist()) for span in spans)
        columns = (batch[key][i].tolist() for key in ("part_cue_ids", "part_span", "part_correct") if key in batch)
        parts = tuple(
            Part("", tuple(token for token in cue if token != _PADDING), first, last, label(correct))
            for cue, (first, last), correct in zip(*columns, strict=True)
            if first != _PADDING
        )
        weight = float(batch["weight"][i]) if "weight" in batch else 1.0
        rows.append(LabelledRow(prompt, answer, label(float(batch["correct"][i])), parts, weight=weight))
    return rows
