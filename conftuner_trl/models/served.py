"""A tuned model that an engine serves: its replies come from the chat route, and its levels from the completion one."""

import copy
import json
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import openai
import torch
from tqdm.auto import tqdm

from conftuner_trl.data.conversations import as_sent, read_messages
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.base_pass import slot_prompts
from conftuner_trl.models.chat import Completion, Sampling
from conftuner_trl.models.dialects import Engine, Json, LlamaCpp, Vllm
from conftuner_trl.models.endpoint import request_headers, tools_field
from conftuner_trl.models.rating import BaseLevels, Levels, levels_from
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.json_replies import with_calls
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.replies import after_thinking
from conftuner_trl.prompting.rows import LabelledRow
from conftuner_trl.records import Message

KEY_VARIABLE = "CONFTUNER_UPSTREAM_KEY"
TIMEOUT_SECONDS = 600
_CONCURRENT_ROWS = 4
# Where a level takes several tokens, each fork costs a request. One that is less likely than this is taken as even.
_LEAST_FORK_CHANCE = 0.01


class UpstreamError(ConfTunerError):
    """The engine failed. `status` is the one to pass on: its own if it refused the request, or else 502."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def upstream_errors() -> Iterator[None]:
    """Turn the client's errors, and those of reading a response of the wrong shape, into `UpstreamError`."""
    try:
        yield
    except openai.APIStatusError as error:
        cause = error.body.get("message") if isinstance(error.body, dict) else error.body
        status = error.status_code if error.status_code in (400, 413, 422, 429) else 502
        raise UpstreamError(f"The upstream answered {error.status_code}: {cause!s:.500}", status) from error
    except openai.APIError as error:
        raise UpstreamError(f"The upstream failed: {error}") from error
    except (LookupError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise UpstreamError("The upstream's response is not that of llama.cpp or vLLM.") from error


class ServedModel:
    """A `Writer` and a `RatingModel` behind llama.cpp's server or vLLM.

    Args:
        url: the engine's address, with or without /v1.
        encoder: the tuned model's tokenizer and chat template.
        invocation: the tokens that switch an activated LoRA on. Empty for any other model.
        name: the tuned model's name in the engine, if that has several.
    """

    def __init__(self, url: str, encoder: ChatEncoder, invocation: list[int], name: str | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise ConfTunerError(f"The upstream is {url!r}. Give its address, such as http://127.0.0.1:8080.")
        self.encoder, self.url = encoder, url.rstrip("/").removesuffix("/v1")
        self.options: Any = {"headers": request_headers(os.environ.get(KEY_VARIABLE, "").strip())}
        self.rating_fields: Json = {}
        self._client = openai.OpenAI(base_url=self.url, api_key="-", max_retries=0, timeout=TIMEOUT_SECONDS)
        try:
            with upstream_errors():
                self.engine = self._engine(invocation, name)
        except UpstreamError as error:
            raise ConfTunerError(
                f"Could not list the models at {self.url}. Start the engine, and put any key in {KEY_VARIABLE}. {error}"
            ) from error

    def _engine(self, invocation: list[int], name: str | None) -> Engine:
        models = self.get("/v1/models")["data"]
        chosen = [model for model in models if (model["id"] == name if name else model.get("parent"))]
        if len(chosen := chosen or ([] if name else models)) != 1:
            names = ", ".join(model["id"] for model in models)
            raise ConfTunerError(f"Say with --upstream_model which of the upstream's models is the tuned one: {names}.")
        if chosen[0].get("owned_by") == "llamacpp":
            return LlamaCpp(chosen[0]["id"], self.get("/lora-adapters"), invocation)
        return Vllm(chosen[0], bool(invocation))

    def repeatable(self) -> "ServedModel":
        """The same model, asked without the prompt cache. On quantised weights, a rating depends on what was cached."""
        other = copy.copy(self)
        other.rating_fields = self.engine.without_cache
        return other

    def get(self, path: str) -> Any:
        """The JSON at one of the engine's routes."""
        return self._client.get(path, cast_to=object, options=self.options)

    def post(self, path: str, body: Json) -> Any:
        """The JSON that one of the engine's routes answers with."""
        return self._client.post(path, body=body, cast_to=object, options=self.options)

    def chat_request(self, body: Json, prompt: Sequence[int]) -> Json:
        """A chat request as the engine must get it. `prompt` is its messages as tokens."""
        if options := self.encoder.chat_template_kwargs:
            body = body | {"chat_template_kwargs": options}
        return body | self.engine.for_reply(body, prompt)

    def reply_to(self, messages: Sequence[Message], max_new_tokens: int) -> Json:
        """The engine's whole response to one conversation, decoded greedily."""
        body = {
            "messages": list(map(as_sent, self.encoder.fitted(messages))),
            "max_tokens": max_new_tokens,
            "temperature": 0,
        }
        body |= tools_field(messages)
        return self.post("/v1/chat/completions", self.chat_request(body, self.encoder.prompt(messages)))

    def chat(
        self,
        conversations: Sequence[Sequence[Message]],
        max_new_tokens: int,
        label: str | None = None,
        sampling: Sampling | None = None,
    ) -> list[Completion]:
        """See `Writer.chat`. It doesn't sample."""
        assert sampling is None
        with upstream_errors(), ThreadPoolExecutor(_CONCURRENT_ROWS) as pool:
            replies = pool.map(lambda messages: self.reply_to(messages, max_new_tokens)["choices"][0], conversations)
            return list(map(self.completion, tqdm(replies, label, len(conversations), disable=not label)))

    def completion(self, choice: Json) -> Completion:
        """What the model wrote for one choice.

        llama.cpp's tokens tell that best, since an engine takes thoughts and tool calls apart. But it leaves out
        those that end inside a character, and in a stream the tags around a thought.
        """
        message, entries = choice["message"], (choice.get("logprobs") or {}).get("content") or []
        (turn,) = read_messages([{**message, "role": "assistant", "content": message.get("content") or ""}])
        tokens, logprobs = [entry["id"] for entry in entries if "id" in entry], [entry["logprob"] for entry in entries]
        text, calls = self.encoder.decode(tokens), turn.get("tool_calls", [])
        is_cut = choice.get("finish_reason") == "length"
        is_whole = (
            "\ufffd" not in text if calls else after_thinking(text).strip() == after_thinking(turn["content"]).strip()
        )
        if tokens and is_whole:
            return Completion.written(text, tokens, logprobs, is_cut)

        text = with_calls(turn["content"], calls)
        if thought := message.get("reasoning_content") or message.get("reasoning"):
            text = f"<think>\n{thought.strip()}" + (f"\n</think>\n\n{text.lstrip()}" if text else "")
        # Log-probabilities are of use only if they are those of the text's own tokens, and perhaps an end token.
        own = self.encoder.reply([], text)
        are_its = tokens[: len(own)] == own if tokens else len(logprobs) - len(own) in (0, 1)
        return Completion.written(text, None, logprobs if logprobs and are_its else None, is_cut, calls or None)

    def choice_logits(self, prompt: Sequence[int], tokens: Sequence[int], adapter: bool = True) -> list[float]:
        """How likely each of the tokens is to follow the prompt, as logits."""
        body = {"prompt": list(prompt), "max_tokens": 1} | self.engine.for_choice(tokens) | self.engine.adapter(adapter)
        body |= self.rating_fields
        with upstream_errors():
            return self.engine.read_choice(self.post("/v1/completions", body)["choices"][0]["logprobs"], tokens)

    def base_levels(self, rows: Sequence[LabelledRow], levels: LevelTree, label: str | None = None) -> list[BaseLevels]:
        """Nothing: an engine tells the log-probabilities only of the replies that it writes."""
        return [{"stated": [], "mean": [], "logprobs": None} for _ in rows]

    def tuned_levels(self, rows: Sequence[LabelledRow], levels: LevelTree, label: str | None = None) -> list[Levels]:
        """The levels with the adapter on."""
        found = []
        for row in tqdm(rows, label, disable=not label):
            start = [*row.prompt_ids, *row.answer_ids, *levels.cue]
            with self.engine.rating_turn:
                slots = [self._forks([*start[:read], *cue], levels) for read, cue in slot_prompts(row, levels)]
            found.append(levels_from(torch.tensor(slots), levels))
        return found

    def _forks(self, start: list[int], levels: LevelTree) -> list[list[float]]:
        """The [forks, width] logits of each fork's children, after the tokens `start`."""
        logits = {fork: [0.0] * len(levels.children[fork]) for fork in levels.forks}
        # Each node to visit, its chance, and whether greedy decoding passes through it.
        waiting: list[tuple[tuple[int, ...], float, bool]] = [((), 1.0, True)]
        while waiting:
            node, chance, is_greedy = waiting.pop()
            children = levels.children.get(node, [])
            if node in logits and (is_greedy or chance >= _LEAST_FORK_CHANCE):
                logits[node] = self.choice_logits([*start, *node], children)
            own = logits.get(node, [0.0] * len(children))
            total = sum(map(math.exp, own))
            for token, logit in zip(children, own, strict=True):
                waiting.append(((*node, token), chance * math.exp(logit) / total, is_greedy and logit == max(own)))
        return [[*logits[fork], *[0.0] * (levels.width - len(logits[fork]))] for fork in levels.forks]
