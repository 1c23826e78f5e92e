"""Turn a record's conversation, reply and parts into tokens."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, islice
from typing import Any

from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.json_replies import Parsed
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.replies import structure_of
from conftuner_trl.rows.row import Part

MOST_FIELDS = 64
# How many characters of a field's name, and of its value, are repeated in its cue.
FIELD_CUE_CHARACTERS = 48
# A reply's tokens, with the one that closes it, and its parts.
EncodedReply = tuple[Sequence[int], Sequence[Part]]


def encode_answer(record: Mapping[str, Any], prompt: Prompt, encoder: ChatEncoder) -> list[int]:
    """The tokens of a record's reply up to any confidence line, and one token that closes it."""
    messages, body = prompt.messages(record), prompt.read(record["response"] or "").body
    return encoder.answer(prompt, messages, body, record.get("response_ids"), record.get("tool_calls"))


def encode_fields(record: Mapping[str, Any], reply: list[int], levels: LevelTree) -> list[Part]:
    """A part for each field of a JSON `reply`, and for each that it should have had."""
    encoder = levels.encoder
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
    return fields


def _first_fields(response: str) -> dict[str, Parsed]:
    fields: dict[str, Parsed] = {}
    for path, found in islice(structure_of(response).fields(), MOST_FIELDS):
        fields.setdefault(path, found)  # a key that spells a nested field's path keeps its name
    return fields
