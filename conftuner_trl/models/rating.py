"""Rate replies: read a model's distribution over the confidence levels after each, and after each of its fields."""

from collections.abc import Iterator, Sequence
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.layers import only_logits_of
from conftuner_trl.models.base_pass import lay_out, read_rows
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.rows import LabelledRow


class Levels(TypedDict):
    """For each slot of a row, the level that greedy decoding among valid tokens writes, and the mean of all levels."""

    stated: list[float]
    mean: list[float]


class BaseLevels(Levels):
    """The untuned model's levels, and the log-probabilities that it gives the reply's tokens and its `ending`."""

    logprobs: list[float] | None
    ending: NotRequired[float]


def levels_from(forks: Tensor, levels: LevelTree) -> Levels:
    """From the [slots, forks, width] logits of each fork's children."""
    values = levels.scale.values
    means = levels.log_q(forks.float()).exp().cpu() @ torch.tensor(values)
    stated = [values[i] for i in levels.greedy(forks).tolist()]
    if not levels.cue:  # a reply is right if all its sentences are, and is no surer than the worst of them
        means[0] = means[1:].prod()
        stated[0] = min([values[levels.scale.nearest(float(means[0]))], *stated[1:]])
    return {"stated": stated, "mean": means.tolist()}


def base_levels(
    forward: CachedForward, rows: Sequence[LabelledRow], levels: LevelTree
) -> Iterator[tuple[int, BaseLevels]]:
    """Each row's index and its levels with any activated LoRA off, in any order."""
    for i, features in read_rows(forward, rows, [lay_out(row, levels) for row in rows], levels):
        yield (
            i,
            {
                **levels_from(features.forks, levels),
                "logprobs": features.written.tolist(),
                "ending": features.ending.item(),
            },
        )


@torch.no_grad()
def tuned_levels(
    forward: CachedForward, model: Any, rows: Sequence[LabelledRow], levels: LevelTree
) -> Iterator[tuple[int, Levels]]:
    """Each row's index and its levels with the adapter on, in any order. `model` may be wrapped for distribution."""
    layouts = [lay_out(row, levels) for row in rows]
    forward.share_openings(
        [row.prompt_ids[:-1] for row, layout in zip(rows, layouts, strict=True) if not forward.has_read(layout.tree)]
    )
    for batch in forward.batches([layout.tree for layout in layouts], by_opening=not levels.cue):
        keep = [[fork for forks in layouts[i].forks for fork in forks] for i in batch]
        with only_logits_of(forward.model, sorted({token for fork in levels.forks for token in levels.children[fork]})):
            logits = forward.logits(model, [layouts[i].tree for i in batch], keep)
        forks = levels.children_logits(logits.unflatten(0, (-1, len(levels.forks))))
        for i, part in zip(batch, forks.split([len(layouts[i].slots) for i in batch]), strict=True):
            yield i, levels_from(part, levels)
