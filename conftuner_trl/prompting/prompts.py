"""What the model is asked: an instruction, worked examples, and the form of the confidence."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.replies import Reply, parse_reply
from conftuner_trl.prompting.scales import get_scale
from conftuner_trl.records import Message, shown_question

PLACEHOLDER = r"\{(\w[\w .-]*)\}"


@dataclass(frozen=True)
class Example:
    """A worked example. `confidence` runs from 0 to 1 and is written in the prompt's scale."""

    question: str
    answer: str
    confidence: float
    reasoning: str = ""


@dataclass(frozen=True)
class Prompt:
    """Everything needed to ask a question the way the model was tuned for it.

    With an `instruction` of None there is no system message, and the model is to state its confidence unasked.
    So it is with one that is `verbatim`. Any other is followed by our request for a confidence.
    """

    instruction: str | None = "Answer the question in a few words."
    examples: tuple[Example, ...] = (
        Example("Which gas do plants take in to make sugar?", "Carbon dioxide", 0.95),
        Example("Who composed the opera Rusalka?", "Antonin Dvorak", 0.7),
    )
    scale: str = "percent"
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    verbatim: bool = field(default=False, kw_only=True)

    # Whether rows reach the model as they are, and the confidence is asked for only after the reply.
    from_application: ClassVar[bool] = False
    # What a reply puts before its answer, and the texts at which a server ends it, to give the confidence apart.
    answer_label: ClassVar[str] = "Answer: "
    stop: ClassVar[tuple[str, ...]] = ("\nConfidence:",)

    @property
    def asks_for_confidence(self) -> bool:
        """Whether the system message has our request for one."""
        return self.instruction is not None and not self.verbatim

    def read(self, response: str) -> Reply:
        """The parts of a reply to this prompt."""
        return parse_reply(response, self.scale)

    def opening(self) -> list[Message]:
        """The system and few-shot messages that come before every question."""
        system = self.instruction if self.verbatim else f"{self.instruction} {self._request()}"
        messages: list[Message] = [] if self.instruction is None else [{"role": "system", "content": system}]
        for example in self.examples:
            lines = [example.reasoning, f"Answer: {example.answer}", self._ending(example.confidence)]
            messages.append({"role": "user", "content": example.question})
            messages.append({"role": "assistant", "content": "\n".join(filter(None, lines))})
        return messages

    def _request(self) -> str:
        request = f"Then say how likely your answer is to be right, {get_scale(self.scale).request}."
        if not self.examples:
            request += ' End with two lines, one starting "Answer:" and one starting "Confidence:".'
        return request

    def _ending(self, confidence: float) -> str:
        return get_scale(self.scale).write(confidence)

    def messages(self, record: Mapping[str, Any]) -> list[Message]:
        """The conversation for one record: its `messages` if it has any, else its `question`, after any `context`.

        A record's `row_opening`, its prompt variant, replaces the system and few-shot messages.
        """
        turns = _with_context(
            record.get("messages") or [{"role": "user", "content": shown_question(record)}], record.get("context")
        )
        return _conversation(record, self.opening(), turns)

    def to_dict(self) -> dict[str, Any]:
        """The prompt as JSON values, for `conftuner.json`."""
        fields = asdict(self)
        if not self.verbatim:  # stored runs are known by a digest of the other fields
            del fields["verbatim"]
        return json.loads(json.dumps(fields))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Prompt":
        """The prompt that `to_dict` gave these fields for."""
        return (OwnPrompt if "template" in fields else cls)(**{**fields, "examples": read_examples(fields["examples"])})


def _with_context(messages: Iterable[Message], context: str | None) -> list[Message]:
    """A copy of the messages, with any context before the user's last."""
    turns = [dict(turn) for turn in messages]
    if turns and context:
        asking = next(turn for turn in reversed(turns) if turn["role"] == "user")
        asking["content"] = f"{context}\n\n{asking['content']}"
    return turns


def _conversation(record: Mapping[str, Any], usual_opening: list[Message], turns: list[Message]) -> "Conversation":
    """The opening messages (`row_opening`, or else the usual ones), then the turns. Two system messages become one."""
    opening = usual_opening if record.get("row_opening") is None else list(map(dict, record["row_opening"]))
    if turns[0]["role"] == "system":
        system = turns.pop(0)
        if opening and opening[0]["role"] == "system":
            system["content"] += f"\n\n{opening.pop(0)['content']}"
        opening.insert(0, system)
    return Conversation([*opening, *turns], record.get("tools") or None)


class Conversation(list[Message]):
    """Messages, with the tools that the application offers the model."""

    def __init__(self, messages: Iterable[Message], tools: list[dict[str, Any]] | None = None) -> None:
        super().__init__(messages)
        self.tools = tools


@dataclass(frozen=True)
class OwnPrompt(Prompt):
    """The application's own prompt: a row's `messages` reach the model exactly as given.

    Attributes:
        instruction: the system message for a row that has columns and no `messages`.
        template: such a row's user message, with `{column}` for each column's text. By default, its context, its
            question and any options.
    """

    instruction: str | None = ""
    examples: tuple[Example, ...] = ()
    template: str | None = None
    from_application: ClassVar[bool] = True
    answer_label: ClassVar[str] = ""
    stop: ClassVar[tuple[str, ...]] = ()

    def read(self, response: str) -> Reply:
        """Parse a reply, keeping all of it as the body to rate. Any confidence that it states is ignored."""
        return replace(super().read(response), body=response, confidence=None)

    def opening(self) -> list[Message]:
        """The system message, if there is one."""
        return [{"role": "system", "content": self.instruction}] if self.instruction else []

    def messages(self, record: Mapping[str, Any]) -> list[Message]:
        """The record's own conversation, or else the one that its columns make."""
        given = _with_context(record.get("messages") or (), record.get("context"))
        if given:
            return _conversation(record, [], given)
        return _conversation(record, self.opening(), [{"role": "user", "content": self._asked(record)}])

    def _asked(self, record: Mapping[str, Any]) -> str:
        if self.template is None:
            return "\n\n".join(filter(None, [record.get("context"), shown_question(record)]))
        values = {
            **record,
            **record.get("columns", {}),
            "choices": shown_question({"choices": record.get("choices")})[1:],
        }

        def cell(found: re.Match[str]) -> str:
            if found[1] not in values:
                raise ConfTunerError(
                    f"user_template has {found[0]}, which is no column of the row with id {record.get('id')}."
                )
            return "" if values[found[1]] is None else str(values[found[1]])

        # One pass, so that braces in a cell stay text. So do the template's own, as in an example of JSON.
        return re.sub(PLACEHOLDER, cell, self.template)


def read_examples(entries: list[dict[str, Any]]) -> tuple[Example, ...]:
    """Examples as a recipe lists them."""
    examples = []
    for number, entry in enumerate(entries, 1):
        try:
            example = Example(**entry)
            valid = 0 <= example.confidence <= 1 and type(example.answer) in (str, int, float)
        except TypeError:
            valid = False
        if not valid:
            raise ConfTunerError(
                f"Example {number} is {entry!r}. Give it a question, an answer (in quotes if it is yes or no), "
                "a confidence from 0 to 1 and, optionally, reasoning."
            )
        examples.append(example)
    return tuple(examples)
