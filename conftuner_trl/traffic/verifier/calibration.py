"""`calibrated` for a verifier: logistic regressions on each sentence's features, and then on the whole reply's."""

import random
import zlib
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit
from tqdm.auto import tqdm

from conftuner_trl.evaluation.calibration import Rate, ReplyCalibration, profile
from conftuner_trl.evaluation.calibrator import Calibrator, unstandardised
from conftuner_trl.evaluation.logistic import EDGE, fit_logistic, log_odds
from conftuner_trl.evaluation.overlap import word_runs, words_of
from conftuner_trl.evaluation.scores import Array
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.traffic.verifier.entailment import said_in
from conftuner_trl.traffic.verifier.features import SENTENCE_FEATURES, SIGNS, columns, sentence_features, source_of
from conftuner_trl.traffic.verifier.novelty import NOVELTY

_FITTED = ("level", *NOVELTY, "entailment", "no claim")
# The ridge penalties on the standardised weights: of the score, and of each measure of the words.
_SCORE_RIDGE, _OVERLAP_RIDGE = 0.1, 10.0
# Without spans, the share of a wrong reply's sentences that are first taken to be right, and how often that is refined.
FIRST_GUESS, ROUNDS = 0.8, 3
# The tuned model's levels give only a slope and an offset, so this many sentences are enough.
_SENTENCES_READ = 512
# A reply's doubt is this norm of its sentences'. Their sum would sink a long reply that has no doubtful sentence.
_NORM = 2.0
# The *general* estimate is a logistic regression with this intercept and these weights, which no log changes.
_INTERCEPT = 3.6
_GENERAL = {"entailment": 0.2, "count of new terms": -0.6, "share of new terms": -2.0, "new names": -0.7}
_AS_IT_IS = {"level": 1.0}
# A pair of words is kept as one of this many numbers, from which the words can't be read back.
_BUCKETS, _MOST_USUAL_PAIRS = 2**16, 64


def _with_weights(intercept: float, weights: dict[str, float]) -> Calibrator:
    return Calibrator([intercept, *(weights.get(name, 0.0) for name in _FITTED)], [0.0, 0.0])


def teacher_chances(sentences: Sequence[Sequence[float]]) -> Array:
    """[sentences] the general estimate, and no more than the NLI model's own where that read the whole source.

    The model misses support that is spread over a long source, so there its doubt is only one input.
    """
    general = expit(_INTERCEPT + columns(sentences, _GENERAL | SIGNS) @ list((_GENERAL | SIGNS).values()))
    return np.minimum(general, 1 - columns(sentences, ["doubt"])[:, 0])


def word_pairs(source: str) -> set[int]:
    """A hash of each pair of neighbouring words in a conversation."""
    pairs = (" ".join(pair) for text in said_in(source) for pair in pairwise(words_of(text)))
    return {zlib.crc32(pair.encode(errors="replace")) % _BUCKETS for pair in pairs}


def word_profile(row: LabelledRow, inputs: list[list[float]]) -> list[float]:
    """The traits that tell if a verifier's row is out of range: its two log-lengths, and its share of new words."""
    return [*profile(row, ())[:2], inputs[0][SENTENCE_FEATURES.index("share of new words")]]


def fit_on_score(inputs: Array, correct: Array, weights: Array | float = 1, offsets: Array | float = 0) -> Calibrator:
    """Fit a calibrator on [rows, 1 + features] inputs, a score first. Labels may be chances, or NaN to skip a row."""
    known = ~np.isnan(correct)
    inputs = inputs[known]
    correct, counts, offsets = (own[known] for own in np.broadcast_arrays(correct, weights, offsets))
    mean, deviation, others = inputs.mean(0), inputs.std(0) + 1e-3, inputs.shape[1] - 1
    ridge = np.array([0, _SCORE_RIDGE, *[_OVERLAP_RIDGE] * others])
    # A score that points the wrong way does so by chance. Clipping the labels keeps the fit of one class finite.
    bounds = [(None, None), (0, None), *[(None, None)] * others]
    w, _ = fit_logistic((inputs - mean) / deviation, correct.clip(EDGE, 1 - EDGE), ridge, 0, bounds, counts, offsets)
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
    """A verifier's calibration: `part` calibrates each sentence, and `reply` the sentences' estimates taken together.

    Attributes:
        features: those of `SENTENCE_FEATURES` that the calibrators take.
        wording: in a stored file, a weight for each hashed bucket of a reply's words, whose score is one more input to
            `reply`. It is applied, and never fitted.
        sign_weights: what each of `SIGNS` adds to a sentence's log-odds.
        norm: the norm that combines the sentences' doubts in `all_right`. Above 1, slight doubts count for less.
        is_checked: whether it was fitted on real labels.
        general: the intercept and weights for a row that is out of range, where the log's labels say nothing. A file
            from before the NLI model has none, and rates without that model.
        usual_pairs: the `word_pairs` that most of the log's conversations have, such as those of its instructions.
        fewest_usual: a conversation that has fewer of those is out of range.
    """

    part: Calibrator
    features: Sequence[str] = _FITTED
    wording: list[float] | None = None
    sign_weights: Sequence[float] = (0.0,) * len(SIGNS)
    norm: float = 1.0
    is_checked: bool = True
    general: list[float] | None = None
    usual_pairs: Sequence[int] = ()
    fewest_usual: float = 0.0

    @property
    def uses_level(self) -> bool:
        """Whether the model's own confidence adds anything to the other features."""
        return self.part.uses_level

    @classmethod
    def fit(
        cls, rows: Sequence[LabelledRow], inputs: Sequence[list[list[float]]], pairs: Sequence[set[int]]
    ) -> "SentenceCalibration":
        """Fit the calibration on rows, their `sentence_features` and their `word_pairs`.

        With no real label, it is the general estimate, shifted so that as many replies are right as by the teacher.
        """
        reply_of = np.repeat(np.arange(len(rows)), [len(row.parts) for row in rows])
        sentences = [line for lines in inputs for line in lines[1:]]
        x, shifts = columns(sentences, _FITTED), columns(sentences, SIGNS) @ list(SIGNS.values())

        def together(chances: Array) -> Array:
            return all_right(chances, reply_of, len(rows), _NORM)

        part = general = _with_weights(_INTERCEPT, _GENERAL)
        if is_checked := any(row.origin.is_evidence for row in rows):
            correct = np.array([row.labels()[0] for row in rows])
            labels, chances = np.concatenate([row.labels()[1:] for row in rows]), np.full(len(x), FIRST_GUESS)
            # Labels may take back what an aside gains. With the other signs in the fit, they would cancel a conflict.
            gains = SIGNS["no claim"] * x[:, _FITTED.index("no claim")]
            for _ in range(ROUNDS):
                part = fit_on_score(x, expected_labels(labels, chances, reply_of, correct), offsets=gains)
                chances = expit(log_odds(part(x)) + gains)
            wholes = columns([lines[0] for lines in inputs], _FITTED)
            wholes[:, 0] = log_odds(together(expit(log_odds(part(x)) + shifts)))
            reply = fit_on_score(wholes, correct)
        else:
            share, odds = together(teacher_chances(sentences)).mean(), log_odds(general(x)) + shifts
            offset = minimize_scalar(lambda b: abs(together(expit(odds + b)).mean() - share), bounds=(-6, 0)).x
            part, reply = _with_weights(_INTERCEPT + offset, _GENERAL), _with_weights(0.0, _AS_IT_IS)

        counts = Counter(pair for own in pairs for pair in own)
        usual = sorted((pair for pair in counts if counts[pair] > len(rows) / 2), key=lambda p: (-counts[p], p))
        return replace(
            cls.of(reply, part, list(map(word_profile, rows, inputs))),
            sign_weights=list(SIGNS.values()),
            norm=_NORM,
            is_checked=is_checked,
            general=general.weights,
            usual_pairs=(usual := usual[:_MOST_USUAL_PAIRS]),
            fewest_usual=float(np.quantile([len(own.intersection(usual)) for own in pairs], 0.02)) / 2,
        )

    def is_out_of_range(self, profile: Sequence[float]) -> bool:
        """Whether a row is unlike the log. `profile` is its `word_profile`, and then its count of the `usual_pairs`."""
        return profile[-1] < self.fewest_usual or super().is_out_of_range(profile[:-1])

    def estimate(self, inputs: list[list[float]], text: str = "", is_far: bool = False) -> list[float | None]:
        """`calibrated` for the whole reply and then for each sentence, from their `sentence_features`."""
        if is_far and self.general:
            part, reply = Calibrator(self.general, [0.0, 0.0]), _with_weights(0.0, _AS_IT_IS)
            return replace(self, part=part, reply=reply).estimate(inputs)
        x, shifts = columns(inputs, self.features), columns(inputs[1:], SIGNS) @ self.sign_weights
        sentences, others = expit(log_odds(self.part(x[1:])) + shifts), list(x[0, 1:])
        if self.wording:
            runs = (" ".join(run).encode(errors="replace") for of_size in word_runs(text)[:2] for run in of_size)
            buckets = {zlib.crc32(run) % len(self.wording) for run in runs}
            others.append(sum(self.wording[bucket] for bucket in buckets) / max(1, len(buckets)) ** 0.5)
        together = all_right(sentences, np.zeros(len(sentences), int), 1, self.norm)
        whole = self.reply([[*log_odds(together), *others]])[0]
        return [round(float(value), 6) for value in (min([whole, *sentences]), *sentences)]


def fit_sentence_calibration(
    rows: Sequence[LabelledRow], targets: Sequence[RowTargets], rate: Rate, encoder: ChatEncoder
) -> SentenceCalibration:
    """Fit a verifier's `calibrated` on the training rows, at the end of training.

    The tuned model has seen the labels, so they are fitted with the probe's out-of-fold scores in its levels' place.
    The levels then take that place to the extent that they have learned to follow the teacher.
    """
    pairs = [(row, found) for row, found in zip(rows, targets, strict=True) if row.parts]
    shown = tqdm(pairs, "Checking the replies", mininterval=1, delay=2)
    inputs = [sentence_features(row, found.probe, encoder) for row, found in shown]
    words = [word_pairs(source_of(row, encoder)) for row, _ in pairs]
    fitted = SentenceCalibration.fit([row for row, _ in pairs], inputs, words)
    if not fitted.uses_level:
        return fitted
    random.Random(0).shuffle(pairs)
    read = pairs[: 1 + bisect(list(accumulate(len(row.parts) for row, _ in pairs)), _SENTENCES_READ)]
    levels = dict(rate([row for row, _ in read]))
    stated = log_odds([mean for i in range(len(read)) for mean in levels[i]["mean"][1:]])
    taught = log_odds([estimate for _, found in read for estimate in found.probabilities[1:]])
    return replace(fitted, part=fitted.part.on_levels(stated, taught))
