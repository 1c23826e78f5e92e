"""A tuned model that an engine serves: its replies come from the chat route, and its levels from the completion one."""

import copy
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import torch
from scipy.special import softmax
from tqdm.auto import tqdm

from conftuner_trl.data.conversations import as_sent, read_messages
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.api import Api
from conftuner_trl.models.chat import Completion, Sampling
from conftuner_trl.models.endpoint import tools_field
from conftuner_trl.models.rating import BaseLevels
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.json_replies import with_calls
from conftuner_trl.prompting.levels import Levels, LevelTree
from conftuner_trl.prompting.thoughts import after_thinking
from conftuner_trl.records import Message
from conftuner_trl.rows.layout import confidence_prompts
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.traffic.serving.dialects import Engine, Json, LlamaCpp, Vllm

KEY_VARIABLE = "CONFTUNER_UPSTREAM_KEY"
_TIMEOUT_SECONDS = 600
_CONCURRENT_ROWS = 4
# Each *fork*, where a level's next token is chosen, costs a request. One less likely than this is taken as even.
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
        self.api = Api(self.url, os.environ.get(KEY_VARIABLE, "").strip(), _TIMEOUT_SECONDS)
        self.rating_fields: Json = {}
        try:
            with upstream_errors():
                self.engine = self._engine(invocation, name)
        except UpstreamError as error:
            raise ConfTunerError(
                f"Could not list the models at {self.url}. Start the engine, and put any key in {KEY_VARIABLE}. {error}"
            ) from error

    def _engine(self, invocation: list[int], name: str | None) -> Engine:
        models = self.api.get("/v1/models")["data"]
        chosen = [model for model in models if (model["id"] == name if name else model.get("parent"))]
        if len(chosen := chosen or ([] if name else models)) != 1:
            names = ", ".join(model["id"] for model in models)
            raise ConfTunerError(f"Say with --upstream_model which of the upstream's models is the tuned one: {names}.")
        if chosen[0].get("owned_by") == "llamacpp":
            return LlamaCpp(chosen[0]["id"], self.api.get("/lora-adapters"), invocation)
        if chosen[0].get("owned_by") == "sglang":
            raise ConfTunerError("SGLang can't be the upstream. Serve the model with vLLM or llama.cpp, or embedded.")
        return Vllm(chosen[0], bool(invocation))

    def repeatable(self) -> "ServedModel":
        """The same model, asked without the prompt cache. On quantised weights, a rating depends on what was cached."""
        other = copy.copy(self)
        other.rating_fields = self.engine.without_cache
        return other

    def chat_request(self, body: Json, prompt: Sequence[int]) -> Json:
        """A chat request as the engine must get it. `prompt` is its messages as tokens."""
        if options := self.encoder.chat_template_kwargs:
            body = body | {"chat_template_kwargs": options}
        return body | self.engine.for_reply(body, prompt)

    def reply_to(self, messages: Sequence[Message], max_new_tokens: int) -> Json:
        """The engine's whole response to one conversation, decoded greedily."""
        sent = list(map(as_sent, self.encoder.fitted(messages)))
        body = {"messages": sent, "max_tokens": max_new_tokens, "temperature": 0}
        body |= tools_field(messages)
        return self.api.post("/v1/chat/completions", self.chat_request(body, self.encoder.prompt(messages)))

    def chat(
        self,
        conversations: Sequence[Sequence[Message]],
        max_new_tokens: int,
        desc: str | None = None,
        sampling: Sampling | None = None,
    ) -> list[Completion]:
        """See `Writer.chat`. It doesn't sample."""
        assert sampling is None
        with upstream_errors(), ThreadPoolExecutor(_CONCURRENT_ROWS) as pool:
            replies = pool.map(lambda messages: self.reply_to(messages, max_new_tokens)["choices"][0], conversations)
            return list(map(self.completion, tqdm(replies, desc, len(conversations), disable=not desc)))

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
        more = len(logprobs) - len(own)  # vLLM also counts the tokens of a stop text, which it names
        is_all = more in (0, 1) or (more > 0 and isinstance(choice.get("stop_reason"), str))
        are_its = tokens[: len(own)] == own if tokens else is_all
        return Completion.written(text, None, logprobs if logprobs and are_its else None, is_cut, calls or None)

    def choice_logits(self, prompt: Sequence[int], tokens: Sequence[int], adapter: bool = True) -> list[float]:
        """How likely each of the tokens is to follow the prompt, as logits."""
        return self._after_each([list(prompt)], tokens, adapter)[0]

    def _after_each(self, prompts: list[list[int]], tokens: Sequence[int], adapter: bool = True) -> list[list[float]]:
        path, body = self.engine.choice_request(prompts, tokens, adapter)
        with upstream_errors():
            found = self.engine.logprobs_in(self.api.post(path, body | self.rating_fields))
            return [self.engine.read_choice(found[i], tokens) for i in range(len(prompts))]

    def base_levels(self, rows: Sequence[LabelledRow], levels: LevelTree, desc: str | None = None) -> list[BaseLevels]:
        """Empty levels for each row, since an engine tells the log-probabilities only of replies that it writes."""
        return [{"stated": [], "mean": [], "logprobs": None} for _ in rows]

    def tuned_levels(self, rows: Sequence[LabelledRow], levels: LevelTree, desc: str | None = None) -> list[Levels]:
        """Each row's confidence levels with the adapter on, from the engine's completion route."""
        found = []
        for row in tqdm(rows, desc, disable=not desc):
            start = [*row.prompt_ids, *row.answer_ids, *levels.cue]
            prompts = [[*start[:read], *cue] for read, cue in confidence_prompts(row, levels)]
            # A verifier's rating of the whole comes from its sentences'.
            confidences = [[[0.0] * levels.width] * len(levels.forks)] * levels.first_stated
            prompts = prompts[len(confidences) :]
            with self.engine.rating_turn:  # one by one, each goes on from the engine's cache of the last
                if self._may_have_rated_part_of(row):
                    self.repeatable().choice_logits(prompts[0], levels.children[()])
                for batch in [prompts] if self.engine.takes_batches else ([prompt] for prompt in prompts):
                    confidences += self._forks(batch, levels)
            found.append(levels.read(torch.tensor(confidences)))
        return found

    def _may_have_rated_part_of(self, row: LabelledRow) -> bool:
        """Whether the engine may have cached an earlier turn's end token as a rating left it, with the adapter on."""
        if not (self.engine.is_activated and self.engine.without_cache):
            return False
        end = self.encoder.tokenizer.eos_token_id
        first_turn = self.encoder.prompt([{"role": "user", "content": "?"}])
        # A system message may add an end token too, so some first turns are read again needlessly.
        return row.prompt_ids.count(end) > first_turn.count(end)

    def _forks(self, starts: list[list[int]], levels: LevelTree) -> list[list[list[float]]]:
        """For each of the prompts `starts`, the [forks, width] logits of each fork's children."""
        logits = [{fork: [0.0] * len(levels.children[fork]) for fork in levels.forks} for _ in starts]
        # Each node to visit, and for each prompt its chance and whether greedy decoding passes through it.
        waiting: list[tuple[tuple[int, ...], list[tuple[float, bool]]]] = [((), [(1.0, True)] * len(starts))]
        while waiting:
            node, reached = waiting.pop()
            children = levels.children.get(node, [])
            asked = [i for i, (chance, is_greedy) in enumerate(reached) if is_greedy or chance >= _LEAST_FORK_CHANCE]
            if node in levels.forks and asked:
                prompts = [[*starts[i], *node] for i in asked]
                for i, found in zip(asked, self._after_each(prompts, children), strict=True):
                    logits[i][node] = found
            own = [forks.get(node, [0.0] * len(children)) for forks in logits]
            for place, token in enumerate(children):
                onwards = [
                    (chance * softmax(values)[place], is_greedy and values[place] == max(values))
                    for (chance, is_greedy), values in zip(reached, own, strict=True)
                ]
                waiting.append(((*node, token), onwards))
        return [[[*own[fork], *[0.0] * (levels.width - len(own[fork]))] for fork in levels.forks] for own in logits]
