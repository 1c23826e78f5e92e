"""A conversation and its reply as tokens, ready for the confidence to follow. Training and rating both use these."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.json_replies import reply_fields
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.replies import after_thinking, parse_reply
from conftuner_trl.prompting.scales import get_scale

MOST_FIELDS = 64
# How many characters of a field's name, and of its value, are repeated in its cue.
FIELD_CUE_CHARACTERS = 48


@dataclass(frozen=True)
class EncodedField:
    """One field of a JSON reply.

    Attributes:
        name: its key.
        cue_ids: the tokens that ask for its confidence. They follow the cue of the whole reply.
        start: the index in the reply of its value's first token.
        stop: the index after its last. For a field that the reply leaves out, the two span the whole reply.
        correct: its label, if it has one.
    """

    name: str
    cue_ids: tuple[int, ...]
    start: int
    stop: int
    correct: bool | None = None


@dataclass(frozen=True)
class LabelledRow:
    """One row as tokens. `correct` is None for a reply that nobody has graded.

    `answer_ids` is the reply and one more token, which the cue follows: a line break, or under an application's own
    prompt the end token.
    """

    prompt_ids: tuple[int, ...]
    answer_ids: tuple[int, ...]
    correct: bool | None
    fields: tuple[EncodedField, ...] = ()

    def labels(self) -> list[float]:
        """1, 0 or NaN, for the whole reply and then for each field."""
        grades = [self.correct, *(field.correct for field in self.fields)]
        return [float("nan" if grade is None else grade) for grade in grades]

    @classmethod
    def of(cls, encoded: Mapping[str, Any]) -> "LabelledRow":
        """The row that `CorrectnessCollator.encode` gave as a mapping."""
        fields = (EncodedField(**field | {"cue_ids": tuple(field["cue_ids"])}) for field in encoded.get("fields") or ())
        return cls(tuple(encoded["prompt_ids"]), tuple(encoded["answer_ids"]), encoded["correct"], tuple(fields))


def invocation(prompt: Prompt, levels: LevelTree) -> list[int]:
    """The tokens that switch an activated LoRA on.

    Under an application's own prompt they start with the end token, which no user's text can spell.
    """
    return [levels.tokenizer.eos_token_id, *levels.cue] if prompt.is_own else levels.cue


def encode_row(
    record: Mapping[str, Any], prompt: Prompt, encoder: ChatEncoder, levels: LevelTree, with_fields: bool = False
) -> LabelledRow:
    """The tokens of a record that has a reply. `with_fields` adds those of a JSON reply's fields."""
    messages, response = prompt.messages(record), record["response"] or ""
    if prompt.is_own:
        reply = encoder.reply(messages, response, record.get("response_ids"), record.get("tool_calls"))
        answer = [*reply, encoder.tokenizer.eos_token_id]
    else:
        answer = encoder.body(parse_reply(response, prompt.scale).body, record.get("response_ids"))
    fields = _encode_fields(record, answer[:-1], encoder, levels) if with_fields else ()
    return LabelledRow(tuple(encoder.prompt(messages)), tuple(answer), record.get("correct"), fields)


def check_length(record: Mapping[str, Any], tokens: int, levels: LevelTree, max_length: int | None) -> None:
    """Refuse a row whose prompt and answer, `tokens` long, leave no room for the confidence."""
    tokens += len(levels.cue) + max(map(len, levels.paths))
    if max_length and tokens > max_length:
        row = f"The row with id {record['id']}, which asks" if "id" in record else "The row that asks"
        raise ConfTunerError(
            f"{row} {record.get('question')!r:.60} takes {tokens} tokens with its reply, and max_length is "
            f"{max_length}. Raise max_length, if the model allows, or shorten the row."
        )


def check_lengths(
    records: Iterable[Mapping[str, Any]], prompt: Prompt, encoder: ChatEncoder, max_new_tokens: int, limit: int | None
) -> None:
    """Refuse, before any long work, a record that the chat template can't take or whose reply might not fit."""
    levels = LevelTree(encoder, get_scale(prompt.scale))
    for record in records:
        try:
            asked = encoder.prompt(prompt.messages(record))
        except ConfTunerError as error:
            raise ConfTunerError(f"The row with id {record.get('id')}: {error}") from error
        reply = len(encoder.text(record.get("response") or "")) or max_new_tokens
        check_length(record, len(asked) + reply, levels, limit)


def _encode_fields(
    record: Mapping[str, Any], reply: list[int], encoder: ChatEncoder, levels: LevelTree
) -> tuple[EncodedField, ...]:
    values, graded = reply_fields(after_thinking(record["response"] or "")) or {}, record.get("fields") or {}
    names: Collection[str] = list({**values, **graded})[:MOST_FIELDS]
    pieces = encoder.pieces(reply) if names else []
    text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
    fields = []
    for name in names:
        value = values.get(name)
        shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        # It ends as the whole reply's cue does, so that the same tokens spell the levels after it.
        cue = [*encoder.text(f"{name[:FIELD_CUE_CHARACTERS]}={shown[:FIELD_CUE_CHARACTERS]}"), *levels.cue[-2:]]
        first, last = _value_span(text, name) if name in values else (0, len(text))
        span = bisect_right(ends, first), min(bisect_left(ends, last) + 1, len(reply))
        fields.append(EncodedField(name, tuple(cue), *span, graded.get(name, {}).get("correct")))
    return tuple(fields)


def _value_span(text: str, name: str) -> tuple[int, int]:
    """Where the value of the last key with that name lies in the text, or else the whole text."""
    for key in reversed(list(re.finditer(re.escape(json.dumps(name, ensure_ascii=False)) + r"\s*:\s*", text))):
        with suppress(ValueError, RecursionError):
            return key.end(), json.JSONDecoder().raw_decode(text, key.end())[1]
    return 0, len(text)
