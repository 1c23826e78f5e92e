"""The training objective: the terms of `loss`, weighted and added up over a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.rows.layout import LossPositions, loss_positions
from conftuner_trl.rows.logprobs import select_logprobs
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.trainer.loss import format_loss, teacher_loss, tokenized_brier_score, top_k_kl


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


class Objective:
    """The training loss: the tokenized Brier score of `loss.py`, and the terms that go with it.

    Under an application's own prompt the level is always chosen among the valid tokens, so the model needn't learn to
    finish one. An activated LoRA is handed the cue, so it needn't learn to write that.
    """

    def __init__(self, levels: LevelTree, weights: LossWeights, spec: Spec) -> None:
        self.levels, self.weights, self.spec = levels, weights, spec

    def positions(self, row: LabelledRow) -> LossPositions:
        """Where this loss reads the row's logits."""
        return loss_positions(
            row,
            self.levels,
            spell_level=bool(self.weights.format) and not self.spec.prompt.from_application,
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
            correct: [confidences] labels: each row's own and then its parts'. NaN where only the teacher estimates.
            targets: one for each row. None, as in evaluation, leaves out the terms that need them.
        """
        weights, rows = self.weights, len(positions)
        logprobs = select_logprobs(logits, positions, targets if weights.answer_kl else None, self.levels)
        log_q = self.levels.log_q(logprobs.forks)
        values = log_q.new_tensor(self.levels.scale.values)

        # A row's parts weigh together as much as its whole reply.
        shares = values.new_tensor(
            [
                row.weight / (len(row.confidences) - 1 if i else 1)
                for row in positions
                for i in range(len(row.confidences))
            ]
        )
        sizes = [len(row.confidences) for row in positions]

        brier = self.brier_scores(log_q, correct.nan_to_num(), values, sizes)
        terms = {"tokenized_brier": (brier * ~correct.isnan() * shares).sum() / rows}
        if weights.format:
            terms["format"] = format_loss(logprobs.valid).sum() / rows
        if weights.answer_loss:  # the cross-entropy, as a mean over each answer's tokens
            per_token = values.new_tensor([1 / len(row.answer) for row in positions for _ in row.answer])
            terms["answer_loss"] = -(logprobs.written * per_token).sum() / rows
        if targets and weights.teacher:
            estimates = values.new_tensor([estimate for row in targets for estimate in row.probabilities])
            has_level = values.new_tensor([i >= self.levels.first_stated for size in sizes for i in range(size)])
            terms["teacher"] = (teacher_loss(log_q, estimates, values) * shares * has_level).sum() / rows
        if targets and weights.answer_kl:
            starting_model = torch.cat([row.logprobs for row in targets])
            known = ~starting_model[:, 0].isnan()
            terms["answer_kl"] = (
                top_k_kl(logprobs.likeliest[known], starting_model[known].to(logits.device)).sum() / rows
            )

        loss = torch.stack([getattr(weights, name) * term for name, term in terms.items()]).sum()
        detached = {name: term.detach() for name, term in terms.items()}
        return LossOutput(loss, detached, self.stated(logprobs.forks, values, sizes))

    def brier_scores(self, log_q: Tensor, correct: Tensor, values: Tensor, sizes: list[int]) -> Tensor:
        """The tokenized Brier score of each confidence. `sizes` says how many each row has: its own, and its parts'."""
        return tokenized_brier_score(log_q, correct, values)

    def stated(self, forks: Tensor, values: Tensor, sizes: list[int]) -> Tensor:
        """The confidence that greedy decoding would write after each whole reply."""
        return values[self.levels.greedy(forks[[i == 0 for size in sizes for i in range(size)]])]
