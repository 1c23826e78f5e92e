"""`calibrated` for a verifier: logistic regressions on a sentence's level and on its overlap with the source."""

import random
import zlib
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress
from typing import ClassVar

import numpy as np
from scipy.special import expit

from conftuner_trl.calibration.calibrator import Calibrator, unstandardised
from conftuner_trl.calibration.conflicts import CONFLICTS, conflicts
from conftuner_trl.calibration.logistic import EDGE, fit_logistic, log_odds
from conftuner_trl.calibration.replies import Rate, ReplyCalibration, profile
from conftuner_trl.metrics.scores import Array
from conftuner_trl.metrics.words import OVERLAP_FEATURES, overlap_features, word_runs
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.rows.targets import RowTargets

# The ridge penalties on the standardised weights: of the score, and of each measure of overlap.
_SCORE_RIDGE, _OVERLAP_RIDGE = 0.1, 10.0
# Without spans, the share of a wrong reply's sentences that are first taken to be right, and how often that is refined.
FIRST_GUESS, ROUNDS = 0.8, 3
# The tuned model's levels give only a slope and an offset, so this many sentences are enough.
_SENTENCES_READ = 512
# With no real label, this share of a writer's sentences is taken to be right.
_USUAL_SHARE = 0.85
# With none, each step in the count of new words gets this weight. Made-up rows would teach it wrongly: their wrong
# sentences are short and mostly copied, and real ones are not.
_NEW_WORDS, _NEW_WORDS_WEIGHT = "count of new words", -1.0
# What a conflict adds to a sentence's log-odds until rows say otherwise, and how firmly that is held.
_CONFLICT_WEIGHT, _CONFLICT_RIDGE = -3.5, 2.0
# A reply's doubt is this norm of its sentences'. Their sum would sink a long reply that has no doubtful sentence.
_NORM = 2.0


def text_of(tokens: Sequence[int], encoder: ChatEncoder) -> str:
    """The text of some of a row's tokens."""
    return encoder.decode(tokens).removeprefix(encoder.opening)


def sentence_features(row: LabelledRow, means: Sequence[float], encoder: ChatEncoder) -> list[list[float]]:
    """The calibrators' inputs for the whole reply and then for each sentence, from each one's mean level.

    Each is `SentenceCalibration.inputs` followed by `CONFLICTS`.
    """
    spans = [row.answer_ids, *(row.answer_ids[part.start : part.stop] for part in row.parts)]
    source, texts = text_of(row.prompt_ids, encoder), [text_of(span, encoder) for span in spans]
    found = zip(log_odds(means).tolist(), overlap_features(source, texts), conflicts(source, texts), strict=True)
    return [[level, *overlap, *conflicting] for level, overlap, conflicting in found]


def word_profile(row: LabelledRow, inputs: list[list[float]]) -> list[float]:
    """`profile` for a verifier, from the row's `sentence_features`."""
    return [*profile(row, ())[:2], inputs[0][SentenceCalibration.inputs.index("share of new words")]]


def fit_on_score(inputs: Array, correct: Array, weights: Array | None = None) -> Calibrator:
    """From [rows, 1 + features] inputs, a score first, and [rows] labels. These may be chances, or NaN to leave out."""
    known = ~np.isnan(correct)
    inputs, correct, counts = inputs[known], correct[known], 1.0 if weights is None else weights[known]
    mean, deviation, others = inputs.mean(0), inputs.std(0) + 1e-3, inputs.shape[1] - 1
    ridge = np.array([0, _SCORE_RIDGE, *[_OVERLAP_RIDGE] * others])
    # A score that points the wrong way does so by chance. Clipping the labels keeps the fit of one class finite.
    bounds = [(None, None), (0, None), *[(None, None)] * others]
    w, _ = fit_logistic((inputs - mean) / deviation, correct.clip(EDGE, 1 - EDGE), ridge, bounds=bounds, counts=counts)
    return Calibrator(unstandardised(w, mean, deviation), [0.0, 0.0], inputs.min(0).tolist(), inputs.max(0).tolist())


def all_right(chances: Array, reply_of: Array, replies: int, norm: float = 1.0) -> Array:
    """[replies] the product of each one's sentences' `chances`. `reply_of` numbers each sentence's reply.

    With a `norm` above 1, slight doubts count for less.
    """
    doubts = -np.log(np.clip(chances, EDGE, 1 - EDGE))
    return np.exp(-(np.bincount(reply_of, doubts**norm, replies) ** (1 / norm)))


def expected_labels(labels: Array, chances: Array, reply_of: Array, correct: Array) -> Array:
    """[sentences] labels, with a chance in place of each NaN whose reply is known to be wrong.

    That is the chance that the sentence is right, given that at least one of its reply's is not.
    """
    whole = all_right(chances, reply_of, len(correct))[reply_of]
    given_wrong = ((chances - whole) / (1 - whole)).clip(0, 1)
    return np.where(np.isnan(labels) & (correct[reply_of] == 0), given_wrong, labels)


@dataclass(frozen=True)
class SentenceCalibration(ReplyCalibration):
    """`part` is for each sentence, and `reply` for the sentences' estimates taken together.

    Attributes:
        wording: in a stored file, a weight for each hashed bucket of a reply's words, whose score is one more input to
            `reply`. It is applied, and never fitted.
        conflict_weights: what each of `CONFLICTS` adds to a sentence's log-odds.
        norm: as for `all_right`.
        is_checked: whether it was fitted on real labels.
    """

    part: Calibrator
    wording: list[float] | None = None
    conflict_weights: Sequence[float] = (0.0,) * len(CONFLICTS)
    norm: float = 1.0
    is_checked: bool = True

    inputs: ClassVar[tuple[str, ...]] = ("level", *OVERLAP_FEATURES)

    @property
    def uses_level(self) -> bool:
        """Whether the model's own confidence adds anything to word overlap."""
        return self.part.uses_level

    @classmethod
    def fit(cls, rows: Sequence[LabelledRow], inputs: Sequence[list[list[float]]]) -> "SentenceCalibration":
        """From rows and their `sentence_features`.

        Made-up rows help to weigh the conflicts. They give the scale only if no row has a real label.
        """
        reply_of = np.repeat(np.arange(len(rows)), [len(row.parts) for row in rows])
        correct = np.array([row.labels()[0] for row in rows])
        is_real, is_made_up = (np.array([row.origin.is_real == real for row in rows]) for real in (True, False))
        is_checked = not np.isnan(correct[is_real]).all()
        labels = np.concatenate([row.labels()[1:] for row in rows])
        x, conflicting = np.hsplit(np.array([line for lines in inputs for line in lines[1:]]), [len(cls.inputs)])

        chances = np.full(len(labels), FIRST_GUESS)
        for _ in range(ROUNDS if is_checked else 0):
            expected = expected_labels(labels, chances, reply_of, correct)
            part = fit_on_score(x[is_real[reply_of]], expected[is_real[reply_of]])
            chances = part(x)
        if not is_checked:
            part, expected = _unchecked(x, labels, is_real[reply_of]), labels
        weights = _conflict_weights(log_odds(part(x)), conflicting, expected, is_made_up[reply_of])

        wholes = np.array([lines[0][: len(cls.inputs)] for lines in inputs])
        wholes[:, 0] = log_odds(all_right(_with_conflicts(part(x), conflicting @ weights), reply_of, len(rows), _NORM))
        unchanged = Calibrator([0.0, 1.0, *[0.0] * len(OVERLAP_FEATURES)], [0.0, 0.0])
        reply = fit_on_score(wholes[is_real], correct[is_real]) if is_checked else unchanged
        fitted = cls.of(reply, part, list(compress(map(word_profile, rows, inputs), is_real)))
        return replace(fitted, conflict_weights=weights.tolist(), norm=_NORM, is_checked=is_checked)

    def estimate(self, inputs: list[list[float]], text: str = "") -> list[float | None]:
        """`calibrated` for the whole reply and then for each sentence, from their `sentence_features`."""
        x, conflicting = np.hsplit(np.array(inputs), [len(self.inputs)])
        sentences, others = _with_conflicts(self.part(x[1:]), conflicting[1:] @ self.conflict_weights), list(x[0, 1:])
        if self.wording:
            runs = (" ".join(run).encode(errors="replace") for of_size in word_runs(text)[:2] for run in of_size)
            buckets = {zlib.crc32(run) % len(self.wording) for run in runs}
            others.append(sum(self.wording[bucket] for bucket in buckets) / max(1, len(buckets)) ** 0.5)
        together = all_right(sentences, np.zeros(len(sentences), int), 1, self.norm)
        whole = self.reply([[*log_odds(together), *others]])[0]
        return [round(float(value), 6) for value in (min([whole, *sentences]), *sentences)]


def _with_conflicts(chances: Array, shifts: Array) -> Array:
    return np.where(shifts == 0, chances, expit(log_odds(chances) + shifts))


def _unchecked(x: Array, labels: Array, is_real: Array) -> Calibrator:
    """The level as the made-up sentences scale it, moved to the usual share of right ones, and the new words."""
    offset, slope = fit_on_score(x[:, :1], labels).weights
    usual, made_up = log_odds([_USUAL_SHARE, float(np.nanmean(labels))]).tolist()
    others = [_NEW_WORDS_WEIGHT * (name == _NEW_WORDS) for name in OVERLAP_FEATURES]
    offset += usual - made_up - float(x[is_real, 1:].mean(0) @ others)
    return Calibrator([offset, slope, *others], [0.0, 0.0], x.min(0).tolist(), x.max(0).tolist())


def _conflict_weights(odds: Array, conflicting: Array, labels: Array, is_made_up: Array) -> Array:
    """[conflicts] what each adds to the sentences' log-`odds`. Made-up ones have a share of right ones of their own."""
    x = np.column_stack([odds + _CONFLICT_WEIGHT * conflicting.sum(1), is_made_up, conflicting])
    ridge, known = np.array([0.01, 0, 0.01, *[_CONFLICT_RIDGE] * len(CONFLICTS)]), ~np.isnan(labels)
    bounds = [(None, None), (1, 1), (None, None), *[(None, -_CONFLICT_WEIGHT)] * len(CONFLICTS)]
    return _CONFLICT_WEIGHT + fit_logistic(x[known], labels[known], ridge, bounds=bounds)[0][3:]


def fit_sentence_calibration(
    rows: Sequence[LabelledRow], targets: Sequence[RowTargets], rate: Rate, encoder: ChatEncoder
) -> SentenceCalibration:
    """At the end of training.

    The tuned model has seen the labels, so they are fitted with the probe's out-of-fold scores in its levels' place.
    The levels then take that place to the extent that they have learned to follow the teacher.
    """
    pairs = [(row, found) for row, found in zip(rows, targets, strict=True) if row.parts]
    inputs = [sentence_features(row, found.probe, encoder) for row, found in pairs]
    fitted = SentenceCalibration.fit([row for row, _ in pairs], inputs)
    random.Random(0).shuffle(pairs)
    read = pairs[: 1 + bisect(list(accumulate(len(row.parts) for row, _ in pairs)), _SENTENCES_READ)]
    levels = dict(rate([row for row, _ in read]))
    stated = log_odds([mean for i in range(len(read)) for mean in levels[i]["mean"][1:]])
    taught = log_odds([estimate for _, found in read for estimate in found.probabilities[1:]])
    return replace(fitted, part=fitted.part.on_levels(stated, taught))
