"""Turn conversations and replies into tokens, the same way for training as for generation."""

import re
import threading
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.json_replies import turn_with_calls
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.tools_as_text import ToolSupport, with_definitions
from conftuner_trl.records import Message

_BREAK = "\U0010fffd"
_THINKING = "<think>\n"
# The date that Llama's templates write when they are told none.
_FIXED_DATE = datetime(2024, 7, 26)
# `split_special_tokens` changes the tokenizer itself, so threads take turns with it.
_TOKENIZER_LOCK = threading.Lock()


class ChatEncoder:
    """Renders the chat template up to the assistant's turn, and appends the reply's tokens itself.

    Rendering a finished assistant turn instead would not give what generation sees: some templates then drop the
    system message, trim a trailing space or leave out a thinking block.

    Unless conversations must reach the model `as_given`, a template that refuses a system message gets its text in the
    first user turn.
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
        self._special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        # A template that opens the thinking block leaves the model to close it. Replies are stored with the opening.
        opened = self.render([{"role": "user", "content": "?"}]).rstrip().endswith(_THINKING.strip())
        self.opening = _THINKING if opened else ""
        self._takes_system = True
        try:
            self.render([{"role": "system", "content": "?"}, {"role": "user", "content": "?"}])
        except ConfTunerError:
            self._takes_system = as_given

    @cached_property
    def _tool_support(self) -> ToolSupport:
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
        system, first, *rest = messages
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
            turns, tools = with_definitions(turns, tools), None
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
        """The tokens of a reply to that prompt, and one that closes it: the end token, or under ours a line break."""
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
            return list(generated[:-1] if generated[-1] in self._special else generated)
        if tool_calls and self._tool_support.fitted([turn := turn_with_calls(text, tool_calls)]) == [turn]:
            before, turn, tools = self._defused([self.fitted(messages), turn, getattr(messages, "tools", None)])
            asked, answered = self.render(before, tools), self.render([*before, turn], tools, to_answer=False)
            written = answered.removeprefix(asked)
            if written != answered and tool_calls[0]["function"]["name"] in written:
                tokens = self._encode(written.rstrip())
                return tokens[:-1] if tokens[-1] in self._special else tokens
        if self.opening and "think>" not in text:  # a log or a server has dropped the thought that the prompt opens
            text = f"\n</think>\n\n{text}"
        return self.text(text.removeprefix(self.opening))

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
        with _TOKENIZER_LOCK:
            text = self.tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return self.opening + text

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
        if self.opening and "think>" not in body:  # a log or a server has dropped the thought that the prompt opens
            line = f"{self.opening}\n</think>\n\n{line}"
        for end in range(len(generated or ()), 0, -1):
            kept = list((generated or ())[:end])
            spelled = self.decode(kept)
            if line.startswith(spelled) and spelled != self.decode(kept[:-1]):
                return kept + self.text(line[len(spelled) :], after="0")
        return self.text(line.removeprefix(self.opening))


def with_fixed_date(template: str) -> str:
    """The chat template with a fixed date wherever it would write today's, which would change the prompt daily."""
    today = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(today, lambda found: found[1] + _FIXED_DATE.strftime(found[2]) + found[1], template)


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
