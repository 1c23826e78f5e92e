"""The parts of a message, and the tools beside it. Each known form is read exactly, and any other is refused.

The forms are those of OpenAI, Anthropic, Gemini, Bedrock's Converse, OpenInference, OpenTelemetry and Vercel's AI SDK.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal

from conftuner_trl.data.cells import as_json, read_verbatim
from conftuner_trl.data.files import is_blank
from conftuner_trl.data.messages import read_tools, tool_call
from conftuner_trl.errors import ConfTunerError

# What a part gives: some text, whether a thought has any, a call in OpenAI's form, or a tool's turn.
Piece = tuple[Literal["text", "thought", "call", "result"], Any]
TEXTS = ("text", "input_text", "output_text", "refusal")
THOUGHTS = ("reasoning", "thinking", "redacted_thinking", "redacted-reasoning", "reasoningContent")
_DOCUMENTS = ("document", "search_result", "searchResult", "guardContent", "citationsContent")
# These mark a place for a cache or a user interface, and the model is shown nothing of them.
_MARKERS = ("cachePoint", "step-start", "source", "source-url", "source-document")
_CALLS = ("_call", "Call", "tool_use", "toolUse", "tool-call")
_RESULTS = tuple("_output _call_response tool_result toolResult tool-result functionResponse function_response".split())
_CALL_IDS = ("tool_use_id", "call_id", "toolUseId", "toolCallId")
# Gemini and Bedrock give a part no `type`, and put its fields under the type's name.
_MEDIA = ("image", "video", "audio", "inlineData", "inline_data", "fileData", "file_data")
_FLATTENED = re.compile(
    r"((?:.*?\.)??(?:llm\.(?:(?:in|out)put_messages|tools)|message\.(?:contents|tool_calls)))\.(\d+)\.(.+)"
)
_NOTES_ON_TEXT = {"text", "thought", "thoughtSignature", "thought_signature", "cache_control", "annotations", "index"}


def read_part(part: Any) -> Iterator[Piece]:
    """What one part of a message's content holds."""
    kind, block = _kind(part)
    if kind in THOUGHTS:
        yield "thought", any(block.get(key) for key in ("summary", "content", "thinking", "text", "reasoningText"))
    elif kind.endswith(_CALLS):
        yield "call", read_call(block)
        found = block.get("results") or block.get("outputs") or block.get("output") or ""
        if found or kind.endswith("_search_call"):  # the API ran this tool itself
            yield "result", _tool_turn(found)
    elif kind.endswith(_RESULTS):
        keys = ("content", "output", "response", "result", "server_tool_call_response")
        called = _first(block, _CALL_IDS) or (block.get("id") if kind.endswith("_call_response") else None)
        yield "result", _tool_turn(next((block[key] for key in keys if key in block), ""), called)
    elif "toolCallId" in (call := block.get("toolInvocation") or block):  # Vercel's UI keeps a call with its result
        yield "call", read_call({"toolName": kind.removeprefix("tool-")} | call)
        if outcome := [call[key] for key in ("output", "result", "errorText") if key in call]:
            yield "result", _tool_turn(outcome[0], call["toolCallId"])
    elif kind not in _MARKERS and not kind.startswith("data-"):
        yield "text", part_text(part)


def _kind(part: Any) -> tuple[str, dict[str, Any]]:
    """A part's type and its fields."""
    if not isinstance(part, dict):
        return "text", {}
    part = under(part, "message_content")
    if "type" in part or part.get("thought") is True:
        return str(part.get("type", "thinking")), part
    for key, fields in part.items():
        is_known = key in (*THOUGHTS, *_DOCUMENTS, *_MARKERS, *_MEDIA) or str(key).endswith((*_CALLS, *_RESULTS))
        if is_known and isinstance(fields, dict) and "text" not in part:
            return key, fields
    return "text" if "text" in part else "object", part


def under(value: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The fields that OpenInference keeps under a prefix, as dotted keys or nested. Without it, the value itself."""
    if set(value) == {prefix} and isinstance(value[prefix], dict):
        return value[prefix]
    return {str(key).removeprefix(f"{prefix}."): item for key, item in value.items()}


def unflattened(row: dict[str, Any]) -> dict[str, Any]:
    """The row with a span's lists put together: `llm.input_messages.0.message.role` is in `llm.input_messages`."""
    lists: dict[str, dict[int, dict[str, Any]]] = {}
    others = {}
    for key, value in row.items():
        if not (found := _FLATTENED.fullmatch(str(key))):
            others[key] = value
        elif not is_blank(value):
            lists.setdefault(found[1], {}).setdefault(int(found[2]), {})[found[3]] = value
    if isinstance(nested := others.get("llm"), dict):  # as Phoenix exports a span
        others |= {f"llm.{key}": nested[key] for key in ("input_messages", "output_messages", "tools") if key in nested}
    if len(others) == len(row) and not lists:
        return row
    return others | {name: [unflattened(items[i]) for i in sorted(items)] for name, items in lists.items()}


def _first(value: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next(filter(None, map(value.get, keys)), None)


def part_text(part: Any) -> str:
    """The text of a part that is text or a document."""
    if not isinstance(part, dict):
        return read_verbatim(part) or ""
    kind, block = _kind(part)
    if kind == "text" and "type" not in block and not set(block) <= _NOTES_ON_TEXT:
        return as_json(block)  # an application's own object, all of which the answering model was given
    texts = [block[key] for key in ("text", "refusal", "content") if isinstance(block.get(key), str)]
    if texts and kind not in _DOCUMENTS and (kind in TEXTS or "text" in block):
        return read_verbatim(texts[0]) or ""
    source = block["source"] if isinstance(block.get("source"), dict) else block
    inner = source.get("data") if source.get("type") == "text" else _first(source, ("content", "text"))
    if kind in _DOCUMENTS and inner:
        blocks = inner if isinstance(inner, list) else [inner["text"] if isinstance(inner, dict) else inner]
        return "\n".join(map(part_text, [*filter(None, map(block.get, ("title", "name", "context"))), *blocks]))
    named = f"with the keys {', '.join(map(str, block)):.60}" if kind == "object" else f"of type {kind!r:.40}"
    raise ConfTunerError(f"a message has a part {named}, and only text can be read. Remove it")


def has_results(content: Any) -> bool:
    """Whether a tool's message is a list of several calls' results, as opposed to one call's result."""
    return isinstance(content, list) and bool(content) and all(_kind(part)[0].endswith(_RESULTS) for part in content)


def _tool_turn(result: Any, called: str | None = None) -> dict[str, Any]:
    return {"role": "tool", "content": result_text(result)} | ({"tool_call_id": called} if called else {})


def result_text(content: Any) -> str:
    """A tool's result, which may be any JSON."""
    is_wrapped = isinstance(content, dict) and set(content) - {"providerOptions"} == {"type", "value"}
    if is_wrapped and content["type"] in ("text", "json", "error-text", "error-json", "content"):
        return result_text(content["value"])

    def is_block(part: Any) -> bool:
        is_bare = isinstance(part, dict) and set(part) in ({"text"}, {"json"})
        kind, block = _kind(part)
        return is_bare or kind in (*_DOCUMENTS, *_MEDIA) or (kind in TEXTS and "type" in block)

    if isinstance(content, list) and all(map(is_block, content)):
        return "\n".join(as_json(part["json"]) if "json" in part else part_text(part) for part in content)
    return as_json(content) if isinstance(content, dict | list) else part_text(content)


def read_call(call: Any) -> dict[str, Any]:
    """A tool call in any vendor's form, as chat templates take it."""
    call = under(call, "tool_call") if isinstance(call, dict) else {}
    function = call.get("function") or call.get("custom") or under(call, "function")
    name = _first(function, ("name", "toolName")) if isinstance(function, dict) else None
    if not name and str(call.get("type")).endswith("_search_call"):
        name = call["type"].removesuffix("_call")
    if not isinstance(name, str):
        raise ConfTunerError("a tool call needs a function with a name")
    arguments = _first(function, ("arguments", "args", "input", "parameters", "action", "queries", "server_tool_call"))
    return tool_call(_first(call, (*_CALL_IDS, "id")), name, arguments)


def read_tool(tool: dict[str, Any]) -> list[dict[str, Any]]:
    """The definitions in one item of a vendor's list of tools, in the form of OpenAI's chat completions."""
    wrappers = ("json_schema", "toolSpec", "functionDeclarations", "function_declarations")
    if inside := _first(under(tool, "tool"), wrappers):
        return read_tools(inside if isinstance(inside, list) else [inside])
    if "name" not in tool or tool.get("type") not in (None, "function", "custom"):
        return [] if "cachePoint" in tool else [tool]
    fields = {key: item for key, item in tool.items() if key != "type"}
    for key in {"input_schema", "inputSchema"}.intersection(fields):
        schema = fields.pop(key)
        fields["parameters"] = schema["json"] if isinstance(schema, dict) and set(schema) == {"json"} else schema
    return [{"type": "function", "function": fields}]
