"""The targets of each training row's loss, from one pass of the starting model and the teacher fitted on it."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from conftuner_trl.models.base_pass import RowFeatures, read_rows
from conftuner_trl.rows.origins import Origin
from conftuner_trl.rows.row import LabelledRow, row_groups, row_tasks
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.teacher.estimates import fit_teacher
from conftuner_trl.teacher.study import Study

_LOGPROB_FLOOR = 1e-3
# A row's index, and a confidence's within that row: 0 for the whole reply, and then one for each part.
Place = tuple[int, int]


def reply_targets(study: Study, ridge: float, log_scale: bool) -> list[RowTargets]:
    """Each row's targets, by one teacher for replies and one for fields. `log_scale` is for their log-probabilities."""
    rows, groups, tasks = study.rows, row_groups(study.rows), row_tasks(study.rows)
    features = study.read(partial(read_rows, study.forward, levels=study.levels, stop=study.stop))
    estimates: dict[Place, tuple[float, float]] = {}
    for places, folds_by_task in _teachers(rows):
        found = fit_teacher(
            torch.stack([features[i].hidden[part] for i, part in places]),
            torch.stack([_statistics(rows[i], features[i], part, log_scale) for i, part in places]),
            torch.tensor([rows[i].labels()[part] for i, part in places]),
            torch.tensor([groups[i] for i, _ in places]),
            ridge,
            torch.tensor([tasks[i] for i, _ in places]) if tasks and folds_by_task else None,
        )
        estimates |= zip(places, zip(found.teacher.tolist(), found.probe.tolist(), strict=True), strict=True)
    targets = [RowTargets([], [], row.written, row.tokens, row.logprobs, float(row.ending)) for row in features]
    for (i, _), (teacher, probe) in sorted(estimates.items()):
        targets[i].probabilities.append(teacher)
        targets[i].probe.append(probe)
    return targets


def _teachers(rows: Sequence[LabelledRow]) -> Iterator[tuple[list[Place], bool]]:
    """The confidences that each teacher is fitted on, and whether its folds may be tasks. Later ones override.

    What tells two solutions of one problem apart doesn't transfer to other tasks, so folds by task would discard it. A
    task with sampled answers therefore gets a teacher of its own.
    """
    sampled = dict.fromkeys(row.task for row in rows if row.origin is Origin.SAMPLED)
    if not row_tasks(rows):
        yield [(i, 0) for i in range(len(rows))], False
    else:
        yield [(i, 0) for i, row in enumerate(rows) if row.origin is not Origin.SAMPLED], True
        for task in sampled:
            yield [(i, 0) for i, row in enumerate(rows) if row.task == task], False
    if fields := [(i, part) for i, row in enumerate(rows) for part in range(1, len(row.parts) + 1)]:
        yield fields, False


def _statistics(row: LabelledRow, features: RowFeatures, part: int, log_scale: bool) -> Tensor:
    """The summed log-probability, the summed entropy and the least log-probability, of the reply or of one field."""
    span = slice(row.parts[part - 1].start, row.parts[part - 1].stop) if part else slice(None)
    written, entropy = features.written[span], features.entropy[span].sum()
    statistics = torch.stack([written.sum(), entropy, written.min() if len(written) else entropy])
    return (statistics.abs() + _LOGPROB_FLOOR).log() if log_scale else statistics
