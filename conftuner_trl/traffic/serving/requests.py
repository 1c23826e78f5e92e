"""Read and check a request, before it takes any of the model's time."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import MAX_CELL_CHARACTERS
from conftuner_trl.data.reading import BadRowError, to_records
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.confident_model import ConfidentModel
from conftuner_trl.prompting.json_replies import with_calls
from conftuner_trl.records import Record, without
from conftuner_trl.traffic.serving.errors import ApiError

_MOST_CHOICES, _MOST_STOPS = 16, 16
_PIECE_CHARACTERS = 8_192
_ENCODED_MEDIA = re.compile(r"(?<![A-Za-z0-9+/=])[A-Za-z0-9+/=]{1000,}")
Model = TypeVar("Model", bound=BaseModel)


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    """The fields of OpenAI's request that we act on. Any others are kept in `model_extra`."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=_MOST_CHOICES)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=_MOST_STOPS)] | None = None
    logprobs: bool | None = None


class Feedback(BaseModel):
    """A label for a response, by either of its ids. `audit` says that it was picked at random."""

    model_config = ConfigDict(extra="allow")

    id: str | None = None
    reply_id: str | None = None
    correct: bool
    wrong_spans: list[Any] | None = None
    choice: Annotated[int, Field(ge=0)] = 0
    audit: bool = False


def validated(kind: type[Model], content: bytes) -> Model:
    """A request's body, or an error that names the field at fault."""
    try:
        return kind.model_validate_json(content, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise ApiError(400, f"{param or 'The body'}: {first['msg']}.", param) from error


@dataclass(frozen=True)
class Chat:
    """A checked chat request.

    Attributes:
        body: what the client sent.
        record: its conversation.
        prompt: that conversation as tokens.
        max_tokens: the longest reply.
        stop: texts that end the reply, and are left out of it.
    """

    body: Body
    record: Record
    prompt: list[int]
    max_tokens: int
    stop: list[str]


def _as_asked(record: Record, fields: dict[str, Any]) -> Record:
    """The record without tools if none may be called, and asking for JSON if that is the format, unenforced."""
    record = without(record, "tools") if fields.get("tool_choice") == "none" else record
    form = fields.get("response_format")
    if not isinstance(form, dict) or form.get("type") in (None, "text"):
        return record
    schema = form["json_schema"].get("schema") if isinstance(form.get("json_schema"), dict) else None
    wish = f"Reply with JSON that fits this schema: {json.dumps(schema)}" if schema else "Reply with a JSON object."
    *earlier, last = record["messages"]
    return record | {"messages": [*earlier, last | {"content": f"{last['content']}\n\n{wish}"}]}


def read_exchange(request: dict[str, Any], choice: dict[str, Any]) -> Record:
    """The record of a request and its reply: a chat completion's choice, or a whole response of the Responses API."""
    asked = request.get("messages") or request.get("input")
    row = {
        "messages": [{"role": "user", "content": asked}] if isinstance(asked, str) else asked,
        "system": request.get("system") or request.get("instructions"),
        "tools": request.get("tools") or request.get("functions"),
        "response": choice if "output" in choice else {"choices": [choice]},
    }
    table = [("The conversation", {key: value for key, value in row.items() if value})]
    try:
        (record,) = to_records(table, "The request", ["question"], Columns(), is_log=True)
    except BadRowError as error:
        raise ConfTunerError(error.problem) from error
    return record | {"response": record.get("response") or ""}


def as_logged(request: dict[str, Any], choice: dict[str, Any]) -> Record:
    """A request and its reply as a record for the log. A side that can't be read is kept as text, without media."""
    asked = request.get("messages") or request.get("input") or "(The request could not be read.)"
    plain_request = {"messages": [{"role": "user", "content": _as_text(asked)}]}
    text = _as_text(choice.get("message") or choice.get("output"))
    plain_choice = {"message": {"role": "assistant", "content": text}}
    for sides in ((request, choice), (plain_request, choice), (request, plain_choice)):
        with suppress(ConfTunerError):
            return read_exchange(*sides)
    return {"messages": plain_request["messages"], "response": plain_choice["message"]["content"]}


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) if value else ""
    return _ENCODED_MEDIA.sub("...", text)[:MAX_CELL_CHARACTERS]


class RequestReader:
    """Reads the requests for one model."""

    def __init__(self, model: ConfidentModel, max_prompt_tokens: int) -> None:
        self.model, levels = model, model.rater.levels
        # The model's context must also hold the rating.
        room = (model.max_length or 2**31) - levels.longest_line - 1
        self.room, self.max_prompt_tokens = room, min(max_prompt_tokens, room - 1)

    def chat(self, content: bytes) -> Chat:
        """Parse and check the body of a request for a chat completion."""
        if not self.model.spec.writes:
            raise ApiError(
                400, "This adapter rates another model's replies. Send them to /v1/rate, or serve it with --writer_url."
            )
        body, record = self._read(content, ends_with_reply=False)
        if not self.model.served:  # an engine acts on these itself
            record = _as_asked(record, body.model_extra or {})
        prompt = self.model.local.encoder.prompt(self.model.prompt.messages(record))
        self._check_length(len(prompt))
        limit = body.max_completion_tokens or body.max_tokens or self.model.max_new_tokens
        stop = [body.stop] if isinstance(body.stop, str) else list(body.stop or ())
        stop += self.model.prompt.stop
        return Chat(body, record, prompt, min(limit, self.room - len(prompt)), list(filter(None, stop)))

    def reply(self, content: bytes) -> Record:
        """Parse and check the body of a request to rate the reply that ends a conversation."""
        _, record = self._read(content, ends_with_reply=True)
        self._fitting_length(record)
        return record

    def written(self, request: dict[str, Any], choice: dict[str, Any]) -> tuple[Record, int]:
        """The record of a reply that another API gave for that request, and how many tokens it has."""
        record = read_exchange(request, choice)
        self._refuse_far_too_long(record)
        return record, self._fitting_length(record)

    def _fitting_length(self, record: Record) -> int:
        row = self.model.rater.encode(record)
        self._check_length(tokens := len(row.prompt_ids) + len(row.answer_ids))
        return tokens

    def _read(self, content: bytes, ends_with_reply: bool) -> tuple[Body, Record]:
        body = validated(Body, content)
        if (str(body.messages[-1].get("role")).lower() == "assistant") != ends_with_reply:
            wanted = "the assistant's reply, which is what is rated" if ends_with_reply else "a user's or a tool's turn"
            raise ApiError(400, f"The conversation must end with {wanted}.", "messages")
        if body.tools and not self.model.prompt.from_application and self.model.prompt.asks_for_confidence:
            raise ApiError(400, "Tools need a general model, or an adapter that was trained with own_prompt.", "tools")
        (record,) = self.model.read([("The conversation", {"messages": body.messages, "tools": body.tools})])
        self._refuse_far_too_long(record)
        return body, record

    def _refuse_far_too_long(self, record: Record) -> None:
        """Refuse a huge conversation early, counting in pieces, since threads take turns with the tokenizer."""
        texts = [with_calls(turn["content"], turn.get("tool_calls", ())) for turn in record["messages"]]
        text, tokens = "".join([*texts, record["response"] or "", str(record.get("tools") or "")]), 0
        for start in range(0, len(text), _PIECE_CHARACTERS) if len(text) > _PIECE_CHARACTERS else ():
            tokens += len(self.model.local.encoder.text(text[start : start + _PIECE_CHARACTERS]))
            if tokens > 2 * self.max_prompt_tokens:
                self._check_length(tokens, "over ")

    def _check_length(self, tokens: int, over: str = "") -> None:
        if tokens > self.max_prompt_tokens:
            message = f"The conversation has {over}{tokens} tokens, and the limit is {self.max_prompt_tokens}."
            raise ApiError(400, message, "messages", "context_length_exceeded")
