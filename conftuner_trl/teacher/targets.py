"""The targets of each training row's loss, from one pass of the starting model and the teacher fitted on it."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from accelerate import PartialState
from torch import Tensor

from conftuner_trl.engine.transfers import HOST, solving_device
from conftuner_trl.models.base_pass import RowFeatures, read_rows
from conftuner_trl.rows.origins import Origin
from conftuner_trl.rows.row import LabelledRow, row_groups, row_tasks
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.teacher.estimates import fit_teacher
from conftuner_trl.teacher.study import Study

_LOGPROB_FLOOR = 1e-3
# The teacher reads six hidden states for each confidence, and its fit holds about five float32 copies of them.
_BYTES_PER_WIDTH = 6 * 5 * 4
# A row's index, and a confidence's within that row: 0 for the whole reply, and then one for each part.
Place = tuple[int, int]


def reply_targets(study: Study, ridge: float, log_scale: bool) -> list[RowTargets]:
    """Each row's targets, by one teacher for replies and one for fields. `log_scale` is for their log-probabilities."""
    rows, groups, tasks = study.rows, row_groups(study.rows), row_tasks(study.rows)
    device = _teachers_device(study)
    # Processes exchange their rows through main memory.
    hidden_on = device if PartialState().num_processes == 1 else HOST
    features = study.read(partial(read_rows, study.forward, levels=study.levels, stop=study.stop, hidden_on=hidden_on))
    estimates: dict[Place, tuple[float, float]] = {}
    for places, folds_by_task in _teachers(rows):
        statistics = torch.stack([_statistics(rows[i], features[i], part, log_scale) for i, part in places])
        is_varied = torch.tensor([[rows[i].origin is Origin.VARIED] for i, _ in places])
        if is_varied.any():  # those replies have other lengths and another accuracy, so they get weights of their own
            statistics = torch.cat([statistics * ~is_varied, statistics * is_varied, is_varied], 1)
        found = fit_teacher(
            torch.stack([features[i].hidden[part].to(hidden_on) for i, part in places]).to(device),
            statistics,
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


def _teachers_device(study: Study) -> torch.device:
    """The model's device, if it has room for the teacher's inputs."""
    model, confidences = study.forward.model, sum(len(layout.confidences) for layout in study.layouts)
    needed = confidences * model.config.get_text_config().hidden_size * _BYTES_PER_WIDTH
    return solving_device(model.device) if needed <= study.forward.budget.fitting_bytes else HOST


def _teachers(rows: Sequence[LabelledRow]) -> Iterator[tuple[list[Place], bool]]:
    """The confidences that each teacher is fitted on, and whether its folds may be tasks. Later ones override.

    What tells two solutions of one problem apart doesn't transfer to other tasks, so folds by task would discard it. A
    task with sampled answers therefore gets a teacher of its own. Rows under prompt variants learn from the user's,
    and take no part in the teacher of those.
    """
    has_tasks = bool(row_tasks(rows))
    usual = [i for i, row in enumerate(rows) if not (has_tasks and row.origin is Origin.SAMPLED)]
    own = [i for i in usual if rows[i].origin is not Origin.VARIED]
    if own != usual:
        yield [(i, 0) for i in usual], has_tasks
    if own:
        yield [(i, 0) for i in own], has_tasks
    for task in dict.fromkeys(row.task for row in rows if has_tasks and row.origin is Origin.SAMPLED):
        yield [(i, 0) for i, row in enumerate(rows) if row.task == task and row.origin is not Origin.VARIED], False
    if fields := [(i, part) for i, row in enumerate(rows) for part in range(1, len(row.parts) + 1)]:
        yield fields, False


def _statistics(row: LabelledRow, features: RowFeatures, part: int, log_scale: bool) -> Tensor:
    """The summed log-probability, the summed entropy and the least log-probability, of the reply or of one field."""
    span = slice(row.parts[part - 1].start, row.parts[part - 1].stop) if part else slice(None)
    written, entropy = features.written[span], features.entropy[span].sum()
    statistics = torch.stack([written.sum(), entropy, written.min() if len(written) else entropy])
    return (statistics.abs() + _LOGPROB_FLOOR).log() if log_scale else statistics
