"""A conversation and its reply as tokens, ready for the confidence to follow. Training and rating both use these."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.json_replies import Parsed
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.replies import structure_of
from conftuner_trl.prompting.scales import get_scale
from conftuner_trl.prompting.sentences import sentence_grades, split_sentences

MOST_FIELDS = 64
# How many characters of a field's name, and of its value, are repeated in its cue.
FIELD_CUE_CHARACTERS = 48


@dataclass(frozen=True)
class Part:
    """A span of a reply that has a grade and a rating of its own: a field of its JSON, or a sentence.

    Attributes:
        name: its key, or its path if it is nested. A sentence has none.
        cue_ids: the tokens that ask for its confidence. They follow the cue of the whole reply. A sentence has none:
            its last token asks.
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
    prompt the end token. Rows with the same `group` are not independent evidence.
    """

    prompt_ids: tuple[int, ...]
    answer_ids: tuple[int, ...]
    correct: bool | None
    parts: tuple[Part, ...] = ()
    group: str | None = None

    def labels(self) -> list[float]:
        """1, 0 or NaN, for the whole reply and then for each part."""
        grades = [self.correct, *(field.correct for field in self.parts)]
        return [float("nan" if grade is None else grade) for grade in grades]

    @classmethod
    def of(cls, encoded: Mapping[str, Any]) -> "LabelledRow":
        """The row that `CorrectnessCollator.encode` gave as a mapping."""
        fields = (Part(**field | {"cue_ids": tuple(field["cue_ids"])}) for field in encoded.get("fields") or ())
        return cls(
            tuple(encoded["prompt_ids"]),
            tuple(encoded["answer_ids"]),
            encoded["correct"],
            tuple(fields),
            encoded.get("group"),
        )


def row_groups(rows: Sequence[LabelledRow]) -> list[int]:
    """A number for each row, alike for those that have the same group or, without one, the same prompt."""
    numbers: dict[object, int] = {}
    return [numbers.setdefault(row.group or row.prompt_ids, len(numbers)) for row in rows]


def invocation(prompt: Prompt, levels: LevelTree) -> list[int]:
    """The tokens that switch an activated LoRA on.

    Under an application's own prompt they start with the end token, which no user's text can spell.
    """
    return [levels.tokenizer.eos_token_id, *levels.cue] if prompt.is_own else levels.cue


def encode_row(
    record: Mapping[str, Any], prompt: Prompt, encoder: ChatEncoder, levels: LevelTree, with_fields: bool = False
) -> LabelledRow:
    """The tokens of a record that has a reply. `with_fields` adds those of a JSON reply's fields."""
    messages, body = prompt.messages(record), prompt.read(record["response"] or "").body
    answer = encoder.answer(prompt, messages, body, record.get("response_ids"), record.get("tool_calls"))
    fields = _encode_fields(record, answer[:-1], encoder, levels) if with_fields else ()
    return LabelledRow(
        tuple(encoder.prompt(messages)), tuple(answer), record.get("correct"), fields, record.get("row_group")
    )


def encode_sentences(record: Mapping[str, Any], prompt: Prompt, encoder: ChatEncoder) -> LabelledRow:
    """The tokens of a record for a verifier, with a part for each sentence of its reply."""
    response = record["response"] or ""
    opening = encoder.reply([], "")  # which closes any thought that the prompt opens
    (tokens, starts), sentences = encoder.with_starts(response), split_sentences(response)
    parts = []
    for (start, end), grade in zip(sentences, sentence_grades(record, sentences), strict=True):
        # The tokens that share a character's bytes all start where it does.
        first = bisect_left(starts, starts[max(0, bisect_right(starts, start) - 1)])
        parts.append(Part("", (), len(opening) + first, len(opening) + bisect_left(starts, end), grade))
    asked, answer = encoder.prompt(prompt.messages(record)), (*opening, *tokens, encoder.tokenizer.eos_token_id)
    return LabelledRow(tuple(asked), answer, record.get("correct"), tuple(parts), record.get("row_group"))


def check_length(record: Mapping[str, Any], tokens: int, levels: LevelTree, max_length: int | None) -> None:
    """Refuse a row whose prompt and answer, `tokens` long, leave no room for the confidence."""
    tokens += levels.longest_line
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
    check = length_check(prompt, encoder, max_new_tokens, limit)
    for record in records:
        check(record)


def length_check(
    prompt: Prompt, encoder: ChatEncoder, max_new_tokens: int, limit: int | None
) -> Callable[[Mapping[str, Any]], None]:
    """The same for one record at a time."""
    levels = LevelTree(encoder, get_scale(prompt.scale))

    def check(record: Mapping[str, Any]) -> None:
        try:
            asked = encoder.prompt(prompt.messages(record))
        except ConfTunerError as error:
            raise ConfTunerError(f"The row with id {record.get('id')}: {error}") from error
        reply = max_new_tokens if record.get("response") is None else len(encoder.text(record["response"]))
        check_length(record, len(asked) + reply, levels, limit)

    return check


def _encode_fields(
    record: Mapping[str, Any], reply: list[int], encoder: ChatEncoder, levels: LevelTree
) -> tuple[Part, ...]:
    found, graded = _first_fields(record["response"] or ""), record.get("fields") or {}
    names = list({**found, **graded})[:MOST_FIELDS]
    # A chat template may have written the calls in another form, so their places come from the tokens' own text.
    pieces = encoder.pieces(reply) if names else []
    places, ends = _first_fields("".join(pieces)), list(accumulate(map(len, pieces)))
    fields = []
    for name in names:
        value = found[name].value if name in found else None
        shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        # It ends as the whole reply's cue does, so that the same tokens spell the levels after it.
        cue = [*encoder.text(f"{name[:FIELD_CUE_CHARACTERS]}={shown[:FIELD_CUE_CHARACTERS]}"), *levels.cue[-2:]]
        place = places.get(name) if name in found else None
        span = (bisect_right(ends, place.start), bisect_left(ends, place.end) + 1) if place else (0, len(reply))
        fields.append(Part(name, tuple(cue), *span, graded.get(name, {}).get("correct")))
    return tuple(fields)


def _first_fields(response: str) -> dict[str, Parsed]:
    fields: dict[str, Parsed] = {}
    for path, found in islice(structure_of(response).fields(), MOST_FIELDS):
        fields.setdefault(path, found)  # a key that spells a nested field's path keeps its name
    return fields
