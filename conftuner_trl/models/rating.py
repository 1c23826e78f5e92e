"""Rate replies: read a model's distribution over the confidence levels after each, and after each of its parts."""

from collections.abc import Iterator, Sequence
from typing import Any, NotRequired

import torch

from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.layers import only_logits_of
from conftuner_trl.models.base_pass import read_rows
from conftuner_trl.prompting.levels import Levels, LevelTree
from conftuner_trl.rows.layout import lay_out
from conftuner_trl.rows.row import LabelledRow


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
    layouts = [lay_out(row, levels) for row in rows]
    forward.share_openings(
        [row.prompt_ids[:-1] for row, layout in zip(rows, layouts, strict=True) if not forward.has_read(layout.tree)]
    )
    for batch in forward.batches([layout.tree for layout in layouts]):
        keep = [[fork for forks in layouts[i].forks for fork in forks] for i in batch]
        with only_logits_of(forward.model, sorted({token for fork in levels.forks for token in levels.children[fork]})):
            logits = forward.logits(model, [layouts[i].tree for i in batch], keep)
        forks = levels.children_logits(logits.unflatten(0, (-1, len(levels.forks))))
        for i, part in zip(batch, forks.split([len(layouts[i].slots) for i in batch]), strict=True):
            yield i, levels.read(part)
