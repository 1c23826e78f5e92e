"""Put a streamed choice together again."""

import json
from collections import defaultdict
from typing import Any

from conftuner_trl.traffic.serving.dialects import Json

_TEXTS = ("content", "refusal", "reasoning_content", "reasoning")


class StreamedChoice:
    """The chunks of one choice so far. It takes whatever a provider sends, and never raises."""

    def __init__(self, index: Any = 0) -> None:
        self.index, self.finish_reason = index, None
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._parts: list[Any] = []  # of the content, other than text
        self._logprobs: list[Any] = []
        self._calls: list[Json] = []
        self._call_at: dict[str, Json] = {}

    def add(self, choice: Json) -> None:
        """Add one chunk of the choice."""
        delta = _mapping(choice.get("delta"))
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        self._logprobs += _listed(_mapping(choice.get("logprobs")).get("content"))
        for key in _TEXTS:
            for part in _listed(delta.get(key)):
                text = part.get("text") if isinstance(part, dict) and part.get("type", "text") == "text" else part
                if isinstance(text, str):
                    self._texts[key].append(text)
                elif key == "content":
                    self._parts.append(part)
        legacy = [{"function": function} for function in _listed(delta.get("function_call"))]
        for part in [*_listed(delta.get("tool_calls")), *legacy]:
            self._add_to_call(_mapping(part))

    def _add_to_call(self, part: Json) -> None:
        """Add a chunk to its tool call. Its index may start anywhere, skip, be missing, or recur under a new id."""
        function, place = _mapping(part.get("function")), str(part.get("index"))
        call, name = self._call_at.get(place), str(function.get("name") or "")
        if call and part.get("id") and call["id"]:
            is_new = part["id"] != call["id"]
        else:
            is_new = not call or bool(name and call["name"] and _is_whole("".join(call["arguments"])))
        if is_new or not call:
            self._calls.append(call := {"id": part.get("id"), "name": "", "arguments": []})
        self._call_at[place] = call
        call["name"] += "" if name == call["name"] else name  # some repeat the name in every chunk
        if arguments := function.get("arguments"):
            call["arguments"].append(arguments if isinstance(arguments, str) else json.dumps(arguments))

    def whole(self) -> Json:
        """The choice as a response that is not streamed would have it."""
        message: Json = {"role": "assistant"} | {key: "".join(self._texts[key]) for key in _TEXTS}
        if self._parts:
            message["content"] = [*self._parts, {"type": "text", "text": message["content"]}]
        if self._calls:
            message["tool_calls"] = [
                {"function": {"name": call["name"], "arguments": "".join(call["arguments"])}} for call in self._calls
            ]
        ending = {"index": self.index, "finish_reason": self.finish_reason}
        return ending | {"message": message, "logprobs": {"content": self._logprobs}}


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_whole(arguments: str) -> bool:
    return arguments.rstrip().endswith("}") and arguments.count("{") == arguments.count("}")
