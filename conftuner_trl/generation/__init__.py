"""One interface over every model that replies: local weights, or an endpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ..prompts import Message

# Why there is no usable reply. The transient kinds may pass by themselves.
TRANSIENT = ("rate_limit", "outage")
FAILURES = ("refusal", "cut_off", "rejected", *TRANSIENT)


@dataclass(frozen=True)
class Sampling:
    """`count` random replies to each conversation. `top_k` 0 allows every token."""

    count: int
    temperature: float
    top_k: int = 0
    seed: int = 0


@dataclass(frozen=True)
class Completion:
    """`failure` is one of `FAILURES`. Only a local model gives `tokens` and their `logprobs`."""

    text: str | None
    failure: str | None = None
    tokens: list[int] | None = None
    logprobs: list[float] | None = None


class ChatModel(Protocol):
    def chat(
        self,
        conversations: Sequence[Sequence[Message]],
        max_new_tokens: int,
        label: str | None = None,
        sampling: Sampling | None = None,
    ) -> list[Completion]:
        """Each conversation's greedy reply, or its sampled ones in a row. `label` names a progress bar."""
