"""Tell a reasoning model's thought from its answer."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from os.path import commonprefix

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.json_replies import json_values

THINK, END_THINK = "<think>", "</think>"
# What opens and closes a thought in a reply whose tokenizer we lack, as in a log.
KNOWN_TAGS = {
    THINK: END_THINK,
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_THOUGHT, _ANSWER = "\U0010fffb", "\U0010fffc"


def after_thinking(text: str) -> str:
    """The text after any thinking block."""
    outside = _outside_json(text)
    return text[max((outside.rfind(end) + len(end) for end in KNOWN_TAGS.values() if end in outside), default=0) :]


def after_thought_block(text: str) -> str:
    """The text after a thought that opens it and is closed. A closing tag alone, or a later block, hides nothing."""
    for start, end in KNOWN_TAGS.items():
        if text.lstrip().startswith(start) and end in text:
            return text.partition(end)[2]
    return text


def is_thinking(text: str) -> bool:
    """Whether the text ends inside a thinking block."""
    rest = _outside_json(after_thinking(text))
    return any(start in rest for start in KNOWN_TAGS)


def _outside_json(text: str) -> str:
    """The text with its JSON blanked out, since a tag inside a string is only text."""
    if not any(tag in text for pair in KNOWN_TAGS.items() for tag in pair):
        return text
    characters = list(text)
    for found in json_values(text):
        characters[found.start : found.end] = " " * (found.end - found.start)
    return "".join(characters)


@dataclass(frozen=True)
class ThoughtTags:
    """How one model sets its thought apart.

    Attributes:
        start: the text before a thought.
        end: the text between a thought and the answer.
        no_thought: the text before an answer that has no thought. Only a model with channels writes any.
    """

    start: str = THINK
    end: str = END_THINK
    no_thought: str = ""

    @classmethod
    def of(cls, render: Callable[..., str], added_tokens: Collection[str]) -> "ThoughtTags":
        """The tags that a chat template writes around a thought, or else a pair that the tokenizer has tokens for."""
        asked, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}
        thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
        try:
            with_thought, without = (render([asked, turn], to_answer=False) for turn in (answer | thought, answer))
        except ConfTunerError:
            with_thought = without = ""
        if found := re.match(f"(.*){_THOUGHT}(.*\\S.*){_ANSWER}", with_thought, re.S):
            prompt, end = commonprefix([render([asked]), found[1]]), found[2].strip()
            # Where the prompt opens the thought itself, the tag is the last one in it.
            start = found[1][len(prompt) :].strip() or re.split(r"(?=[<\[])", prompt)[-1].strip()
            no_thought = without.partition(_ANSWER)[0][len(prompt) :].strip() if without.startswith(prompt) else ""
            return cls(start, end, no_thought if end.endswith(no_thought) and no_thought != end else "")
        closing = (token for token in added_tokens if re.search(r"(?i)(?:/|end_).*(?:think|thought|reason)", token))
        pairs = {re.sub("/", "", end).replace("end_", "start_").replace("END_", "START_"): end for end in closing}
        known = {start: end for start, end in KNOWN_TAGS.items() if end in added_tokens}
        offered = known | {start: end for start, end in sorted(pairs.items()) if start in added_tokens}
        return cls(*next(iter(offered.items()), ()))

    def standardised(self, text: str) -> str:
        """The model's text with `<think>` and `</think>` for its own tags, and without a tag that is half written."""
        for own, standard in ((self.start, THINK), (self.end, END_THINK), (self.no_thought, "")):
            text = text.replace(own, standard) if own else text
        unfinished = (tag[:length] for tag in (self.end, self.start, self.no_thought) for length in range(3, len(tag)))
        return text.removesuffix(max(filter(text.endswith, unfinished), key=len, default=""))
