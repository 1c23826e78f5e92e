"""Turn any common form of a conversation or a reply into OpenAI's chat form.

The forms are OpenAI's chat completions and Responses, Anthropic's and Bedrock's blocks, Gemini's parts, LangChain's
messages and generations, ShareGPT, OpenInference, OpenTelemetry, Vercel's AI SDK, and the requests and responses
around them. They are told by their shapes. `message_parts` reads what is inside a message.
"""

import json
import re
from contextlib import suppress
from typing import Any

from conftuner_trl.data.cells import opened, read_context, read_object, unpacked
from conftuner_trl.data.columns import OUTPUT_KEYS, SYSTEM_KEYS
from conftuner_trl.data.files import column_key, is_blank
from conftuner_trl.data.messages import ROLES, Chat, read_tools
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.records import Message
from conftuner_trl.traffic.logs import message_parts
from conftuner_trl.traffic.logs.message_parts import TEXTS, THOUGHTS, read_call, read_part, under, unflattened

_TEXT_KEYS = ("parts", "content", "contents", "value", "text", "refusal")
_CONTENT_KEYS = (*_TEXT_KEYS, "tool_calls", "toolCalls", "function_call", "function_call_name")
# A request or a response has its messages under one of these keys.
_WRAPPED_KEYS = "messages contents message output input content body inputBodyJson outputBodyJson".split()
_START_OF_MESSAGES = re.compile(
    r'\s*(?:\{\s*"messages":\s*)?\[*\s*\{\s*"role":\s*"(?:system|developer|user|assistant)",\s*"content"'
)
_CUT_OFF = ("length", "max_tokens", "max_output_tokens")


def to_chat(value: Any, role: str = "user") -> Chat:
    """The conversation in a value, which may be JSON in a text cell. Content that names no speaker is `role`'s."""
    chat, value = Chat(), unpacked(value)
    if not is_blank(value):
        _add(chat, value, role)
    return chat


def chat_in(value: Any, role: str) -> Chat | None:
    """`to_chat`, for a cell that may instead hold text or JSON of its own, which gives None."""
    if isinstance(value, str) and value.startswith(('"[{', '"{')):  # encoded twice
        with suppress(ValueError):
            return chat_in(json.loads(value), role)
    inside = opened(value)
    if isinstance(inside, str) and _START_OF_MESSAGES.match(inside):
        try:  # whole messages with text after them are text
            json.JSONDecoder().raw_decode(inside.lstrip())
        except (ValueError, RecursionError) as error:
            raise ConfTunerError("the messages' JSON is cut short or damaged. Export the cell as it was") from error
    is_listed = role == "user" and isinstance(inside, list) and inside and not is_chat(inside)
    if is_listed and all(isinstance(turn, dict) and ROLES.keys() & map(str, turn.values()) for turn in inside):
        raise ConfTunerError("expected a list of messages, each with a role and a content")
    is_words = role == "assistant" and isinstance(inside, list) and all(isinstance(item, str) for item in inside)
    return to_chat(value, role) if is_chat(inside) and not is_words else None


def is_chat(value: Any) -> bool:
    """Whether the value is in one of the forms. Any other JSON is data, such as a reply's own."""
    if isinstance(value, list):
        return bool(value) and (_is_pair(value) or all(map(is_chat, value)))
    if not isinstance(value, dict):
        return False
    is_part = value.get("type") in TEXTS and set(value) <= {"type", "text", "refusal", "annotations", "citations"}
    is_mail = "from" in value and "to" in value  # ShareGPT's turns have no addressee
    is_turn = (_speaker(value) in ROLES and not is_mail) or _is_unnamed_turn(value)
    return is_turn or _is_item(value) or is_part or _inside(value) is not None or _is_api_response(value)


def _is_unnamed_turn(value: dict[str, Any]) -> bool:
    """Whether the value is a turn with no role, which Gemini allows."""
    parts = value.get("parts") if len(value) == 1 else None
    return isinstance(parts, list) and bool(parts) and all(isinstance(p, dict) and "text" in p for p in parts)


def _is_api_response(value: dict[str, Any]) -> bool:
    """Whether the value is an API's response, even one that failed or was blocked and so holds no reply."""
    candidates = value.get("candidates") if isinstance(value.get("candidates"), list) else None
    return (
        value.get("object") in ("response", "chat.completion", "chat.completion.chunk", "text_completion")
        or (isinstance(value.get("choices"), list) and "usage" in value)
        or any(isinstance(one, dict) and {"finishReason", "finish_reason"} & set(one) for one in candidates or ())
        or "promptFeedback" in value
        or {"status_code", "body"} <= set(value)
        or (isinstance(value.get("error"), dict) and "message" in value["error"] and set(value) <= {"error", "type"})
    )


def _is_exchange(value: Any) -> bool:
    """A question and its answer, as a chat's history may list them."""
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _is_pair(value: list[Any]) -> bool:
    """Whether the value is `[role, text]`, LangChain's short form of a message."""
    return _is_exchange(value) and value[0] in ROLES


def _is_item(value: dict[str, Any]) -> bool:
    """Whether it is a call, a result or a thought that stands by itself, as in a Responses list."""
    kind = str(value.get("type"))
    is_tools = kind.endswith(("_call", "_call_output", "tool_use")) and {"id", "call_id"}.intersection(value)
    return bool(is_tools or (kind in THOUGHTS and {"summary", "signature", "data"}.intersection(value)))


def _unwrapped(message: dict[str, Any]) -> dict[str, Any]:
    """A message's fields, which LangChain keeps under `kwargs` or `data`."""
    if isinstance(message.get("kwargs"), dict) and isinstance(message.get("id"), list) and message["id"]:
        return {"type": str(message["id"][-1])} | message["kwargs"]
    if "message.role" in message:  # as OpenInference flattens it
        return under(unflattened(message), "message")
    return {"type": message.get("type")} | message["data"] if isinstance(message.get("data"), dict) else message


def _speaker(message: dict[str, Any]) -> str | None:
    message = _unwrapped(message)
    if not any(key in message for key in _CONTENT_KEYS):
        return None
    if named := message.get("role") or message.get("from"):
        return str(named).lower()
    kind = str(message.get("type")).lower().removesuffix("chunk").removesuffix("message")
    return kind if kind in ROLES and "content" in message else None


def _inside(envelope: dict[str, Any]) -> Any:
    """What a request or a response is wrapped around, if the value is one."""
    for key in ("choices", "candidates", "generations"):
        found = envelope.get(key)
        found = found[0] if isinstance(found, list) and len(found) == 1 and isinstance(found[0], list) else found
        replies = found if isinstance(found, list) else []
        if replies and all(isinstance(one, dict) and _inside(one) is not None for one in replies):
            return replies
    for key in _WRAPPED_KEYS:
        if is_chat(envelope.get(key)):
            return envelope[key]
    if isinstance(envelope.get("kwargs"), dict) and "lc" in envelope:
        return envelope["kwargs"]
    if isinstance(envelope.get("text"), str) and {"finish_reason", "generation_info"}.intersection(envelope):
        return envelope["text"]
    if isinstance(envelope.get("response"), str) and {"model", "done"} <= set(envelope):  # Ollama's
        return envelope["response"]
    return None


def _add(chat: Chat, value: Any, role: str) -> None:
    if isinstance(value, list) and _is_pair(value):
        _add_content(chat, ROLES[value[0]], value[1])
    elif isinstance(value, list) and all(_is_exchange(item) and not _is_pair(item) for item in value):
        for question, answer in value:
            _add_content(chat, "user", question)
            _add_content(chat, "assistant", answer)
    elif isinstance(value, list):
        if sum(isinstance(item, list) and not _is_pair(item) for item in value) > 1:
            raise ConfTunerError("the cell holds several conversations. Name one by its path, which may end in [0]")
        for index, item in enumerate(value):
            try:
                _add(chat, item, role)
            except ConfTunerError as error:
                raise ConfTunerError(f"at [{index}], {error}") from error
    elif not isinstance(value, dict):
        _add_content(chat, role, value)
    else:
        chat.is_cut_off |= _says_cut_off(_unwrapped(value))
        if speaker := _speaker(value):
            _add_message(chat, speaker, _unwrapped(value))
        elif _is_unnamed_turn(value):
            _add_content(chat, role, value["parts"])
        elif _is_item(value) or value.get("type") in TEXTS:
            _add_content(chat, "assistant" if _is_item(value) else role, [value], goes_on=True)
        else:
            _add_envelope(chat, value, role)


def _says_cut_off(value: dict[str, Any]) -> bool:
    places = (value, *(value.get(key) for key in ("response_metadata", "generation_info", "incomplete_details")))
    keys = ("finish_reason", "finishReason", "stop_reason", "stopReason", "reason")
    return any(str(p.get(key)).lower() in _CUT_OFF for p in places if isinstance(p, dict) for key in keys)


def _add_envelope(chat: Chat, envelope: dict[str, Any], role: str) -> None:
    if (inside := _inside(envelope)) is None and _is_api_response(envelope):
        raise ConfTunerError("the API's response holds no reply. The call may have failed, or been blocked")
    if inside is None:
        raise ConfTunerError("expected a list of messages, each with a role and a content")
    if isinstance(inside, list) and len(inside) > 1 and {"choices", "candidates", "generations"}.intersection(envelope):
        raise ConfTunerError("the response holds several replies. Name one by its path, as in response.choices[0]")
    settings = envelope.copy()
    for key in ("config", "toolConfig"):
        settings |= envelope[key] if isinstance(envelope.get(key), dict) else {}
    systems = [read_system(item) for key, item in settings.items() if key.lower() in SYSTEM_KEYS and not is_blank(item)]
    if role == "assistant":
        chat.instructions += systems
    else:
        for system in systems:
            _add_content(chat, "system", system)
        chat.tools += [*read_tools(settings.get("tools")), *read_tools(settings.get("functions"))]
    _add(chat, inside, role)


def _add_message(chat: Chat, speaker: str, message: dict[str, Any]) -> None:
    role, extra = ROLES.get(speaker, speaker), read_object(message.get("additional_kwargs")) or {}
    if media := [key for key in ("audio", "images", "experimental_attachments") if message.get(key) or extra.get(key)]:
        raise ConfTunerError(f"a message has {media[0]}, and only text can be read. Remove it")
    texts = [*map(message.get, _TEXT_KEYS), extra.get("refusal")]
    content: Any = next((item for item in texts if item not in (None, "", [])), "")
    if (invoked := _listed(message.get("toolInvocations"))) and not message.get("parts"):  # as Vercel's UI keeps them
        content = [*({"type": "tool-invocation", "toolInvocation": call} for call in invoked), *_listed(content)]
    calls = _listed(unpacked(message.get("tool_calls") or message.get("toolCalls")))
    calls = calls + _listed(message.get("invalid_tool_calls"))
    calls = calls or _listed(message.get("function_call") or extra.get("tool_calls") or extra.get("function_call"))
    if name := message.get("function_call_name"):
        calls = [{"name": name, "arguments": message.get("function_call_arguments_json")}]
    if speaker == "function_call":  # ShareGPT writes the call as the turn's text
        calls, content = _listed(unpacked(content)), ""
    chat.left_out["hidden reasoning"] += bool(message.get("reasoning_content"))
    if role == "tool" and not message_parts.has_results(content):
        identity = {key: message[key] for key in ("tool_call_id", "name") if message.get(key)}
        chat.turns.append({"role": "tool", "content": message_parts.result_text(content)} | identity)
        return
    before = len(chat.turns)
    _add_content(chat, role, content)
    # LangChain gives a call both as a block of the content and under `tool_calls`.
    if calls and not any("tool_calls" in turn for turn in chat.turns[before:]):
        chat.turns[-1]["tool_calls"] = list(map(read_call, calls))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _add_content(chat: Chat, role: str, content: Any, goes_on: bool = False) -> None:
    """Add one speaker's parts, as a turn. Tools' results among them become turns of their own."""
    before = len(chat.turns)

    def turn() -> Message:
        if not (chat.turns and chat.turns[-1]["role"] == role and (goes_on or len(chat.turns) > before)):
            chat.turns.append({"role": role, "content": ""})
        return chat.turns[-1]

    has_text, parts = False, content if isinstance(content, list) else [content]
    for kind, piece in (found for part in parts for found in read_part(part)):
        if kind == "thought":
            chat.left_out["hidden reasoning"] += piece
        elif kind == "call":
            turn().setdefault("tool_calls", []).append(piece)
        elif kind == "result":
            chat.turns.append(piece)
        else:
            own = turn()
            # A reply's blocks are pieces of one text, which a citation may cut in mid-sentence.
            own["content"] += "\n" * bool(role != "assistant" and (own["content"] or has_text)) + piece
            has_text = True
    if len(chat.turns) == before and not goes_on:
        turn()


def read_system(value: Any) -> str:
    """The text of a system prompt that is given as a vendor's blocks or as messages."""
    blocks = unpacked(value)
    blocks = blocks.get("parts") if isinstance(blocks, dict) else blocks
    listed = blocks if isinstance(blocks, list) else []
    if any(isinstance(block, dict) and ("text" in block or block.get("type") == "text") for block in listed):
        return "\n".join(piece for block in listed for kind, piece in read_part(block) if kind == "text")
    if is_chat(blocks):
        return "\n\n".join(turn["content"] for turn in to_chat(blocks, "system").turns)
    return value if isinstance(value, str) else read_context(value)


def columns_in(name: str, inside: dict[str, Any]) -> dict[str, Any] | None:
    """The keys of a tracing tool's object in the column `name`, as `name.key`. None if it is a message or data."""
    if column_key(name) == "outputs":
        is_envelope = not is_chat(inside) and bool(set(OUTPUT_KEYS).intersection(inside))
    elif column_key(name) == "attributes":  # a span's
        is_envelope = any(str(key).startswith(("llm", "gen_ai")) for key in inside)
    else:
        is_envelope = not is_chat(inside) or "messages" in inside or "input" in inside
    return {f"{name}.{key}": item for key, item in unflattened(inside).items()} if is_envelope else None
