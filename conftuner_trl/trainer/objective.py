"""The training objective: pick out the log-probabilities that each term needs, and add up the weighted terms."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from conftuner_trl.models.rating import levels_from
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.rows import LabelledRow
from conftuner_trl.prompting.spec import Spec
from conftuner_trl.trainer.loss import format_loss, product_brier_score, teacher_loss, tokenized_brier_score, top_k_kl
from conftuner_trl.trainer.positions import LossPositions, loss_positions
from conftuner_trl.trainer.targets import RowTargets

_NO_TOKEN = -1
# The most logits that are held in float32 at once.
_CHUNK_LOGITS = 2**24


@dataclass(frozen=True)
class LossWeights:
    """The weight of each term, by the name that it is logged under. The defaults give the paper's Brier score alone."""

    tokenized_brier: float = 1.0
    format: float = 0.0
    answer_loss: float = 0.0
    teacher: float = 0.0
    answer_kl: float = 0.0


@dataclass
class LossOutput:
    """The loss, its unweighted terms, and the [batch] confidences that greedy decoding would state in the replies."""

    loss: Tensor
    terms: dict[str, Tensor]
    confidence: Tensor


@dataclass
class _Logprobs:
    """Log-probabilities of a batch.

    Attributes:
        forks: [slots, forks, width] of each fork's children.
        valid: [line positions, tokens] of the tokens that keep the confidence line valid, padded with -inf.
        written: [answer positions] of the answer's own tokens.
        likeliest: [answer positions, k] of the tokens that the starting model found likeliest.
    """

    forks: Tensor
    valid: Tensor
    written: Tensor
    likeliest: Tensor


class Objective:
    """The loss for one scale.

    Under an application's own prompt the level is always chosen among the valid tokens, so the model needn't learn to
    finish one. An activated LoRA is handed the cue, so it needn't learn to write that.
    """

    def __init__(self, levels: LevelTree, weights: LossWeights, spec: Spec | None = None) -> None:
        self.levels, self.weights, self.spec = levels, weights, spec or Spec()

    def positions(self, row: LabelledRow) -> LossPositions:
        """Where this loss reads the row's logits."""
        return loss_positions(
            row,
            self.levels,
            spell_level=bool(self.weights.format) and not self.spec.prompt.is_own,
            write_cue=bool(self.weights.format) and not self.spec.activated,
            answer_kl=bool(self.weights.answer_kl),
            answer_loss=bool(self.weights.answer_loss),
        )

    def __call__(
        self, logits: Tensor, positions: Sequence[LossPositions], correct: Tensor, targets: Sequence[RowTargets] | None
    ) -> LossOutput:
        """The loss of a batch. Each term is a mean over its rows.

        Args:
            logits: [kept, vocabulary], at each row's `LossPositions.keep()` in turn.
            positions: one for each row.
            correct: [slots] labels: each row's own and then its fields'. NaN where only the teacher has an estimate.
            targets: one for each row. None, as in evaluation, leaves out the terms that need them.
        """
        weights, rows = self.weights, len(positions)
        logprobs = self._select(logits, positions, targets if weights.answer_kl else None)
        log_q = self.levels.log_q(logprobs.forks)
        values = log_q.new_tensor(self.levels.scale.values)

        # A row's parts weigh together as much as its whole reply.
        shares = values.new_tensor(
            [1 / (len(row.slots) - 1) if i else 1 for row in positions for i in range(len(row.slots))]
        )
        is_whole = [i == 0 for row in positions for i in range(len(row.slots))]

        brier, sizes = tokenized_brier_score(log_q, correct.nan_to_num(), values), [len(row.slots) for row in positions]
        stated, teacher_shares = values[self.levels.greedy(logprobs.forks[is_whole])], shares.clone()
        if self.spec.is_verifier:  # a reply has no level of its own: its sentences' give it one
            pairs = zip(log_q.split(sizes), correct.nan_to_num().split(sizes), strict=True)
            brier[is_whole] = torch.stack(
                [product_brier_score(slots[1:], labels[0], values) for slots, labels in pairs]
            )
            teacher_shares[is_whole] = 0
            by_row = logprobs.forks.detach().split(sizes)
            stated = values.new_tensor([levels_from(forks, self.levels)["stated"][0] for forks in by_row])
        terms = {"tokenized_brier": (brier * ~correct.isnan() * shares).sum() / rows}
        if weights.format:
            terms["format"] = format_loss(logprobs.valid).sum() / rows
        if weights.answer_loss:  # the cross-entropy, as a mean over each answer's tokens
            per_token = values.new_tensor([1 / len(row.answer) for row in positions for _ in row.answer])
            terms["answer_loss"] = -(logprobs.written * per_token).sum() / rows
        if targets and weights.teacher:
            estimates = values.new_tensor([estimate for row in targets for estimate in row.probabilities])
            terms["teacher"] = (teacher_loss(log_q, estimates, values) * teacher_shares).sum() / rows
        if targets and weights.answer_kl:
            starting_model = torch.cat([row.logprobs for row in targets]).to(logits.device)
            known = ~starting_model[:, 0].isnan()
            terms["answer_kl"] = top_k_kl(logprobs.likeliest[known], starting_model[known]).sum() / rows

        loss = torch.stack([getattr(weights, name) * term for name, term in terms.items()]).sum()
        detached = {name: term.detach() for name, term in terms.items()}
        return LossOutput(loss, detached, stated)

    def _select(
        self, logits: Tensor, positions: Sequence[LossPositions], targets: Sequence[RowTargets] | None
    ) -> _Logprobs:
        """One gather serves every term, since each would add a gradient as large as the logits."""
        wanted: list[list[int]] = []  # for each row of `logits`, the tokens to look up
        answer: list[int] = []  # indices into `wanted`, as are the next two
        line: list[int] = []
        forks: list[list[int]] = []
        for i, row in enumerate(positions):
            likeliest = targets[i].tokens.tolist() if targets else [[]] * len(row.answer)
            answer += range(len(wanted), len(wanted) + len(row.answer))
            wanted += ([row.tree.tokens[at + 1], *top] for at, top in zip(row.answer, likeliest, strict=True))
            index = {position: len(wanted) + j for j, position in enumerate(row.valid_next)}
            line += index.values()
            forks += ([index[position] for position in slot] for slot in row.forks)
            wanted += row.valid_next.values()

        width = max(map(len, wanted))
        tokens = torch.tensor([row + [_NO_TOKEN] * (width - len(row)) for row in wanted], device=logits.device)
        logprobs = _logprobs_of(logits, tokens.clamp(min=0))
        k = targets[0].tokens.shape[1] if targets else 0
        return _Logprobs(
            forks=logprobs[tokens.new_tensor(forks)][..., : self.levels.width],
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
