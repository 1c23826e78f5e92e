"""Each term of the loss, against values worked out with plain arithmetic from made-up probabilities."""

from math import log

import pytest
import torch
from scipy.stats import binom

from conftuner_trl import CorrectnessCollator, Prompt
from conftuner_trl.adapters.variants import StatingSpec
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.trainer.loss import teacher_loss
from conftuner_trl.trainer.objective import LossWeights, Objective


def teacher_term(q, estimate, values, last_heads):
    """`last_heads` is the most heads in 100 tosses that count for each level."""

    def kl(target, model):
        return sum(t * log(t / m) for t, m in zip(target, model, strict=True) if t > 0)

    def tosses(p):
        return [
            binom.cdf(b, 100, p) - binom.cdf(a, 100, p) for a, b in zip([-1, *last_heads], last_heads, strict=False)
        ]

    mean = sum(p * value for p, value in zip(q, values, strict=True))
    return (
        8 * kl([estimate, 1 - estimate], [mean, 1 - mean]) + 0.3 * kl(tosses(estimate), q) + 0.7 * kl(tosses(mean), q)
    )


def test_the_teachers_term():
    q, values = [0.2, 0.3, 0.5], [0, 0.5, 1]
    found = teacher_loss(torch.tensor([q]).log(), torch.tensor([0.28]), torch.tensor(values))
    assert found.item() == pytest.approx(teacher_term(q, 0.28, values, [25, 75, 100]), rel=1e-4)


def test_every_term_and_their_weighted_sum(tokenizer):
    levels = CorrectnessCollator(tokenizer, Prompt(scale="0-9")).levels
    weights = LossWeights(format=2, answer_loss=3, teacher=5, answer_kl=7)
    objective = Objective(levels, weights, StatingSpec())
    positions = objective.positions(LabelledRow((30, 31), (40, 41), True))
    digits = levels.children[()]

    def spread(chances):
        """Logits that give those tokens their chances, and token 5 the rest."""
        probabilities = torch.full((len(tokenizer),), 1e-12)
        probabilities[[5, *chances]] = torch.tensor([1 - sum(chances.values()), *chances.values()])
        return probabilities.log() + 3

    at = {position: {valid[0]: 0.9} for position, valid in positions.valid_next.items()}
    at |= {1: {40: 0.5, 50: 0.25}, 2: {41: 0.8, 50: 0.1}}
    at[positions.forks[0][0]] = {digit: 0.32 if i == 6 else 0.02 for i, digit in enumerate(digits)}
    logits = torch.stack([spread(at[position]) for position in positions.keep()])
    before = RowTargets(
        [0.4], [0.4], torch.zeros(1), torch.tensor([[40, 50], [41, 50]]), torch.tensor([[0.6, 0.1], [0.8, 0.1]]).log()
    )
    output = objective(logits, [positions], torch.tensor([1.0]), [before])

    q, values = [0.64 if i == 6 else 0.04 for i in range(10)], [i / 9 for i in range(10)]
    expected = {
        "tokenized_brier": sum(p * (1 - value) ** 2 for p, value in zip(q, values, strict=True)),
        # Each token of the cue, some digit, then the end token.
        "format": -(len(levels.cue) * log(0.9) + log(0.5) + log(0.9)),
        "answer_loss": -(log(0.5) + log(0.8)) / 2,
        "teacher": teacher_term(q, 0.4, values, [5, 16, 27, 38, 50, 61, 72, 83, 94, 100]),
        "answer_kl": 0.6 * log(0.6 / 0.5) + 0.1 * log(0.1 / 0.25) + 0.3 * log(0.3 / 0.25),
    }
    assert {name: term.item() for name, term in output.terms.items()} == pytest.approx(expected, rel=1e-3)
    assert output.loss.item() == pytest.approx(sum(getattr(weights, k) * v for k, v in expected.items()), rel=1e-3)
    assert output.confidence.tolist() == pytest.approx([6 / 9])
