"""The targets of each training row's loss, from one pass of the starting model and the teacher fitted on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor
from torch.nn.functional import pad
from tqdm.auto import tqdm

from conftuner_trl.artifacts.calibration import sentence_features
from conftuner_trl.distributed import map_across_processes
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.base_pass import RowFeatures, RowLayout, read_rows
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.rows import LabelledRow, row_groups
from conftuner_trl.prompting.spec import Spec
from conftuner_trl.trainer.teacher import RIDGE, fit_sentence_teacher, fit_teacher

# Under an application's own prompt, the probe's penalty is lower, and log-probabilities are taken on a log scale,
# because a short or easy reply has nearly all of them close to 0.
OWN_PROMPT_RIDGE, _LOGPROB_FLOOR = 1.0, 1e-3


@dataclass(frozen=True)
class RowTargets:
    """What the starting model says about a row. The targets cache stores these by their field names.

    Attributes:
        probabilities: the teacher's estimate that the answer is right, and then each of its fields.
        probe: the same from the teacher's probe alone.
        written: [answer tokens] log-probabilities of the reply's own tokens.
        tokens: [answer positions, k] the likeliest tokens along the answer.
        logprobs: [answer positions, k] their log-probabilities.
        ending: the log-probability of the reply's ending where it does.
    """

    probabilities: list[float]
    probe: list[float]
    written: Tensor
    tokens: Tensor
    logprobs: Tensor
    ending: float = 0.0

    def for_reply(self, studied: LabelledRow, given: LabelledRow) -> "RowTargets":
        """The targets for a row that the collator may have `given` otherwise than it did when they were computed.

        From where the reply differs, their log-probabilities are NaN, and the KL divergence leaves those out.
        """
        if given.answer_ids == studied.answer_ids:
            return self
        same = len(commonprefix([studied.answer_ids[:-1], given.answer_ids[:-1]]))
        rest = 0, 0, 0, len(given.answer_ids) - same
        return replace(
            self, tokens=pad(self.tokens[:same], rest), logprobs=pad(self.logprobs[:same], rest, value=torch.nan)
        )


def compute_targets(
    forward: CachedForward,
    rows: Sequence[LabelledRow],
    layouts: Sequence[RowLayout],
    levels: LevelTree,
    stop: Sequence[int],
    spec: Spec,
    progress: bool = True,
) -> list[RowTargets]:
    """The targets of each row. `layouts` are the rows as training will run them, and `stop` is as for `read_rows`."""

    def read(part: Sequence[int]) -> list[RowFeatures]:
        found = read_rows(forward, [rows[i] for i in part], [layouts[i] for i in part], levels, stop)
        hidden = not (progress and PartialState().is_main_process)
        by_index = dict(tqdm(found, "Reading the answers", len(part), disable=hidden, mininterval=1))
        return [by_index[i] for i in range(len(part))]

    forward.model.eval()
    features = map_across_processes(read, range(len(rows)))
    groups = row_groups(rows)
    targets = [RowTargets([], [], row.written, row.tokens, row.logprobs, float(row.ending)) for row in features]
    if spec.is_verifier:
        return _with_sentence_estimates(targets, rows, features, groups, levels)
    # Whole replies get one teacher, and fields another. Each slot is a row's index and its own within that row.
    wholes = [(i, 0) for i in range(len(rows))]
    fields = [(i, slot) for i, row in enumerate(rows) for slot in range(1, len(row.parts) + 1)]
    for slots in filter(None, (wholes, fields)):
        estimates = fit_teacher(
            torch.stack([features[i].hidden[slot] for i, slot in slots]),
            torch.stack([reply_statistics(rows[i], features[i], slot, spec.prompt.is_own) for i, slot in slots]),
            torch.tensor([rows[i].labels()[slot] for i, slot in slots]),
            torch.tensor([groups[i] for i, _ in slots]),
            OWN_PROMPT_RIDGE if spec.prompt.is_own else RIDGE,
        )
        for (i, _), teacher, probe in zip(slots, estimates.teacher.tolist(), estimates.probe.tolist(), strict=True):
            targets[i].probabilities.append(teacher)
            targets[i].probe.append(probe)
    return targets


def _with_sentence_estimates(
    targets: list[RowTargets],
    rows: Sequence[LabelledRow],
    features: list[RowFeatures],
    groups: list[int],
    levels: LevelTree,
) -> list[RowTargets]:
    """A verifier has one teacher, for sentences. Its estimate for a reply is the product of theirs."""
    counts = [len(row.parts) for row in rows]
    if not any(row.parts and row.correct is not None for row in rows):
        raise ConfTunerError("Every labelled reply is empty, so there is no sentence to learn from.")
    reply_of = np.repeat(np.arange(len(rows)), counts)
    words = (sentence_features(row, [0.5] * len(row.labels()), levels.encoder)[1:] for row in rows)
    estimates = fit_sentence_teacher(
        torch.cat([found.hidden[1:] for found in features]),
        np.array([line[1:] for lines in words for line in lines]),
        np.concatenate([row.labels()[1:] for row in rows]),
        reply_of,
        np.array([row.labels()[0] for row in rows]),
        torch.tensor(groups)[reply_of.tolist()],
    )
    return [
        replace(
            found,
            probabilities=[teacher.prod().item(), *teacher.tolist()],
            probe=[probe.prod().item(), *probe.tolist()],
        )
        for found, teacher, probe in zip(
            targets, estimates.teacher.split(counts), estimates.probe.split(counts), strict=True
        )
    ]


def reply_statistics(row: LabelledRow, features: RowFeatures, slot: int, log_scale: bool) -> Tensor:
    """The summed log-probability, the summed entropy and the least log-probability, of the reply or of one field."""
    span = slice(row.parts[slot - 1].start, row.parts[slot - 1].stop) if slot else slice(None)
    written, entropy = features.written[span], features.entropy[span].sum()
    statistics = torch.stack([written.sum(), entropy, written.min() if len(written) else entropy])
    return (statistics.abs() + _LOGPROB_FLOOR).log() if log_scale else statistics
