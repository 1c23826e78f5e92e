"""Read and check a request, before it takes any of the model's time."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from conftuner_trl.prompting.json_replies import with_calls
from conftuner_trl.records import Record, without
from conftuner_trl.serving.errors import ApiError
from conftuner_trl.workflows.ask import ConfidentModel

_MOST_CHOICES, _MOST_STOPS = 16, 16
_PIECE_CHARACTERS = 8_192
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
    """A label for a response. `audit` says that the response was picked at random, whatever its rating."""

    model_config = ConfigDict(extra="allow")

    id: str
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
    """Without its tools if none may be called, and asking for JSON if that is the format. Nothing enforces it."""
    record = without(record, "tools") if fields.get("tool_choice") == "none" else record
    form = fields.get("response_format")
    if not isinstance(form, dict) or form.get("type") in (None, "text"):
        return record
    schema = form["json_schema"].get("schema") if isinstance(form.get("json_schema"), dict) else None
    wish = f"Reply with JSON that fits this schema: {json.dumps(schema)}" if schema else "Reply with a JSON object."
    *earlier, last = record["messages"]
    return record | {"messages": [*earlier, last | {"content": f"{last['content']}\n\n{wish}"}]}


class RequestReader:
    """Reads the requests for one model."""

    def __init__(self, model: ConfidentModel, max_prompt_tokens: int) -> None:
        self.model, levels = model, model.rater.levels
        # The model's context must also hold the rating.
        room = (model.max_length or 2**31) - len(levels.cue) - max(map(len, levels.paths)) - 1
        self.room, self.max_prompt_tokens = room, min(max_prompt_tokens, room - 1)

    def chat(self, content: bytes) -> Chat:
        """A request for a reply."""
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
        """A request to rate the reply that ends a conversation."""
        _, record = self._read(content, ends_with_reply=True)
        return self._fitting(record)

    def written(self, request: dict[str, Any], choice: dict[str, Any]) -> Record:
        """The record of one choice that another API gave for that request."""
        row = {key: request.get(key) for key in ("messages", "system", "tools")} | {"response": {"choices": [choice]}}
        (record,) = self.model.read([("The conversation", {key: value for key, value in row.items() if value})])
        self._refuse_far_too_long(record)
        return self._fitting(record)

    def _fitting(self, record: Record) -> Record:
        row = self.model.rater.encode(record)
        self._check_length(len(row.prompt_ids) + len(row.answer_ids))
        return record

    def _read(self, content: bytes, ends_with_reply: bool) -> tuple[Body, Record]:
        body = validated(Body, content)
        if (str(body.messages[-1].get("role")).lower() == "assistant") != ends_with_reply:
            wanted = "the assistant's reply, which is what is rated" if ends_with_reply else "a user's or a tool's turn"
            raise ApiError(400, f"The conversation must end with {wanted}.", "messages")
        if body.tools and not self.model.prompt.is_own:
            raise ApiError(400, "Tools need an adapter that was trained with own_prompt.", "tools")
        (record,) = self.model.read([("The conversation", {"messages": body.messages, "tools": body.tools})])
        self._refuse_far_too_long(record)
        return body, record

    def _refuse_far_too_long(self, record: Record) -> None:
        """Count in pieces and stop early, since threads take turns with the tokenizer and a body can be a megabyte."""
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
