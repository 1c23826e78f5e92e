"""The record: one question with its reply, grade and confidence, as every stage hands it on."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, cast

# One turn of a conversation, with a `role` and a `content`.
Message = dict[str, Any]
# The failures that may pass by themselves. The others are refusal, cut_off and rejected.
TRANSIENT = ("rate_limit", "outage")


class FieldRating(TypedDict, total=False):
    """The grade, the ratings and the log-probabilities of one field of a JSON reply."""

    correct: bool | None
    confidence: float | None
    calibrated: float | None
    logprob: float | None
    mean_logprob: float | None
    least_logprob: float | None


class SentenceRating(FieldRating, total=False):
    """The grade and the ratings of one sentence, with its character offsets in the reply."""

    start: int
    end: int


class Record(TypedDict, total=False):
    """The keys that the stages read and write. The other columns of a user's file travel beside them.

    docs/data.md describes each key.
    """

    # From the data.
    id: Any
    row_group: str
    row_task: str
    row_origin: str
    row_weight: float
    row_opening: list[Message]
    task_seen: bool
    asked_as: str
    question: str
    messages: list[Message]
    tools: list[dict[str, Any]]
    context: str | None
    choices: dict[str, str]
    references: list[str]
    expected: dict[str, Any] | list[Any]
    wrong_spans: list[list[int]] | None
    tool_calls: list[dict[str, Any]]
    audit: bool | None
    volunteered: bool
    # From answering.
    response: str | None
    response_ids: list[int] | None
    answer: str
    logprob: float | None
    mean_logprob: float | None
    least_logprob: float | None
    token_logprobs: list[float]
    logprobs_of: str
    hit_token_limit: bool
    # From rating.
    confidence: float | None
    calibrated: float | None
    abstained: bool
    out_of_range: bool
    rated_by: str
    cue_added: bool
    # From grading.
    graded_by: str
    graded_answer: str | None
    answer_unclear: bool
    was_graded: bool  # so a `correct` of None is a grader's verdict, and no gap to fill
    correct: bool | None
    fields: dict[str, FieldRating]
    sentences: list[SentenceRating]
    # Why a call to a model gave no reply, no grade or no rating.
    reply_failure: str | None
    judge_failure: str | None
    rating_failure: str | None


def updated(record: Mapping[str, Any], changes: Mapping[str, Any]) -> Record:
    """A copy of the record with `changes`, whose keys needn't be those of `Record`."""
    return cast(Record, {**record, **changes})


def without(record: Record, *keys: str) -> Record:
    """A copy of the record that lacks those keys."""
    return cast(Record, {key: value for key, value in record.items() if key not in keys})


def has_reply(record: Mapping[str, Any]) -> bool:
    """Whether the record has a reply to grade and to rate."""
    return record["response"] is not None and not record.get("reply_failure")


def labelled(records: Iterable[Record]) -> list[Record]:
    """The records that can be trained on."""
    return [record for record in records if record["correct"] is not None and has_reply(record)]


def counted(kinds: Counter[str]) -> str:
    """Counts in words, such as "2 outage, 1 refusal"."""
    return ", ".join(f"{count} {kind}" for kind, count in kinds.items())


def failures(records: Iterable[Mapping[str, Any]]) -> Counter[str]:
    """How often each kind of failed call left a record without a reply, a grade or a rating."""
    keys = ("reply_failure", "judge_failure", "rating_failure")
    return Counter(str(record.get(key)) for record in records for key in keys if record.get(key))


def is_gradable(record: Record) -> bool:
    """Whether the record says what a right reply is."""
    return bool(record.get("references")) or "expected" in record


def has_label(record: Record) -> bool:
    """Whether the record has a grade, or what to grade a reply by."""
    return record.get("correct") is not None or is_gradable(record)


def accepted(record: Record) -> list[Any]:
    """What a right reply is: the references, or the one expected object."""
    return [record["expected"]] if "expected" in record else record.get("references") or []


def shown_question(record: Mapping[str, Any]) -> str:
    """The question, followed by any options."""
    options = (f"{label}. {text}" for label, text in (record.get("choices") or {}).items())
    return "\n".join([record.get("question") or "", *options])


def question_key(record: Record) -> str:
    """Equal for what users asked, where that differs only in letter case, spacing, quotes or closing punctuation."""
    asked = [turn["content"] for turn in record.get("messages") or () if turn["role"] == "user"]
    text = unicodedata.normalize("NFKC", " ".join(asked) or shown_question(record)).casefold()
    return " ".join(re.sub(r"""['"‘’“”]|[?!.,;:](?=[?!.,;:]{0,9}(?:\s|$))""", "", text).split())


def whole_question(record: Record) -> tuple[str, ...]:
    """`question_key`, and what the model was told beside it: system prompts, tools' results and any context."""
    told = [turn["content"] for turn in record.get("messages") or () if turn["role"] not in ("user", "assistant")]
    return question_key(record), *(" ".join(text.split()) for text in [*told, record.get("context")] if text)


def by_question(records: Iterable[Record]) -> dict[tuple[str, ...], list[Record]]:
    """The rows of each question. Rows with no question are told apart by their `id`."""
    rows: dict[tuple[str, ...], list[Record]] = {}
    for number, record in enumerate(records):
        key = whole_question(record)
        rows.setdefault(key if key[0] else ("", str(record.get("id", number))), []).append(record)
    return rows
