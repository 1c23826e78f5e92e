"""vLLM or llama.cpp's server as the base model's decoder. It takes and returns tokens, so no template differs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import openai
import torch

from conftuner_trl.distributed import print_main, run_on_main
from conftuner_trl.engine.sampling import Sampler
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.endpoint import Endpoint
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.encoding import stop_tokens
from conftuner_trl.storage import fingerprint

# Open requests, to which two models seldom reply alike.
_REQUESTS = (
    "Invent a short story about a lighthouse keeper.",
    "What makes a good neighbour?",
    "Describe a market on a rainy morning.",
    "Give me some advice on learning the cello.",
)
_CHECKED_TOKENS = 32
# How far, on average, the log-probability of the engine's greedy tokens may lie under that of our likeliest ones.
MOST_SHORTFALL = 0.15


@dataclass(frozen=True)
class AnsweringEngine:
    """An `endpoint` that is llama.cpp's server if `is_llama_cpp`, and otherwise vLLM."""

    endpoint: Endpoint
    is_llama_cpp: bool

    @property
    def identity(self) -> list[Any]:
        """What its replies are cached under, with the base model's own."""
        return self.endpoint.role.identity()

    def write(
        self, prompts: Sequence[list[int]], stop: Collection[int], limit: int, sampler: Sampler | None = None
    ) -> Iterator[tuple[int, list[int]]]:
        """Each prompt's index and new tokens, in any order. They end with one of `stop`, or else at the `limit`."""
        return self.endpoint.concurrently(
            lambda i: self._tokens(prompts[i], stop, limit, _drawing(sampler, i)), range(len(prompts))
        )

    def _tokens(self, prompt: list[int], stop: Collection[int], limit: int, drawing: dict[str, Any]) -> list[int]:
        # Both engines would otherwise take penalties and cut-offs from the model's own files.
        role = self.endpoint.role
        body = {"model": role.model, "prompt": prompt, "top_p": 1, "min_p": 0, "presence_penalty": 0, **drawing}
        try:
            if self.is_llama_cpp:
                body |= {"n_predict": limit, "repeat_penalty": 1, "return_tokens": True}
                found = self.endpoint.api.post(f"{str(role.url).rstrip('/').removesuffix('/v1')}/completion", body)
                tokens, has_stopped = list(found["tokens"]), found["stop_type"] == "eos"
            else:
                body |= {"max_tokens": limit, "repetition_penalty": 1, "return_token_ids": True}
                (found,) = self.endpoint.api.post("/completions", body | {"stop_token_ids": list(stop)})["choices"]
                tokens, has_stopped = list(found["token_ids"]), found["finish_reason"] == "stop"
        except (openai.APIError, LookupError, TypeError, ValueError) as error:
            raise ConfTunerError(
                f"{role.url} gave no reply: {self.endpoint.without_key(str(error))[:300]} The replies so far are "
                "cached, and the same command goes on from them."
            ) from None
        if (end := next((i + 1 for i, token in enumerate(tokens) if token in stop), None)) or len(tokens) >= limit:
            return tokens[: min(end or limit, limit)]
        if not has_stopped:
            raise ConfTunerError(f"{role.url} ended a reply early. Start it with a longer context for each request.")
        return [*tokens[:-1], next(iter(stop))]  # the engine knows another end token than the model's files name


def _drawing(sampler: Sampler | None, row: int) -> dict[str, Any]:
    if not sampler:
        return {"temperature": 0}
    seed = int(fingerprint([sampler.seeds[row], sampler.drawn])[:7], 16)
    return {"temperature": sampler.temperature, "top_k": sampler.top_k, "seed": seed}


def engine_of(endpoint: Any, base: LocalModel) -> AnsweringEngine | None:
    """The answerer's endpoint as an engine, if it is vLLM or llama.cpp and serves the base model."""
    role = endpoint.role
    if (owner := run_on_main(lambda: _owner(endpoint))) not in ("llamacpp", "vllm"):
        return None
    engine = AnsweringEngine(endpoint, owner == "llamacpp")
    gap = run_on_main(lambda: shortfall(engine, base))
    if gap <= MOST_SHORTFALL:
        print_main(f"{role.url} serves the base model, so its replies count as that model's own.")
        return engine
    found = f"its tokens are {gap:.2f} less likely in log-probability than the likeliest, where {MOST_SHORTFALL} passes"
    if role.model == base.source.model_name_or_path:
        raise ConfTunerError(
            f"{role.url} doesn't reply as {role.model} does here: {found}. Serve that model, with no adapter and no "
            "coarser quantisation, or remove answerer_model and answerer_url."
        )
    print_main(f"{role.url} serves another model than the base model, so its replies are rated as another's.")
    return None


def _owner(endpoint: Endpoint) -> str | None:
    """Which program says that it serves the endpoint's models. One that doesn't say is an ordinary endpoint."""
    try:
        return endpoint.api.get("/models", max_retries=0)["data"][0]["owned_by"]
    except (openai.APIError, LookupError, TypeError, ValueError):
        return None


@torch.no_grad()
def shortfall(engine: AnsweringEngine, base: LocalModel) -> float:
    """How much less likely the base model finds the engine's greedy tokens than its own, in mean log-probability."""
    prompts = [base.encoder.prompt([{"role": "user", "content": request}]) for request in _REQUESTS]
    model, gaps = base.model, []
    try:
        written = dict(engine.write(prompts, stop_tokens(base.encoder.tokenizer, model), _CHECKED_TOKENS))
    except ConfTunerError:
        if engine.endpoint.role.model == base.source.model_name_or_path:
            raise
        return float("inf")  # another model refuses tokens that its vocabulary lacks
    for i, tokens in written.items():
        if max(tokens) >= model.get_input_embeddings().num_embeddings:
            return float("inf")
        row = torch.tensor([prompts[i] + tokens], device=model.device)
        logits = model(input_ids=row[:, :-1], use_cache=False).logits[0, -len(tokens) :].float()
        gaps.append(logits.amax(-1) - logits.gather(1, row[0, -len(tokens) :, None])[:, 0])
    return float(torch.cat(gaps).mean())
