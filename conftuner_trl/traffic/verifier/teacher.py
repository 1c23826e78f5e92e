"""The verifier's teacher: an estimate of the chance that each training sentence is right."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.overlap import OVERLAP_FEATURES
from conftuner_trl.evaluation.scores import Array
from conftuner_trl.models.base_pass import probed_layers
from conftuner_trl.rows.layout import RowLayout
from conftuner_trl.rows.row import LabelledRow, row_groups
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.teacher.estimates import RIDGE, Estimates, ridge_scores
from conftuner_trl.teacher.study import Study
from conftuner_trl.traffic.verifier.calibration import FIRST_GUESS, ROUNDS, expected_labels, fit_on_score
from conftuner_trl.traffic.verifier.features import columns, sentence_features


def sentence_targets(study: Study) -> list[RowTargets]:
    """Each row's targets, from one teacher for all sentences. A reply's estimate is the product of its sentences'."""
    rows, counts = study.rows, [len(row.parts) for row in study.rows]
    if not any(row.parts and row.correct is not None for row in rows):
        raise ConfTunerError("Every labelled reply is empty, so there is no sentence to learn from.")
    reply_of = np.repeat(np.arange(len(rows)), counts)
    words = [line for row in rows for line in sentence_features(row, None, study.levels.encoder, with_nli=False)[1:]]
    estimates = fit_sentence_teacher(
        torch.stack([states for row in study.read(partial(_sentence_states, study.forward)) for states in row]),
        columns(words, OVERLAP_FEATURES),
        np.concatenate([row.labels()[1:] for row in rows]),
        reply_of,
        np.array([row.labels()[0] for row in rows]),
        torch.tensor(row_groups(rows))[reply_of.tolist()],
        np.array([row.weight for row in rows])[reply_of],
    )
    none = torch.zeros(0, 0)  # no log-probability is read
    return [
        RowTargets([own.prod().item(), *own.tolist()], [probe.prod().item(), *probe.tolist()], none, none, none)
        for own, probe in zip(estimates.teacher.split(counts), estimates.probe.split(counts), strict=True)
    ]


def _sentence_states(
    forward: CachedForward, rows: Sequence[LabelledRow], layouts: Sequence[RowLayout]
) -> Iterator[tuple[int, list[Tensor]]]:
    """Each row's index, and for each sentence the hidden states at its last token beside their mean over it."""
    probed = probed_layers(len(forward.layers))
    forward.freeze_below(min(forward.depth, probed[0]))

    def read(batch: list[int]) -> Tensor:
        replies = [range(len(rows[i].prompt_ids), len(layouts[i].tree.tokens)) for i in batch]
        seen = forward.states([layouts[i].tree for i in batch], replies, [forward.layers[depth] for depth in probed])
        states = torch.cat([output for _, output in seen], 1).float().split(list(map(len, replies)))
        spans = (own[part.start : part.stop] for i, own in zip(batch, states, strict=True) for part in rows[i].parts)
        return torch.stack([torch.cat([span[-1], span.mean(0)]) for span in spans]).cpu()

    for batch, pooled in forward.in_batches([layout.tree for layout in layouts], read):
        for i, sentences in zip(batch, pooled.split([len(rows[i].parts) for i in batch]), strict=True):
            yield i, [sentence.clone() for sentence in sentences]


def fit_sentence_teacher(
    hidden: Tensor, overlap: Array, labels: Array, reply_of: Array, correct: Array, groups: Tensor, weights: Array
) -> Estimates:
    """Estimate each sentence's chance of being right by a probe alone, so `calibrated` can weigh word overlap apart.

    `probe` is out of fold. `teacher` is from the fit on all rows, since an adapter learns best what is one function of
    the states. Where a reply is wrong and has no spans, its blame is shared out by expectation-maximisation, on the
    probe and word overlap together.

    Args:
        hidden: [sentences, size] hidden states.
        overlap: [sentences, features] of the words that the source lacks.
        labels: [sentences] labels, with NaN where they are not known.
        reply_of: [sentences] the index of each one's reply.
        correct: [replies] labels, with NaN for an unlabelled one.
        groups: [sentences] numbers, alike for those that are not independent.
        weights: [sentences] how much each label counts.
    """
    chances = np.full(len(labels), FIRST_GUESS)
    for _ in range(ROUNDS if (np.isnan(labels) & (correct[reply_of] == 0)).any() else 1):
        expected = expected_labels(labels, chances, reply_of, correct)
        scores = ridge_scores(hidden, torch.tensor(expected, dtype=torch.float32), groups, RIDGE, torch.tensor(weights))
        inputs = np.column_stack([scores[1], overlap])
        chances = fit_on_score(inputs, expected, weights)(inputs)
    scale = fit_on_score(inputs[:, :1], expected, weights)
    return Estimates(*(torch.tensor(scale(own[:, None].numpy()), dtype=torch.float32) for own in scores))
