"""A model in this process: its replies, and the probabilities that it gives to text."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache

from conftuner_trl.engine.budgets import decoded_rows
from conftuner_trl.engine.decoding import Continuation, decode, decode_padded
from conftuner_trl.engine.endings import Endings
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.layout_trial import enable_layouts
from conftuner_trl.engine.packing import TokenTree, batches, shared_prefix
from conftuner_trl.engine.reuse import Reuse
from conftuner_trl.engine.sampling import Sampler
from conftuner_trl.models.cache import cached
from conftuner_trl.models.chat import Completion, Sampling
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.models.rating import BaseLevels, base_levels, read_ahead, tuned_levels
from conftuner_trl.prompting.encoding import ChatEncoder, stop_tokens
from conftuner_trl.prompting.levels import Levels, LevelTree
from conftuner_trl.prompting.scales import Scale
from conftuner_trl.records import Message
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.storage import fingerprint

# Tokens, and (position, token) pairs: the chance of each token right after that position is wanted.
Query = tuple[list[int], list[tuple[int, int]]]


class LocalModel:
    """A model in this process. It loads its weights on first need, and caches every result under any `cache_dir`.

    Unless `resident`, the weights are freed after each `chat`. With `reuse`, later passes start from the states that
    answering left. `invocation_length` counts the tokens that switch an activated LoRA on, even before the model has
    one. Such an adapter is off while answering.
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
    ) -> list[Completion]:
        """See `Writer.chat`."""
        prompts = [self.encoder.prompt(messages) for messages in conversations]
        completions, special = [], set(self.encoder.tokenizer.all_special_ids)
        for row in self.generate(prompts, max_new_tokens, desc, sampling=sampling):
            is_cut = len(row.tokens) >= max_new_tokens and row.tokens[-1] not in special
            completions.append(Completion.written(self.encoder.decode(row.tokens), row.tokens, row.logprobs, is_cut))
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
    ) -> list[Continuation]:
        """Continuations, in order. An activated LoRA acts from the last `invocation_length` tokens on, if any."""
        adapter_off = self.activated and not invocation_length
        source = replace(self.source, adapter=None) if adapter_off else self.source
        settings = [self._identity(source), "generate", max_new_tokens]
        requests: Sequence[Any] = prompts
        if sampling:
            settings += [sampling.temperature, sampling.top_k]
            requests = [(prompt, sampling.seed, draw) for prompt in prompts for draw in range(sampling.count)]

        def compute(missing: list[Any]) -> Iterator[tuple[int, Any]]:
            sampler = None
            if sampling:
                sampler = Sampler(sampling.temperature, sampling.top_k, [fingerprint(request) for request in missing])
                missing = [request[0] for request in missing]
            store = None if invocation_length else self.reuse.store
            is_packed = self.fast and enable_layouts(self.model)
            run: Callable[..., Iterator[Continuation]] = partial(decode, store=store) if is_packed else decode_padded
            stop, rows = stop_tokens(self.encoder.tokenizer, self.model), self.batch_size or decoded_rows(self.model)
            with self.model.disable_adapter() if adapter_off else nullcontext():
                for row in run(self.model, missing, stop, max_new_tokens, rows, invocation_length, sampler):
                    yield row.index, [row.tokens, row.logprobs]

        results = cached(self.cache_dir, settings, requests, compute, desc)
        return [Continuation(i, *row) for i, row in enumerate(results)]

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
            for batch in forward.batches([tree.tree for tree in trees]):
                keep = [trees[i].forks for i in batch]
                with self.model.disable_adapter() if self.activated else nullcontext():
                    logits = forward.logits(self.model, [trees[i].tree for i in batch], keep)
                for i, own in zip(batch, logits.split(list(map(len, keep))), strict=True):
                    yield i, trees[i].likeliest(own)

        source = replace(self.source, adapter=None) if self.activated else self.source
        return cached(self.cache_dir, [self._identity(source), "likeliest"], queries, compute)

    def logprobs(self, queries: Sequence[Query], desc: str | None = None) -> list[list[float]]:
        """For each query, the log-probabilities that it asks for."""

        @torch.no_grad()
        def compute(missing: list[Query]) -> Iterator[tuple[int, Any]]:
            forward = CachedForward(self.model, shared_prefix([tokens for tokens, _ in missing]), fast=self.fast)
            for batch in batches([forward.cost(TokenTree(tokens)) for tokens, _ in missing], forward.pass_tokens):
                rows = [TokenTree(missing[i][0]) for i in batch]
                keep = [[position for position, _ in missing[i][1]] for i in batch]
                logprobs = forward.base_pass(rows, keep).logits.float().log_softmax(-1)
                tokens = torch.tensor([[token] for i in batch for _, token in missing[i][1]], device=logprobs.device)
                parts = logprobs.gather(1, tokens)[:, 0].split([len(indices) for indices in keep])
                yield from zip(batch, (part.tolist() for part in parts), strict=True)

        return cached(self.cache_dir, [self._identity(self.source), "logprobs"], queries, compute, desc)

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
