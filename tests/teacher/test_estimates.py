"""The teacher's estimates on a mixture of tasks."""

from types import SimpleNamespace

import torch
from conftest import tiny_model

from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.models.base_pass import RowFeatures
from conftuner_trl.rows.origins import Origin
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.teacher.estimates import fit_teacher
from conftuner_trl.teacher.targets import reply_targets


def test_a_sampled_task_has_its_own_teacher_and_leaves_the_others_alone(tokenizer):
    generator = torch.Generator().manual_seed(0)
    rows, features = [], []
    for i in range(600):
        task, correct = i % 3 if i < 300 else 0, bool(torch.rand((), generator=generator) < 0.5)
        origin = Origin.GRADED if i < 300 else Origin.SAMPLED
        rows.append(LabelledRow((i % 100, task), (1, 2), correct, task=str(task), origin=origin))
        hidden = torch.randn(1, 20, generator=generator)
        hidden[0, task] += 3 * correct  # each task shows it in a place of its own
        features.append(RowFeatures(-torch.ones(1), torch.zeros(()), torch.ones(1), hidden, None, None, None))

    forward = CachedForward(tiny_model(tokenizer), [])

    def estimates(count):
        study = SimpleNamespace(
            rows=rows[:count], read=lambda _: features[:count], forward=forward, layouts=[], levels=None, stop=()
        )
        return torch.tensor([row.probabilities for row in reply_targets(study, 3, log_scale=False)])[:300, 0]

    before, after = estimates(300), estimates(600)
    is_sampled, correct = torch.arange(300) % 3 == 0, torch.tensor([float(row.correct) for row in rows[:300]])
    assert torch.equal(before[~is_sampled], after[~is_sampled])
    assert (after - correct)[is_sampled].square().mean() < 0.12 < 0.2 < (before - correct)[is_sampled].square().mean()


def test_the_teacher_trusts_a_probe_only_as_far_as_it_transfers():
    generator, tasks = torch.Generator().manual_seed(0), torch.arange(600) % 3
    correct = (torch.rand(600, generator=generator) < 0.2 + 0.3 * tasks).float()
    hidden = torch.randn(600, 30, generator=generator)
    hidden[torch.arange(600), tasks] += 4 * (correct - 0.5)  # each task shows it in a place of its own
    by_row, by_task = (
        fit_teacher(hidden, torch.zeros(600, 1), correct, torch.arange(600), 3, t) for t in (None, tasks)
    )
    assert by_row.teacher[tasks == 1].std() > 2 * by_task.teacher[tasks == 1].std()
    for task in range(3):
        assert (by_task.teacher - correct)[tasks == task].mean().abs() < 0.02
