"""`calibrated` for a verifier: logistic regressions on a sentence's level and on its overlap with the source."""

import math
import random
import zlib
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import ClassVar

import numpy as np

from conftuner_trl.calibration.calibrator import Calibrator, unstandardised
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


def text_of(tokens: Sequence[int], encoder: ChatEncoder) -> str:
    """The text of some of a row's tokens."""
    return encoder.decode(tokens).removeprefix(encoder.opening)


def sentence_features(row: LabelledRow, means: Sequence[float], encoder: ChatEncoder) -> list[list[float]]:
    """The calibrators' inputs for the whole reply and then for each sentence, from each one's mean level."""
    spans = [row.answer_ids, *(row.answer_ids[part.start : part.stop] for part in row.parts)]
    overlaps = overlap_features(text_of(row.prompt_ids, encoder), [text_of(span, encoder) for span in spans])
    return [[level, *overlap] for level, overlap in zip(log_odds(means).tolist(), overlaps, strict=True)]


def word_profile(row: LabelledRow, inputs: list[list[float]]) -> list[float]:
    """`profile` for a verifier, from the row's `sentence_features`."""
    return [*profile(row, ())[:2], inputs[0][SentenceCalibration.inputs.index("share of new words")]]


def fit_on_score(inputs: Array, correct: Array) -> Calibrator:
    """From [rows, 1 + features] inputs, a score first, and [rows] labels. These may be chances, or NaN to leave out."""
    inputs, correct = inputs[~np.isnan(correct)], correct[~np.isnan(correct)]
    mean, deviation, others = inputs.mean(0), inputs.std(0) + 1e-3, inputs.shape[1] - 1
    ridge = np.array([0, _SCORE_RIDGE, *[_OVERLAP_RIDGE] * others])
    # A score that points the wrong way does so by chance. Clipping the labels keeps the fit of one class finite.
    bounds = [(None, None), (0, None), *[(None, None)] * others]
    w, _ = fit_logistic((inputs - mean) / deviation, correct.clip(EDGE, 1 - EDGE), ridge, bounds=bounds)
    return Calibrator(unstandardised(w, mean, deviation), [0.0, 0.0], inputs.min(0).tolist(), inputs.max(0).tolist())


def all_right(chances: Array, reply_of: Array, replies: int) -> Array:
    """[replies] the product of each one's sentences' `chances`. `reply_of` numbers each sentence's reply."""
    return np.exp(np.bincount(reply_of, np.log(np.clip(chances, EDGE, 1 - EDGE)), replies))


def expected_labels(labels: Array, chances: Array, reply_of: Array, correct: Array) -> Array:
    """[sentences] labels, with a chance in place of each NaN whose reply is known to be wrong.

    That is the chance that the sentence is right, given that at least one of its reply's is not.
    """
    whole = all_right(chances, reply_of, len(correct))[reply_of]
    given_wrong = ((chances - whole) / (1 - whole)).clip(0, 1)
    return np.where(np.isnan(labels) & (correct[reply_of] == 0), given_wrong, labels)


@dataclass(frozen=True)
class SentenceCalibration(ReplyCalibration):
    """`part` is for each sentence, and `reply` for the product of the sentences' estimates.

    A stored file may have `wording`: a weight for each hashed bucket of a reply's words, whose score is one more input
    to `reply`. It is applied, and never fitted. `is_checked` is false until it is fitted on real labels.
    """

    part: Calibrator
    wording: list[float] | None = None
    is_checked: bool = True

    inputs: ClassVar[tuple[str, ...]] = ("level", *OVERLAP_FEATURES)

    @property
    def uses_level(self) -> bool:
        """Whether the model's own confidence adds anything to word overlap."""
        return self.part.uses_level

    @classmethod
    def fit(cls, rows: Sequence[LabelledRow], inputs: Sequence[list[list[float]]]) -> "SentenceCalibration":
        """From labelled rows and their `sentence_features`."""
        reply_of = np.repeat(np.arange(len(rows)), [len(row.parts) for row in rows])
        correct = np.array([row.labels()[0] for row in rows])
        labels = np.concatenate([row.labels()[1:] for row in rows])
        x, chances = np.array([line for lines in inputs for line in lines[1:]]), np.full(len(labels), FIRST_GUESS)
        for _ in range(ROUNDS):
            sentence = fit_on_score(x, expected_labels(labels, chances, reply_of, correct))
            chances = sentence(x)
        wholes = np.array([lines[0] for lines in inputs])
        wholes[:, 0] = log_odds(all_right(chances, reply_of, len(rows)))
        return cls.of(fit_on_score(wholes, correct), sentence, list(map(word_profile, rows, inputs)))

    def unchecked(self, made_up_share: float, profiles: Sequence[Sequence[float]]) -> "SentenceCalibration":
        """For real replies with those profiles, after a fit on made-up sentences of which that share were right."""
        usual, made_up = log_odds([_USUAL_SHARE, made_up_share]).tolist()
        part = replace(self.part, weights=[self.part.weights[0] + usual - made_up, *self.part.weights[1:]])
        product = Calibrator([0.0, 1.0, *[0.0] * len(OVERLAP_FEATURES)], [0.0, 0.0])
        return replace(self.of(product, part, profiles), is_checked=False)

    def estimate(self, inputs: list[list[float]], text: str = "") -> list[float | None]:
        """`calibrated` for the whole reply and then for each sentence, from their `sentence_features`."""
        sentences, others = self.part(inputs[1:]).tolist(), inputs[0][1:]
        if self.wording:
            runs = (" ".join(run).encode(errors="replace") for of_size in word_runs(text)[:2] for run in of_size)
            buckets = {zlib.crc32(run) % len(self.wording) for run in runs}
            others.append(sum(self.wording[bucket] for bucket in buckets) / max(1, len(buckets)) ** 0.5)
        whole = float(self.reply([[float(log_odds([math.prod(sentences)])[0]), *others]])[0])
        return [round(value, 6) for value in (min([whole, *sentences]), *sentences)]


def fit_sentence_calibration(
    rows: Sequence[LabelledRow], targets: Sequence[RowTargets], rate: Rate, encoder: ChatEncoder
) -> SentenceCalibration:
    """At the end of training.

    The tuned model has seen the labels, so they are fitted with the probe's out-of-fold scores in its levels' place.
    The levels then take that place to the extent that they have learned to follow the teacher. Made-up rows are used
    only if there is no real label.
    """
    pairs = [(row, found) for row, found in zip(rows, targets, strict=True) if row.parts]
    evidence = [(row, found) for row, found in pairs if row.origin.is_evidence]
    labelled = evidence or [(row, found) for row, found in pairs if row.correct is not None]
    inputs = [sentence_features(row, found.probe, encoder) for row, found in labelled]
    fitted = SentenceCalibration.fit([row for row, _ in labelled], inputs)
    if not evidence:
        share = float(np.mean([label for row, _ in labelled for label in row.labels()[1:]]))
        real = [(row, sentence_features(row, found.probe, encoder)) for row, found in pairs if row.origin.is_real]
        fitted = fitted.unchecked(share, [word_profile(*pair) for pair in real])
    random.Random(0).shuffle(labelled)
    read = labelled[: 1 + bisect(list(accumulate(len(row.parts) for row, _ in labelled)), _SENTENCES_READ)]
    levels = dict(rate([row for row, _ in read]))
    stated = log_odds([mean for i in range(len(read)) for mean in levels[i]["mean"][1:]])
    taught = log_odds([estimate for _, found in read for estimate in found.probabilities[1:]])
    return replace(fitted, part=fitted.part.on_levels(stated, taught))
