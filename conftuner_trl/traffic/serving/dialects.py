"""The dialects of llama.cpp's server and vLLM: how each takes an adapter, and gives log-probabilities."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from conftuner_trl.errors import ConfTunerError

Json = dict[str, Any]
# The log-probability of a token that an engine leaves out.
_UNLISTED = -50.0
# Added to the logits of the tokens that are asked about, so that they are the likeliest.
_BIAS = 100


class Engine(ABC):
    """The fields that a request to one kind of engine needs.

    Attributes:
        is_activated: whether the adapter is an activated LoRA, which must take no part in a reply.
        has_adapter: whether the engine has loaded any adapter for this model.
        without_cache: the fields that make it read a whole prompt again.
        rating_turn: held while a rating is asked for.
        takes_batches: whether one request may ask about many prompts.
        most_stops: how many stop texts a request may have, if there is a limit.
    """

    is_activated: bool
    has_adapter: bool
    without_cache: Json = {}
    rating_turn: AbstractContextManager[Any] = nullcontext()
    takes_batches = False
    most_stops: int | None = None

    @abstractmethod
    def adapter(self, on: bool) -> Json:
        """The fields that switch the adapter on or off."""

    @abstractmethod
    def for_reply(self, body: Json, prompt: Sequence[int]) -> Json:
        """The fields to add to a chat request, whose `prompt` has these tokens."""

    @abstractmethod
    def for_choice(self, tokens: Sequence[int]) -> Json:
        """The fields of a completion request that asks how likely each of these tokens is to come next."""

    @abstractmethod
    def read_choice(self, logprobs: Any, tokens: Sequence[int]) -> list[float]:
        """The log-probabilities of `tokens`, up to a constant, from the `logprobs` that `for_choice` asked for."""

    def choice_request(self, prompts: list[list[int]], tokens: Sequence[int], adapter: bool) -> tuple[str, Json]:
        """The route and the body of a request for how likely each of `tokens` is to follow each of the prompts."""
        body = {"prompt": prompts if prompts[1:] else prompts[0], "max_tokens": 1}
        return "/v1/completions", body | self.for_choice(tokens) | self.adapter(adapter)

    def logprobs_in(self, response: Any) -> list[Any]:
        """Each prompt's `logprobs`, from the response to a `choice_request`."""
        return [choice["logprobs"] for choice in sorted(response["choices"], key=lambda choice: choice.get("index", 0))]


class LlamaCpp(Engine):
    """llama-server, given the `adapters` that its /lora-adapters route lists."""

    without_cache = {"cache_prompt": False}

    def __init__(self, name: str, adapters: list[Json], invocation: Sequence[int]) -> None:
        self.name, self.is_activated, self.trigger = name, bool(invocation), llama_cpp_invocation(invocation)
        self.has_adapter, self.adapter_id = bool(adapters), None
        if self.is_activated:
            ours = [adapter["id"] for adapter in adapters if adapter.get("alora_invocation_tokens") == self.trigger]
            if len(adapters) != 1 or not ours:
                raise ConfTunerError(
                    f"llama-server has {len(adapters)} adapters, of which {len(ours)} switch on where this one must. "
                    "Convert it with `conftuner export --engine llama.cpp`, and give that one file as --lora."
                )
            self.adapter_id = ours[0]
            # The server switches the adapter off for a prompt's start, and on again, for a whole batch at a time. Two
            # ratings in one batch can so get each other's setting.
            self.rating_turn = threading.Lock()

    def adapter(self, on: bool) -> Json:
        """See `Engine.adapter`. A plain adapter is left as the server was started."""
        adapter = {"lora": [{"id": self.adapter_id, "scale": int(on)}]} if self.is_activated else {}
        return {"model": self.name} | adapter

    def for_reply(self, body: Json, prompt: Sequence[int]) -> Json:
        """See `Engine.for_reply`."""
        fields: Json = {"model": self.name}
        if not (body.get("stream") and body.get("tools")):  # it refuses log-probabilities there
            fields |= {"logprobs": True, "top_logprobs": body.get("top_logprobs") or 1}
        if not self.is_activated:
            return fields
        # Switching the adapter off empties the server's prompt cache, so that is done only where text would invoke it.
        if any(list(prompt[i : i + len(self.trigger)]) == self.trigger for i in range(len(prompt))):
            fields |= self.adapter(False)
        # The cache may hold an earlier reply's end token as its rating computed it, with the adapter on.
        if any(turn["role"] == "assistant" for turn in body["messages"]):
            fields["cache_prompt"] = body.get("cache_prompt", False)
        return fields

    def for_choice(self, tokens: Sequence[int]) -> Json:
        """See `Engine.for_choice`."""
        only_these = {"logit_bias": [[token, _BIAS] for token in tokens], "samplers": ["top_k"], "top_k": len(tokens)}
        return only_these | {"n_probs": len(tokens), "post_sampling_probs": True, "temperature": 1}

    def read_choice(self, logprobs: Json, tokens: Sequence[int]) -> list[float]:
        """See `Engine.read_choice`."""
        found = {top["id"]: math.log(top["prob"]) for top in logprobs["content"][0]["top_probs"] if top["prob"]}
        return [found.get(token, _UNLISTED) for token in tokens]


def llama_cpp_invocation(invocation: Sequence[int]) -> list[int]:
    """The invocation less its first token, since llama-server starts an activated LoRA a token earlier than PEFT."""
    return list(invocation[1:])


class Vllm(Engine):
    """vLLM, which lists an adapter as a model whose `parent` is the base model."""

    takes_batches = True
    most_stops = 4

    def __init__(self, model: Json, is_activated: bool) -> None:
        self.name, self.base, self.is_activated = model["id"], model.get("parent") or model["id"], is_activated
        self.has_adapter = self.name != self.base

    def adapter(self, on: bool) -> Json:
        """See `Engine.adapter`."""
        return {"model": self.name if on else self.base}

    def for_reply(self, body: Json, prompt: Sequence[int]) -> Json:
        """See `Engine.for_reply`."""
        return self.adapter(not self.is_activated) | {"logprobs": True}

    def for_choice(self, tokens: Sequence[int]) -> Json:
        """See `Engine.for_choice`. A version without `logprob_token_ids` gives the 20 likeliest."""
        return {"logprobs": 20, "logprob_token_ids": list(tokens), "return_tokens_as_token_ids": True, "temperature": 0}

    def read_choice(self, logprobs: Json, tokens: Sequence[int]) -> list[float]:
        """See `Engine.read_choice`."""
        return [logprobs["top_logprobs"][0].get(f"token_id:{token}", _UNLISTED) for token in tokens]
