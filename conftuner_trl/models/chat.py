"""The Writer: one interface over whatever gives replies. That is local weights, an OpenAI-compatible API, or a log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.thoughts import is_thinking
from conftuner_trl.records import Message


@dataclass(frozen=True)
class Sampling:
    """`count` random replies to each conversation. `top_k` 0 allows every token."""

    count: int
    temperature: float
    top_k: int = 0
    seed: int = 0


@dataclass(frozen=True)
class Completion:
    """One reply, or the `failure` that says why there is none to use. `tokens` need the model's tokenizer.

    `tool_calls` are given where the text has them as bare JSON, and not as the model wrote them. A reply that
    `hit_token_limit` can be rated, though it may stop short of its answer.
    """

    text: str | None
    failure: str | None = None
    tokens: list[int] | None = None
    logprobs: list[float] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    hit_token_limit: bool = False

    @classmethod
    def written(
        cls,
        text: str,
        tokens: list[int] | None,
        logprobs: list[float] | None,
        hit_token_limit: bool,
        tool_calls: list[dict[str, Any]] | None = None,
    ) -> "Completion":
        """A reply of a model that we run. One that ends while still thinking holds no answer, and so has failed."""
        failure = "cut_off" if is_thinking(text) else None
        return cls(text, failure, tokens, logprobs, tool_calls, hit_token_limit and not failure)


@dataclass(frozen=True)
class Role:
    """The settings of the answerer, the judge or the strong model."""

    name: str
    model: str
    url: str | None
    key_env: str | None
    options: dict[str, Any]

    def identity(self) -> list[Any]:
        """What decides this model's replies."""
        return [self.model, self.url, self.options]


class Writer(Protocol):
    """Turns conversations into replies.

    A writer that is the rater's own model also has that model's `encoder`, and its log-probabilities are used.
    Any other's are not, since `calibrated` was not fitted on them.
    """

    def chat(
        self,
        conversations: Sequence[Sequence[Message]],
        max_new_tokens: int,
        desc: str | None = None,
        sampling: Sampling | None = None,
    ) -> list[Completion]:
        """Each conversation's greedy reply, or its sampled ones in a row. `desc` titles a progress bar."""


class Log:
    """The `Writer` for an adapter that only rates: every reply must come with its row."""

    def chat(self, conversations: Sequence[Sequence[Message]], *_: Any, **__: Any) -> list[Completion]:
        """Raise an error if there is any conversation to answer, since a log can't write replies."""
        if conversations:
            self.check({})
        return []

    def check(self, record: Mapping[str, Any]) -> None:
        """Refuse a record that has no reply."""
        if record.get("response") is None:
            raise ConfTunerError("This adapter rates another model's replies. Give one as the response.")
