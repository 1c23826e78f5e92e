"""Turn conversations and replies into tokens, the same way for training as for generation."""

import re
import threading
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.json_replies import turn_with_calls
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.thoughts import END_THINK, KNOWN_TAGS, THINK, ThoughtTags
from conftuner_trl.records import Message

_BREAK = "\U0010fffd"
# The date that Llama's templates write when they are told none.
_FIXED_DATE = datetime(2024, 7, 26)
# Put before a chat template, this moves each system message into the user's turn that follows it.
_SYSTEM_IN_USER_TURN = """{%- set moved = namespace(turns=[], system='') -%}
{%- for turn in messages -%}
  {%- if turn['role'] == 'system' -%}
    {%- set moved.system = moved.system + turn['content'] + '\\n\\n' -%}
  {%- elif turn['role'] == 'user' and moved.system -%}
    {%- set moved.turns = moved.turns + [{'role': 'user', 'content': moved.system + turn['content']}] -%}
    {%- set moved.system = '' -%}
  {%- else -%}
    {%- set moved.turns = moved.turns + [turn] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = moved.turns %}
"""
# `split_special_tokens` changes the tokenizer itself, so threads take turns with it.
_TOKENIZER_LOCK = threading.Lock()


class ChatEncoder:
    """Renders the chat template up to the assistant's turn, and appends the reply's tokens itself.

    Rendering a finished assistant turn instead would not give what generation sees: some templates then drop the
    system message, trim a trailing space or leave out a thinking block.

    A template that ignores a system message gets its text in the first user turn. So does one that refuses it, unless
    conversations must reach the model `as_given`.

    Where a model's thought tags are special tokens, or of a form of its own, a decoded reply has `<think>` and
    `</think>` in their place.
    """

    def __init__(
        self, tokenizer: Any, chat_template_kwargs: dict[str, Any] | None = None, as_given: bool = False
    ) -> None:
        if not tokenizer.chat_template:
            raise ConfTunerError(
                f"{tokenizer.name_or_path} has no chat template. Use an instruction-tuned model, or set "
                "chat_template_path to a .jinja file."
            )
        self.tokenizer, self.as_given = tokenizer, as_given
        self.chat_template_kwargs = chat_template_kwargs or {}
        added = [token for token in tokenizer.get_added_vocab() if len(token.strip()) > 1]
        self._added = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self.special_tokens = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self._tags = tags = ThoughtTags.of(self.render, added)
        special = {token: tokenizer.added_tokens_decoder[token].content for token in self.special_tokens}
        self._in_tags = {token: text for token, text in special.items() if text in tags.start or text in tags.end}
        self._has_own_tags = bool(self._in_tags) or KNOWN_TAGS.get(tags.start) != tags.end
        # A template that writes the think tag leaves the model to close it. Replies are stored with that `think_tag`.
        asked = {"role": "user", "content": "?"}
        self.think_tag = f"{THINK}\n" if self.render([asked]).rstrip().endswith((tags.start, THINK)) else ""
        try:
            self._takes_system = _BREAK in self.render([{"role": "system", "content": _BREAK}, asked])
        except ConfTunerError:
            self._takes_system = as_given
        if not self._takes_system:  # so that whoever uses the saved tokenizer gets the same prompt
            tokenizer.chat_template = _changed(tokenizer.chat_template, lambda text: _SYSTEM_IN_USER_TURN + text)

    @cached_property
    def _tool_support(self) -> Any:
        from conftuner_trl.prompting.tools_as_text import ToolSupport  # only conversations with tools need it

        return ToolSupport.of(self.render)

    @classmethod
    def for_prompt(cls, tokenizer: Any, prompt: Prompt) -> "ChatEncoder":
        """The encoder of that prompt's conversations."""
        return cls(tokenizer, prompt.chat_template_kwargs, as_given=prompt.from_application)

    def fitted(self, messages: Sequence[Message]) -> list[Message]:
        """The messages in a form that the template takes. Calls and results that it can't show are written as text."""
        if any(turn.get("tool_calls") or turn["role"] == "tool" for turn in messages):
            messages = self._tool_support.fitted(messages)
        if self._takes_system or len(messages) < 2 or messages[0]["role"] != "system":
            return list(messages)
        system, first, *rest = messages  # an engine may have the model's own template
        return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]

    def render(self, messages: Sequence[Message], tools: Any = None, to_answer: bool = True) -> str:
        """The chat template's text for the messages, which ends where the reply starts if they are `to_answer`."""
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=tools,
                tokenize=False,
                add_generation_prompt=to_answer,
                **self.chat_template_kwargs,
            )
        except (TemplateError, TypeError) as error:
            raise ConfTunerError(
                f"The chat template refused the conversation: {error}. Correct the row's messages, or set "
                "chat_template_path to a template that takes them."
            ) from error

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The tokens that generation starts from. Text that spells a special token is encoded as ordinary text."""
        turns, tools = self.fitted(messages), getattr(messages, "tools", None)
        if tools and not self._tool_support.definitions:
            turns, tools = self._tool_support.with_definitions(turns, tools), None
        return self._encode(self.render(*self._defused([turns, tools])))

    def _defused(self, value: Any) -> Any:
        """The value with a break inside each special token that it spells: in a role, a content or a tool call."""
        if isinstance(value, dict):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._defused, value))
        if isinstance(value, str):
            return self._added.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value.replace(_BREAK, ""))
        return value

    def _encode(self, rendered: str) -> list[int]:
        pieces = rendered.split(_BREAK)
        return [token for piece in pieces for token in self._tokens(piece, False)]

    def _tokens(self, text: str, split_special_tokens: bool) -> list[int]:
        with _TOKENIZER_LOCK:
            return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=split_special_tokens)

    def answer(
        self,
        prompt: Prompt,
        messages: Sequence[Message],
        body: str,
        generated: Sequence[int] | None = None,
        tool_calls: list[dict[str, Any]] | None = None,
    ) -> list[int]:
        """A reply's tokens and one that closes it: the end token under an application's prompt, else a line break."""
        if prompt.from_application:
            return [*self.reply(messages, body, generated, tool_calls), self.tokenizer.eos_token_id]
        return self.body(body, generated)

    def reply(
        self,
        messages: Sequence[Message],
        text: str,
        generated: Sequence[int] | None = None,
        tool_calls: list[dict[str, Any]] | None = None,
    ) -> list[int]:
        """The tokens of a whole reply, without its end token.

        Those that were `generated` are kept if they spell the text. Tool calls are written as the chat template does.
        """
        if generated and self.decode(generated) == text:
            return list(generated[:-1] if generated[-1] in self.special_tokens else generated)
        if tool_calls and self._tool_support.fitted([turn := turn_with_calls(text, tool_calls)]) == [turn]:
            before, turn, tools = self._defused([self.fitted(messages), turn, getattr(messages, "tools", None)])
            asked, answered = self.render(before, tools), self.render([*before, turn], tools, to_answer=False)
            written = answered.removeprefix(asked)
            if written != answered and tool_calls[0]["function"]["name"] in written:
                tokens = self._encode(written.rstrip())
                return tokens[:-1] if tokens[-1] in self.special_tokens else tokens
        return self.written(text)

    def written(self, text: str) -> list[int]:
        """The tokens with which the model would write that reply, with its own tags around any thought."""
        if self.think_tag and "think>" not in text:  # a log or a server has dropped the thought that the prompt opens
            text = f"\n{END_THINK}\n\n{text}"
        text = text.removeprefix(self.think_tag)
        if not self._has_own_tags:
            return self.text(text)
        thought, closes, answer = text.partition(END_THINK)
        if not (closes and (self.think_tag or thought.startswith(THINK))):
            return self._tokens(self._tags.no_thought, False) + self.text(text)
        start, end = (self._tokens(tag, False) for tag in ("" if self.think_tag else self._tags.start, self._tags.end))
        return [*start, *self.text(thought.removeprefix(THINK)), *end, *self.text(answer)]

    def text(self, text: str, after: str = "") -> list[int]:
        """The tokens of `text` where it follows `after`, which keeps a tokenizer from adding a leading space."""
        lead, whole, alone = (self._tokens(part, True) for part in (after, after + text, text))
        return whole[len(lead) :] if whole[: len(lead)] == lead else alone

    def with_starts(self, text: str) -> tuple[list[int], list[int]]:
        """The tokens of `text`, and the offset of the character at which each starts."""
        with _TOKENIZER_LOCK:
            found = self.tokenizer(
                text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True
            )
        return found["input_ids"], [start for start, _ in found["offset_mapping"]]

    def decode(self, tokens: Sequence[int]) -> str:
        """The reply that generated `tokens` spell."""
        kept = [token for token in tokens if token not in self.special_tokens or token in self._in_tags]
        with _TOKENIZER_LOCK:
            text = self.tokenizer.decode(
                kept, skip_special_tokens=not self._in_tags, clean_up_tokenization_spaces=False
            )
        if self._has_own_tags:
            text = self._tags.standardised(text)
            for leftover in set(self._in_tags.values()) - {THINK, END_THINK}:
                text = text.replace(leftover, "")
        return self.think_tag + text

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """The text of each token alone."""
        with _TOKENIZER_LOCK:
            return [self.tokenizer.decode([token]) for token in tokens]

    def token_bytes(self, token: int) -> bytes:
        """The token's own bytes, which may be only a part of a character."""
        (piece,), name = self.pieces([token]), self.tokenizer.convert_ids_to_tokens(token)
        if "\ufffd" not in piece:
            return piece.encode()
        if found := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(found[1])
        from transformers.convert_slow_tokenizer import bytes_to_unicode  # light commands import this module too

        alphabet = {character: byte for byte, character in bytes_to_unicode().items()}
        return bytes(map(alphabet.__getitem__, name)) if set(name) <= set(alphabet) else piece.encode()

    def body(self, body: str, generated: Sequence[int] | None = None) -> list[int]:
        """The tokens of a reply up to and including the line break before its confidence.

        A text has many tokenizations, so the `generated` tokens are kept as far as they spell it.
        """
        line = body + "\n"
        for end in range(len(generated or ()), 0, -1):
            kept = list((generated or ())[:end])
            spelled = self.decode(kept)
            if line.startswith(spelled) and spelled != self.decode(kept[:-1]):
                return kept + self.text(line[len(spelled) :], after="0")
        return self.written(line)


def with_fixed_date(template: Any) -> Any:
    """The chat template with a fixed date wherever it would write today's, which would change the prompt daily."""
    today = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
    return _changed(template, partial(today.sub, lambda found: found[1] + _FIXED_DATE.strftime(found[2]) + found[1]))


def _changed(template: Any, change: Callable[[str], str]) -> Any:
    """A tokenizer has one chat template, several by name, or none."""
    if isinstance(template, dict):
        return {name: change(text) for name, text in template.items()}
    return template and change(template)


def end_of_turn(tokenizer: Any) -> str:
    """The special token with which the chat template closes a reply. If it writes none, the tokenizer's own."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _BREAK}]
    closing = ChatEncoder(tokenizer).render(turns, to_answer=False).rpartition(_BREAK)[2].lstrip()
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return max(filter(closing.startswith, special), key=len, default=tokenizer.eos_token)


def stop_tokens(tokenizer: Any, model: Any) -> list[int]:
    """Every token that ends a reply, the tokenizer's own first."""
    configured = model.generation_config.eos_token_id
    tokens = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return list(dict.fromkeys(token for token in tokens if token is not None))
