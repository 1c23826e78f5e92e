"""Rate replies: read a model's distribution over the confidence levels after each, and after each of its parts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from typing import Any, NotRequired

import torch
from torch import Tensor

from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.layers import only_logits_of
from conftuner_trl.models.base_pass import read_rows
from conftuner_trl.prompting.levels import Levels, LevelTree
from conftuner_trl.rows.layout import lay_out
from conftuner_trl.rows.row import LabelledRow, Part
from conftuner_trl.storage import fingerprint

_SENTENCES_KEPT = 4096


class BaseLevels(Levels):
    """The untuned model's levels, and the log-probabilities that it gives the reply's tokens and its `ending`."""

    logprobs: list[float] | None
    ending: NotRequired[float]


def base_levels(
    forward: CachedForward, rows: Sequence[LabelledRow], levels: LevelTree
) -> Iterator[tuple[int, BaseLevels]]:
    """Each row's index and its levels with any activated LoRA off, in any order."""
    for i, features in read_rows(forward, rows, [lay_out(row, levels) for row in rows], levels):
        logprobs, ending = features.written.tolist(), features.ending.item()
        yield i, {**levels.read(features.forks), "logprobs": logprobs, "ending": ending}


@torch.no_grad()
def tuned_levels(
    forward: CachedForward, model: Any, rows: Sequence[LabelledRow], levels: LevelTree
) -> Iterator[tuple[int, Levels]]:
    """Each row's index and its levels with the adapter on, in any order. `model` may be wrapped for distribution."""
    known = [_read_before(forward, row) for row in rows]
    layouts = [
        lay_out(replace(row, parts=row.parts[len(done) :]), levels) for row, done in zip(rows, known, strict=True)
    ]
    forward.share_prefixes(
        [row.prompt_ids[:-1] for row, layout in zip(rows, layouts, strict=True) if not forward.has_read(layout.tree)]
    )
    unread = [i for i, row in enumerate(rows) if not 0 < len(known[i]) == len(row.parts)]
    for i in set(range(len(rows))).difference(unread):  # a verifier states no level for the whole reply
        yield i, levels.read(torch.stack([known[i][0], *known[i]]))

    def read(places: list[int]) -> Tensor:
        some = [layouts[unread[place]] for place in places]
        keep = [[fork for forks in layout.forks for fork in forks] for layout in some]
        return _level_logits(forward, levels, partial(forward.logits, model, [layout.tree for layout in some], keep))

    for places, logits in forward.in_batches([layouts[i].tree for i in unread], read):
        batch = [unread[place] for place in places]
        for i, (whole, *parts) in zip(batch, logits.split([len(layouts[i].confidences) for i in batch]), strict=True):
            yield i, levels.read(torch.stack([whole, *known[i], *parts]))


def read_ahead(forward: CachedForward, row: LabelledRow, levels: LevelTree) -> None:
    """Read a verifier's row as far as its reply has come, so that `tuned_levels` later has only the rest to read."""
    new, ahead = row.parts[len(_read_before(forward, row)) :], forward.reuse.read_ahead
    if ahead is None or (row.parts and not new):
        return
    layout, length = lay_out(replace(row, parts=new), levels), len(row.prompt_ids) + (new[-1].stop if new else 0)
    keep = [fork for forks in layout.forks for fork in forks]
    logits = _level_logits(forward, levels, partial(forward.read_on, layout.tree, keep, length))
    ahead |= {_sentence_key(row, part): found for part, found in zip(new, logits[1:], strict=True)}
    for oldest in list(islice(ahead, max(0, len(ahead) - _SENTENCES_KEPT))):
        del ahead[oldest]


def _level_logits(forward: CachedForward, levels: LevelTree, run: Callable[[], Tensor]) -> Tensor:
    """[confidences, forks, width] logits of the valid next tokens at each `LevelTree` fork, which `run` reads."""
    with only_logits_of(forward.model, sorted({token for fork in levels.forks for token in levels.children[fork]})):
        return levels.children_logits(run().unflatten(0, (-1, len(levels.forks)))).cpu()


def _read_before(forward: CachedForward, row: LabelledRow) -> list[Tensor]:
    """The logits after each of the row's first sentences, as far as they were read ahead."""
    ahead = forward.reuse.read_ahead or {}
    return [
        ahead[key] for key in takewhile(ahead.__contains__, (_sentence_key(row, part) for part in row.parts if ahead))
    ]


def _sentence_key(row: LabelledRow, part: Part) -> str:
    return fingerprint([row.prompt_ids, row.answer_ids[: part.stop]])
