"""Look up, in a batch's logits, the few log-probabilities that the loss needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.rows.layout import LossPositions
from conftuner_trl.rows.targets import RowTargets

_NO_TOKEN = -1
# The most logits that are held in float32 at once.
_CHUNK_LOGITS = 2**24


@dataclass
class Logprobs:
    """Log-probabilities of a batch.

    Attributes:
        forks: [confidences, forks, width] of the valid next tokens at each fork, where the levels' spellings part.
        valid: [line positions, tokens] of the tokens that keep the confidence line valid, padded with -inf.
        written: [answer positions] of the answer's own tokens.
        likeliest: [answer positions, k] of the tokens that the starting model found likeliest.
    """

    forks: Tensor
    valid: Tensor
    written: Tensor
    likeliest: Tensor


def select_logprobs(
    logits: Tensor, positions: Sequence[LossPositions], targets: Sequence[RowTargets] | None, levels: LevelTree
) -> Logprobs:
    """Gather the log-probabilities of all loss terms at once: each gather adds a gradient as large as the logits."""
    wanted: list[list[int]] = []  # for each row of `logits`, the tokens to look up
    answer: list[int] = []  # indices into `wanted`, as are the next two
    line: list[int] = []
    forks: list[list[int]] = []
    for i, row in enumerate(positions):
        likeliest = targets[i].tokens.tolist() if targets else [[]] * len(row.answer)
        answer += range(len(wanted), len(wanted) + len(row.answer))
        wanted += ([row.tree.tokens[at + 1], *top] for at, top in zip(row.answer, likeliest, strict=True))
        index = {position: len(wanted) + j for j, position in enumerate(row.valid_next)}
        forks += ([index[position] for position in slot] for slot in row.forks)
        wanted += row.valid_next.values()
        line += index.values()

    width = max(map(len, wanted))
    tokens = torch.tensor([row + [_NO_TOKEN] * (width - len(row)) for row in wanted], device=logits.device)
    logprobs = _logprobs_of(logits, tokens.clamp(min=0))
    k = targets[0].tokens.shape[1] if targets else 0
    return Logprobs(
        forks=logprobs[tokens.new_tensor(forks)][..., : levels.width],
        valid=logprobs[line].masked_fill(tokens[line] == _NO_TOKEN, -torch.inf),
        written=logprobs[answer, 0],
        likeliest=logprobs[answer, 1 : k + 1],
    )


def _logprobs_of(logits: Tensor, tokens: Tensor) -> Tensor:
    """[positions, k] log-probabilities of the [positions, k] tokens, from [positions, vocabulary] logits.

    With a large vocabulary the whole softmax would take gigabytes, so it is done in parts, and again for the gradient.
    """

    def look_up(part: Tensor, wanted: Tensor) -> Tensor:
        return part.float().log_softmax(-1).gather(1, wanted)

    size = max(1, _CHUNK_LOGITS // logits.shape[1])
    if len(logits) <= size:
        return look_up(logits, tokens)
    parts = zip(logits.split(size), tokens.split(size), strict=True)
    return torch.cat([checkpoint(look_up, *part, use_reentrant=False, preserve_rng_state=False) for part in parts])
