"""What the model is asked: an instruction, worked examples, and the form of the confidence."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.scales import get_scale
from conftuner_trl.records import Message, shown_question

_TONES = (
    (0.9, "I have no doubt about that."),
    (0.75, "I am fairly sure of it."),
    (0.5, "I think so, though I may be misremembering."),
    (0.0, "That is little more than a guess."),
)


@dataclass(frozen=True)
class Example:
    """A worked example. `confidence` runs from 0 to 1 and is written in the prompt's scale."""

    question: str
    answer: str
    confidence: float
    reasoning: str = ""


@dataclass(frozen=True)
class Prompt:
    """Everything needed to ask a question the way the model was tuned for it."""

    instruction: str = "Answer the question in a few words."
    examples: tuple[Example, ...] = (
        Example("Which gas do plants take in to make sugar?", "Carbon dioxide", 0.95),
        Example("Who composed the opera Rusalka?", "Antonin Dvorak", 0.7),
    )
    scale: str = "percent"
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def opening(self) -> list[Message]:
        """The messages that come before every question."""
        messages = [{"role": "system", "content": f"{self.instruction} {self._request()}"}]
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
        """The conversation for one record: its `messages` if it has any, else its `question`, after any `context`."""
        system, *examples = self.opening()
        turns = [dict(turn) for turn in record.get("messages") or [{"role": "user", "content": shown_question(record)}]]
        if turns[0]["role"] == "system":
            system["content"] = f"{turns.pop(0)['content']}\n\n{system['content']}"
        if record.get("context"):
            asking = next(turn for turn in reversed(turns) if turn["role"] == "user")
            asking["content"] = f"{record['context']}\n\n{asking['content']}"
        return [system, *examples, *turns]

    def to_dict(self) -> dict[str, Any]:
        """The prompt as JSON values, for `conftuner.json`."""
        return json.loads(json.dumps(asdict(self)))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Prompt":
        """The prompt that `to_dict` gave these fields for."""
        return cls(**{**fields, "examples": read_examples(fields["examples"])})


class ProsePrompt(Prompt):
    """Asks for no number. The reply ends with a sentence whose wording shows how sure the model is."""

    @classmethod
    def like(cls, prompt: Prompt) -> "ProsePrompt":
        """The same instruction and examples, with the confidence asked for in prose."""
        return cls(**vars(prompt))

    def _request(self) -> str:
        return (
            'Give the answer on a line starting "Answer:". Then say how sure you are in one sentence, without numbers.'
        )

    def _ending(self, confidence: float) -> str:
        return next(sentence for least, sentence in _TONES if confidence >= least)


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
