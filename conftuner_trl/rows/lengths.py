"""Refuse a row that is too long. None is ever cut."""

from collections.abc import Callable, Mapping
from typing import Any

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.scales import get_scale


def check_length(record: Mapping[str, Any], tokens: int, levels: LevelTree, max_length: int | None) -> None:
    """Refuse a row whose prompt and answer, `tokens` long, leave no room for the confidence."""
    tokens += levels.longest_line
    if max_length and tokens > max_length:
        row = f"The row with id {record['id']}, which asks" if "id" in record else "The row that asks"
        raise ConfTunerError(
            f"{row} {record.get('question')!r:.60} takes {tokens} tokens with its reply, and max_length is "
            f"{max_length}. Raise max_length, if the model allows, or shorten the row."
        )


def length_check(
    prompt: Prompt, encoder: ChatEncoder, max_new_tokens: int, limit: int | None
) -> Callable[[Mapping[str, Any]], None]:
    """A check to run before long work. It refuses a record that the chat template can't take or that may not fit."""
    levels = LevelTree(encoder, get_scale(prompt.scale))

    def check(record: Mapping[str, Any]) -> None:
        try:
            asked = encoder.prompt(prompt.messages(record))
        except ConfTunerError as error:
            raise ConfTunerError(f"The row with id {record.get('id')}: {error}") from error
        reply = max_new_tokens if record.get("response") is None else len(encoder.text(record["response"]))
        check_length(record, len(asked) + reply, levels, limit)

    return check
