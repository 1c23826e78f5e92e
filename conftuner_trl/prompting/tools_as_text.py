"""Write tools, their calls and their results as text, for a chat template that would drop them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.json_replies import with_calls
from conftuner_trl.records import Message

Render = Callable[[Sequence[Message], Any], str]


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template shows: tools' `definitions`, a call with its result, and `several` calls beside text."""

    definitions: bool
    calls: bool
    several: bool

    @classmethod
    def of(cls, render: Render) -> "ToolSupport":
        """Find what a chat template supports, by rendering trial conversations and looking for their words."""

        def shows(turns: list[Message], words: list[str], tools: Any = None) -> bool:
            try:
                rendered = render([{"role": "user", "content": "?"}, *turns], tools)
            except ConfTunerError:
                return False
            return all(word in rendered for word in words)

        def exchange(content: str, names: list[str]) -> tuple[list[Message], list[str]]:
            # Mistral's templates want an id of nine letters and digits.
            calls = [
                {"id": f"{n:0>9}", "type": "function", "function": {"name": n, "arguments": {"a": f"{n}1"}}}
                for n in names
            ]
            results = [{"role": "tool", "tool_call_id": f"{n:0>9}", "name": n, "content": f"{n}2"} for n in names]
            words = [content, *(name + digit for name in names for digit in "12")]
            return [{"role": "assistant", "content": content, "tool_calls": calls}, *results], words

        described = {"name": "quill", "description": "?", "parameters": {"type": "object", "properties": {}}}
        definitions = shows([], ["quill"], [{"type": "function", "function": described}])
        return cls(definitions, shows(*exchange("", ["quill"])), shows(*exchange("inkwell", ["quill", "nib"])))

    def fitted(self, messages: Sequence[Message]) -> list[Message]:
        """The messages, with calls and results as text if the template would lose any of them."""
        calling = [turn for turn in messages if turn.get("tool_calls")]
        is_simple = all(len(turn["tool_calls"]) == 1 and not turn["content"].strip() for turn in calling)
        if (self.calls and (self.several or is_simple)) or not (calling or any(t["role"] == "tool" for t in messages)):
            return list(messages)
        turns: list[Message] = []
        for turn in messages:
            role, text = turn["role"], with_calls(turn["content"], turn.get("tool_calls", ()))
            if role == "tool":
                role, text = "user", f"Result of {turn.get('name') or 'the call'}:\n{text}"
            if turns and turns[-1]["role"] == role:  # some templates insist that the speakers take turns
                turns[-1]["content"] += f"\n\n{text}"
            else:
                turns.append({"role": role, "content": text})
        return turns

    @staticmethod
    def with_definitions(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
        """The messages, with the tools' definitions at the end of the first."""
        listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        return [
            messages[0] | {"content": f"{messages[0]['content']}\n\nTools that can be called:\n{listed}"},
            *messages[1:],
        ]
