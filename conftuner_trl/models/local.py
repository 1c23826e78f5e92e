"""A model in this process: its replies, and the probabilities that it gives to text."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils.memory import clear_device_cache

from conftuner_trl.engine.budgets import budget_of
from conftuner_trl.engine.decoding import Continuation, decode, decode_padded
from conftuner_trl.engine.endings import Endings
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.layout_trial import enable_layouts
from conftuner_trl.engine.packing import TokenTree, shared_prefix
from conftuner_trl.engine.reuse import Reuse
from conftuner_trl.engine.sampling import Sampler
from conftuner_trl.errors import is_out_of_memory
from conftuner_trl.models.cache import cached
from conftuner_trl.models.chat import Completion, Sampling
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.models.long_replies import Write, continued
from conftuner_trl.models.rating import BaseLevels, base_levels, read_ahead, tuned_levels
from conftuner_trl.prompting.encoding import ChatEncoder, stop_tokens
from conftuner_trl.prompting.levels import Levels, LevelTree
from conftuner_trl.prompting.replies import is_looping
from conftuner_trl.prompting.scales import Scale
from conftuner_trl.records import Message
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.storage import fingerprint

if TYPE_CHECKING:
    from conftuner_trl.models.engines import AnsweringEngine

logger = logging.getLogger(__name__)
# An engine's replies are read, and so cached, this many at a time.
_ENGINE_CHUNK = 256
# Tokens, and (position, token) pairs: the chance of each token right after that position is wanted.
Query = tuple[list[int], list[tuple[int, int]]]


class LocalModel:
    """A model in this process. It loads its weights on first need, and caches every result under any `cache_dir`.

    Unless `resident`, the weights are freed after each `chat`. With `reuse`, later passes start from the states that
    answering left. `invocation_length` counts the tokens that switch an activated LoRA on, even before the model has
    one. Such an adapter is off while answering. Any `engine`, which serves this model, writes the replies.
    """

    def __init__(
        self,
        source: ModelSource,
        encoder: ChatEncoder,
        cache_dir: Path | None = None,
        batch_size: int | None = None,
        fast: bool = True,
        resident: bool = True,
        reuse: Reuse | None = None,
        invocation_length: int = 0,
    ) -> None:
        self.source, self.encoder, self.cache_dir = source, encoder, cache_dir
        self.batch_size, self.fast, self.resident = batch_size, fast, resident
        self.activated = bool(source.adapter and invocation_length)
        self.reuse, self.invocation_length = reuse or Reuse(), invocation_length
        self.engine: AnsweringEngine | None = None
        self._fingerprints: dict[str | None, str] = {}

    @cached_property
    def model(self) -> Any:
        """The weights, loaded on first use."""
        return self.source.load()

    def unload(self) -> None:
        """Free the weights, which are loaded again when needed, and the states that answering left."""
        self.forget(frozen=False)
        if vars(self).pop("model", None) is not None:
            clear_device_cache(garbage_collection=True)

    def forget(self, frozen: bool = True) -> None:
        """Free the states that answering left, and unless told otherwise the rows' `frozen` states."""
        for kept in (self.reuse.store, frozen and self.reuse.frozen):
            if kept:
                kept.clear()

    def chat(
        self,
        conversations: Sequence[Sequence[Message]],
        max_new_tokens: int,
        desc: str | None = None,
        sampling: Sampling | None = None,
        begun: Sequence[Completion] = (),
    ) -> list[Completion]:
        """See `Writer.chat`. `begun` has the same replies under a lower limit, which are then continued."""
        prompts = [self.encoder.prompt(messages) for messages in conversations]
        starts = [Continuation(i, found.tokens or [], found.logprobs or []) for i, found in enumerate(begun)]
        completions, special = [], set(self.encoder.tokenizer.all_special_ids)
        for row in self.generate(prompts, max_new_tokens, desc, sampling=sampling, begun=starts, engine=self.engine):
            text = self.encoder.decode(row.tokens)
            is_cut = row.tokens[-1] not in special and (len(row.tokens) >= max_new_tokens or is_looping(text))
            completions.append(Completion.written(text, row.tokens, row.logprobs, is_cut))
        if not self.resident:
            self.unload()
        return completions

    def generate(
        self,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        desc: str | None = None,
        invocation_length: int = 0,
        sampling: Sampling | None = None,
        begun: Sequence[Continuation] = (),
        engine: "AnsweringEngine | None" = None,
    ) -> list[Continuation]:
        """Continuations, in order. An activated LoRA acts from the last `invocation_length` tokens on, if any.

        Those that are `begun` go on from there, and end early if they repeat themselves. Any `engine` writes them.
        """
        adapter_off = self.activated and not invocation_length
        source = replace(self.source, adapter=None) if adapter_off else self.source
        settings = [self._identity(source), "generate", max_new_tokens]
        write: Write = partial(self._decode, invocation_length=invocation_length)
        if engine:
            settings, write = [*settings, engine.identity], partial(self._by_engine, engine)
        requests: Sequence[Any] = prompts
        if sampling:
            settings += [sampling.temperature, sampling.top_k]
            requests = [(prompt, sampling.seed, draw) for prompt in prompts for draw in range(sampling.count)]

        starts = {fingerprint(request): row for request, row in zip(requests, begun, strict=False)}

        def compute(missing: list[Any]) -> Iterator[tuple[int, Any]]:
            keys = list(map(fingerprint, missing))
            rows = [replace(starts.get(key, Continuation(i)), index=i) for i, key in enumerate(keys)]
            asked = [request[0] for request in missing] if sampling else missing
            sampler = Sampler(sampling.temperature, sampling.top_k, keys) if sampling else None
            stop = stop_tokens(self.encoder.tokenizer, self.model)

            def has_ended(tokens: list[int]) -> bool:
                return tokens[-1] in stop or is_looping(self.encoder.decode(tokens))

            with self.model.disable_adapter() if adapter_off else nullcontext():
                for row in continued(asked, rows, max_new_tokens, write, sampler, has_ended):
                    yield row.index, [row.tokens, row.logprobs]

        results = cached(self.cache_dir, settings, requests, compute, desc)
        return [Continuation(i, *row) for i, row in enumerate(results)]

    def _decode(
        self, prompts: list[list[int]], limit: int, sampler: Sampler | None, invocation_length: int = 0
    ) -> Iterator[Continuation]:
        """The prompts' continuations, in any order. Where memory runs out, the rest go on in batches half the size."""
        store = None if invocation_length else self.reuse.store
        is_packed = self.fast and enable_layouts(self.model)
        run: Callable[..., Iterator[Continuation]] = partial(decode, store=store) if is_packed else decode_padded
        stop, waiting = stop_tokens(self.encoder.tokenizer, self.model), dict(enumerate(prompts))
        size = self.batch_size or budget_of(self.model).decoded_rows
        while indices := list(waiting):
            size = min(size, len(indices))
            draws = sampler and replace(sampler, seeds=[sampler.seeds[i] for i in indices])
            try:
                for row in run(self.model, list(waiting.values()), stop, limit, size, invocation_length, draws):
                    del waiting[indices[row.index]]
                    yield replace(row, index=indices[row.index])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or (size == 1 and not (store and store.used)):
                    raise
                if size == 1 and store:
                    store.clear()
                size = max(1, size // 2)
                logger.warning(f"Out of memory. Answering goes on with at most {size} rows at a time.")

    def _by_engine(
        self, engine: "AnsweringEngine", prompts: list[list[int]], limit: int, sampler: Sampler | None
    ) -> Iterator[Continuation]:
        """The engine's continuations, with the log-probabilities that the weights in this process give them."""
        written = engine.write(prompts, stop_tokens(self.encoder.tokenizer, self.model), limit, sampler)
        while chunk := list(islice(written, _ENGINE_CHUNK)):
            queries = [(prompts[i] + tokens[:-1], list(enumerate(tokens, len(prompts[i]) - 1))) for i, tokens in chunk]
            found = dict(self._logprobs(queries))
            yield from (Continuation(i, tokens, found[place]) for place, (i, tokens) in enumerate(chunk))

    def finish(self, prompts: Sequence[list[int]], scale: Scale, desc: str | None = None) -> list[list[int]]:
        """The cue, and what the model freely writes after it, for prompts that end where the cue belongs."""
        tree = LevelTree(self.encoder, scale)
        cued = [prompt + tree.cue for prompt in prompts]
        rows = self.generate(cued, max(map(len, tree.paths)) + 1, desc, len(tree.cue) if self.activated else 0)
        return [tree.cue + row.tokens for row in rows]

    def prefers(
        self, conversations: Sequence[Sequence[Message]], word: str, other: str, desc: str | None = None
    ) -> list[float]:
        """P(word) / (P(word) + P(other)) for the start of each reply, with any thinking skipped."""
        options = [self.encoder.text(text, after="\n")[0] for text in (word, other)]
        closing = self.encoder.written("")
        prompts = [self.encoder.prompt(messages) + closing for messages in conversations]
        queries = [(tokens, [(len(tokens) - 1, token) for token in options]) for tokens in prompts]
        return [0.5 + math.tanh((first - second) / 2) / 2 for first, second in self.logprobs(queries, desc)]

    def likeliest(self, queries: Sequence[tuple[list[int], list[list[int]]]]) -> list[int]:
        """For each text and its possible endings, as tokens, the ending that decoding among only those would write.

        Any activated LoRA is off. The pass starts from the keys and values that answering left.
        """

        @torch.no_grad()
        def compute(missing: list[Any]) -> Iterator[tuple[int, int]]:
            prefix = shared_prefix([tokens for tokens, _ in missing])
            forward = CachedForward(self.model, prefix, fast=self.fast, reuse=Reuse(self.reuse.store))
            trees = [Endings(*query) for query in missing]

            def read(batch: list[int]) -> list[int]:
                tokens = sorted({token for i in batch for ending in missing[i][1] for token in ending})
                with self.model.disable_adapter() if self.activated else nullcontext():
                    logits = forward.logits(self.model, [trees[i].tree for i in batch], [trees[i].forks for i in batch])
                at_forks = (dict(zip(tokens, row, strict=True)) for row in logits[:, tokens].tolist())
                return [trees[i].likeliest(list(islice(at_forks, len(trees[i].forks)))) for i in batch]

            for batch, chosen in forward.in_batches([tree.tree for tree in trees], read):
                yield from zip(batch, chosen, strict=True)

        source = replace(self.source, adapter=None) if self.activated else self.source
        return cached(self.cache_dir, [self._identity(source), "likeliest"], queries, compute)

    def logprobs(self, queries: Sequence[Query], desc: str | None = None) -> list[list[float]]:
        """For each query, the log-probabilities that it asks for."""
        return cached(self.cache_dir, [self._identity(self.source), "logprobs"], queries, self._logprobs, desc)

    @torch.no_grad()
    def _logprobs(self, queries: list[Query]) -> Iterator[tuple[int, list[float]]]:
        forward = CachedForward(self.model, shared_prefix([tokens for tokens, _ in queries]), fast=self.fast)
        rows = [TokenTree(tokens) for tokens, _ in queries]

        def read(batch: list[int]) -> list[list[float]]:
            keep = [[position for position, _ in queries[i][1]] for i in batch]
            logprobs = forward.base_pass([rows[i] for i in batch], keep).logits.float().log_softmax(-1)
            tokens = torch.tensor([[token] for i in batch for _, token in queries[i][1]], device=logprobs.device)
            return [part.tolist() for part in logprobs.gather(1, tokens)[:, 0].cpu().split(list(map(len, keep)))]

        for batch, found in forward.in_batches(rows, read, [None] * len(rows)):
            yield from zip(batch, found, strict=True)

    def base_levels(self, rows: Sequence[LabelledRow], levels: LevelTree, desc: str | None = None) -> list[BaseLevels]:
        """Each row's confidence levels with any activated LoRA off, and the log-probabilities of its reply."""
        source = replace(self.source, adapter=None) if self.activated else self.source
        return self._read_levels(rows, levels, source, "base levels", base_levels, desc)

    def tuned_levels(self, rows: Sequence[LabelledRow], levels: LevelTree, desc: str | None = None) -> list[Levels]:
        """Each row's confidence levels with the adapter on."""
        return self._read_levels(
            rows, levels, self.source, "levels", lambda forward, *rest: tuned_levels(forward, self.model, *rest), desc
        )

    def read_ahead(self, row: LabelledRow, levels: LevelTree) -> None:
        """Rate the sentences of an unfinished reply into `reuse.read_ahead`, so that the final rating skips them."""
        read_ahead(CachedForward(self.model, [], fast=self.fast, reuse=self.reuse), row, levels)

    def _read_levels(
        self,
        rows: Sequence[LabelledRow],
        levels: LevelTree,
        source: ModelSource,
        kind: str,
        read: Callable[..., Iterator[tuple[int, Any]]],
        desc: str | None,
    ) -> list[Any]:
        requests = [
            (row.prompt_ids, row.answer_ids, tuple(part.cue_ids or part.stop for part in row.parts)) for row in rows
        ]
        by_request = dict(zip(requests, rows, strict=True))

        def compute(missing: list[Any]) -> Iterator[tuple[int, Any]]:
            prompts = [request[0] for request in missing]
            prefix = shared_prefix(prompts)
            forward = CachedForward(self.model, prefix, self.invocation_length, fast=self.fast, reuse=self.reuse)
            return read(forward, [by_request[request] for request in missing], levels)

        settings = [self._identity(source), kind, levels.cue, levels.paths] if rows else None
        return cached(self.cache_dir, settings, requests, compute, desc)

    def _identity(self, source: ModelSource) -> list[Any]:
        if not self.cache_dir:
            return []
        if source.adapter not in self._fingerprints:  # it reads the weights' files
            self._fingerprints[source.adapter] = source.cache_key(self.cache_dir)
        return [self._fingerprints[source.adapter], self.encoder.tokenizer.eos_token_id]
