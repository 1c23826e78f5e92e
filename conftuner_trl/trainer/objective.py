"""The training objective: pick out the log-probabilities that each term needs, and add up the weighted terms."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.trainer.collator import LabelledRow
from conftuner_trl.trainer.loss import format_loss, teacher_loss, tokenized_brier_score, top_k_kl
from conftuner_trl.trainer.positions import LossPositions, loss_positions
from conftuner_trl.trainer.targets import RowTargets

_NO_TOKEN = -1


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
    """The loss, the unweighted terms in it, and the [batch] confidences that greedy decoding would state."""

    loss: Tensor
    terms: dict[str, Tensor]
    confidence: Tensor


@dataclass
class _Logprobs:
    """Log-probabilities of a batch.

    Attributes:
        forks: [batch, forks, width] of each fork's children.
        valid: [line positions, tokens] of the tokens that keep the confidence line valid, padded with -inf.
        written: [answer positions] of the answer's own tokens.
        likeliest: [answer positions, k] of the tokens that the starting model found likeliest.
    """

    forks: Tensor
    valid: Tensor
    written: Tensor
    likeliest: Tensor


class Objective:
    """The loss for one scale. `activated` says that the adapter acts only from the cue on."""

    def __init__(self, levels: LevelTree, weights: LossWeights, activated: bool = False) -> None:
        self.levels, self.weights, self.activated = levels, weights, activated

    def positions(self, row: LabelledRow) -> LossPositions:
        """Where this loss reads the row's logits."""
        return loss_positions(
            row,
            self.levels,
            learn_format=bool(self.weights.format),
            activated=self.activated,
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
            correct: [batch] labels.
            targets: one for each row. None, as in evaluation, leaves out the terms that need them.
        """
        weights, rows = self.weights, len(positions)
        logprobs = self._select(logits, positions, targets if weights.answer_kl else None)
        log_q = self.levels.log_q(logprobs.forks)
        values = log_q.new_tensor(self.levels.scale.values)

        terms = {"tokenized_brier": tokenized_brier_score(log_q, correct, values).mean()}
        if weights.format:
            terms["format"] = format_loss(logprobs.valid).sum() / rows
        if weights.answer_loss:  # the cross-entropy, as a mean over each answer's tokens
            shares = values.new_tensor([1 / len(row.answer) for row in positions for _ in row.answer])
            terms["answer_loss"] = -(logprobs.written * shares).sum() / rows
        if targets and weights.teacher:
            estimates = values.new_tensor([row.probability for row in targets])
            terms["teacher"] = teacher_loss(log_q, estimates, values).mean()
        if targets and weights.answer_kl:
            starting_model = torch.cat([row.logprobs for row in targets]).to(logits.device)
            terms["answer_kl"] = top_k_kl(logprobs.likeliest, starting_model).sum() / rows

        loss = torch.stack([getattr(weights, name) * term for name, term in terms.items()]).sum()
        detached = {name: term.detach() for name, term in terms.items()}
        return LossOutput(loss, detached, values[self.levels.greedy(logprobs.forks)])

    def _select(
        self, logits: Tensor, positions: Sequence[LossPositions], targets: Sequence[RowTargets] | None
    ) -> _Logprobs:
        """One gather serves every term, since each would add a gradient as large as the logits."""
        wanted: list[list[int]] = []  # for each row of `logits`, the tokens to look up
        answer: list[int] = []  # indices into `wanted`, as are the next two
        line: list[int] = []
        forks = []
        for i, row in enumerate(positions):
            likeliest = targets[i].tokens.tolist() if targets else [[]] * len(row.answer)
            answer += range(len(wanted), len(wanted) + len(row.answer))
            wanted += ([row.tree.tokens[at + 1], *top] for at, top in zip(row.answer, likeliest, strict=True))
            index = {position: len(wanted) + j for j, position in enumerate(row.valid_next)}
            line += index.values()
            forks.append([index[position] for position in row.forks])
            wanted += row.valid_next.values()

        width = max(map(len, wanted))
        tokens = torch.tensor([row + [_NO_TOKEN] * (width - len(row)) for row in wanted], device=logits.device)
        logprobs = logits.float().log_softmax(-1).gather(1, tokens.clamp(min=0))
        k = targets[0].tokens.shape[1] if targets else 0
        return _Logprobs(
            forks=logprobs[tokens.new_tensor(forks)][..., : self.levels.width],
            valid=logprobs[line].masked_fill(tokens[line] == _NO_TOKEN, -torch.inf),
            written=logprobs[answer, 0],
            likeliest=logprobs[answer, 1 : k + 1],
        )
