"""`calibrated` for a verifier: logistic regressions on a sentence's level and on what the source lacks of it."""

import random
import zlib
from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress, groupby

import numpy as np
from scipy.special import expit

from conftuner_trl.evaluation.calibration import Rate, ReplyCalibration, profile
from conftuner_trl.evaluation.calibrator import Calibrator, unstandardised
from conftuner_trl.evaluation.logistic import EDGE, fit_logistic, log_odds
from conftuner_trl.evaluation.overlap import OVERLAP_FEATURES, overlap_features, word_runs
from conftuner_trl.evaluation.scores import Array
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.traffic.verifier.claims import admits_ignorance, claim_of
from conftuner_trl.traffic.verifier.conflicts import CONFLICTS, conflicts
from conftuner_trl.traffic.verifier.novelty import NOVELTY, novelty
from conftuner_trl.traffic.verifier.source import Source

# *Signs* are rule-based findings about a sentence. Each moves its log-odds by this much, until labels say otherwise.
SIGNS = dict(zip(CONFLICTS, (-3.5, -4.5, -3.5), strict=True)) | {"no claim": 3.0, "copied": 3.0}
_SIGN_RIDGE = 2.0
SENTENCE_FEATURES = ("level", *OVERLAP_FEATURES, *NOVELTY, *SIGNS)
_FITTED = ("level", *NOVELTY)
# The ridge penalties on the standardised weights: of the score, and of each measure of the words.
_SCORE_RIDGE, _OVERLAP_RIDGE = 0.1, 10.0
# Without spans, the share of a wrong reply's sentences that are first taken to be right, and how often that is refined.
FIRST_GUESS, ROUNDS = 0.8, 3
# The tuned model's levels give only a slope and an offset, so this many sentences are enough.
_SENTENCES_READ = 512
# The intercept and weights with no real label. Made-up rows would teach them wrongly: their wrong sentences are short
# and mostly copied, and real ones are not.
_UNCHECKED_INTERCEPT = 4.5
_UNCHECKED = {
    "level": 0.3,
    "new figures": -1.0,
    "new names": -1.0,
    "count of new terms": -0.7,
    "share of new links": -1.5,
    "count of stray terms": -0.5,
}
# A reply's doubt is this norm of its sentences'. Their sum would sink a long reply that has no doubtful sentence.
_NORM = 2.0


def text_of(tokens: Sequence[int], encoder: ChatEncoder) -> str:
    """The text of some of a row's tokens."""
    return encoder.decode(tokens).removeprefix(encoder.think_tag)


def source_of(row: LabelledRow, encoder: ChatEncoder) -> str:
    """The prompt's text. A special token is a line break, since it may be all that parts a role from its message."""
    runs = groupby(row.prompt_ids, encoder.special_tokens.__contains__)
    return "\n".join(text_of(list(run), encoder) for is_special, run in runs if not is_special)


def sentence_features(row: LabelledRow, means: Sequence[float], encoder: ChatEncoder) -> list[list[float]]:
    """`SENTENCE_FEATURES` for the whole reply and then for each sentence, from each one's mean level."""
    spans = [row.answer_ids, *(row.answer_ids[part.start : part.stop] for part in row.parts)]
    source, texts = Source(source_of(row, encoder)), [text_of(span, encoder) for span in spans]
    claims = list(map(claim_of, texts[1:]))
    claims.insert(0, "\n".join(claims))
    # To say only that the source has no answer is to deny one that it has.
    is_evasive = not any(claims[1:]) and source.answers_last_question()
    denials = [is_evasive and admits_ignorance(text) for text in texts]
    signs = [_signs(source, claim, is_denial) for claim, is_denial in zip(claims, denials, strict=True)]
    found = zip(
        log_odds(means).tolist(), overlap_features(source.text, texts), novelty(source, claims), signs, strict=True
    )
    return [[level, *overlap, *new, *own] for level, overlap, new, own in found]


def _signs(source: Source, claim: str, is_denial: bool) -> list[float]:
    conflicting = [0.0, 0.0, 1.0] if is_denial else conflicts(source, claim)
    return [*conflicting, float(not claim and not is_denial), float(source.quotes(claim) and not any(conflicting))]


def columns(lines: Array | Sequence[Sequence[float]], names: Iterable[str]) -> Array:
    """The named columns of `sentence_features` lines, as a [lines, names] array."""
    return np.reshape(lines, (-1, len(SENTENCE_FEATURES)))[:, list(map(SENTENCE_FEATURES.index, names))]


def word_profile(row: LabelledRow, inputs: list[list[float]]) -> list[float]:
    """The traits that tell if a verifier's row is out of range: its two log-lengths, and its share of new words."""
    return [*profile(row, ())[:2], inputs[0][SENTENCE_FEATURES.index("share of new words")]]


def fit_on_score(inputs: Array, correct: Array, weights: Array | None = None) -> Calibrator:
    """Fit a calibrator on [rows, 1 + features] inputs, a score first. Labels may be chances, or NaN to skip a row."""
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
    """A verifier's calibration: `part` calibrates each sentence, and `reply` the sentences' estimates taken together.

    Attributes:
        features: those of `SENTENCE_FEATURES` that the calibrators take.
        wording: in a stored file, a weight for each hashed bucket of a reply's words, whose score is one more input to
            `reply`. It is applied, and never fitted.
        sign_weights: what each of `SIGNS` adds to a sentence's log-odds.
        norm: the norm that combines the sentences' doubts in `all_right`. Above 1, slight doubts count for less.
        is_checked: whether it was fitted on real labels.
    """

    part: Calibrator
    features: Sequence[str] = _FITTED
    wording: list[float] | None = None
    sign_weights: Sequence[float] = (0.0,) * len(SIGNS)
    norm: float = 1.0
    is_checked: bool = True

    @property
    def uses_level(self) -> bool:
        """Whether the model's own confidence adds anything to the words."""
        return self.part.uses_level

    @classmethod
    def fit(cls, rows: Sequence[LabelledRow], inputs: Sequence[list[list[float]]]) -> "SentenceCalibration":
        """Fit the calibration on rows and their `sentence_features`.

        Beside real labels, made-up rows help to weigh the signs. With none, the weights are fixed.
        """
        reply_of = np.repeat(np.arange(len(rows)), [len(row.parts) for row in rows])
        correct = np.array([row.labels()[0] for row in rows])
        is_real, is_made_up = (np.array([row.origin.is_real == real for row in rows]) for real in (True, False))
        is_checked = not np.isnan(correct[is_real]).all()
        labels = np.concatenate([row.labels()[1:] for row in rows])
        sentences = [line for lines in inputs for line in lines[1:]]
        x, signs = columns(sentences, _FITTED), columns(sentences, SIGNS)

        part = _with_weights(_UNCHECKED_INTERCEPT, _UNCHECKED)
        chances, expected = np.full(len(labels), FIRST_GUESS), labels
        for _ in range(ROUNDS if is_checked else 0):
            expected = expected_labels(labels, chances, reply_of, correct)
            part = fit_on_score(x[is_real[reply_of]], expected[is_real[reply_of]])
            chances = part(x)
        weights = np.array(list(SIGNS.values()))
        if is_checked:
            weights = _sign_weights(log_odds(chances), signs, expected, is_made_up[reply_of])

        wholes = columns([lines[0] for lines in inputs], _FITTED)
        wholes[:, 0] = log_odds(all_right(_shifted(part(x), signs @ weights), reply_of, len(rows), _NORM))
        reply = fit_on_score(wholes[is_real], correct[is_real]) if is_checked else _with_weights(0.0, {"level": 1.0})
        fitted = cls.of(reply, part, list(compress(map(word_profile, rows, inputs), is_real)))
        return replace(fitted, sign_weights=weights.tolist(), norm=_NORM, is_checked=is_checked)

    def estimate(self, inputs: list[list[float]], text: str = "") -> list[float | None]:
        """`calibrated` for the whole reply and then for each sentence, from their `sentence_features`."""
        x, shifts = columns(inputs, self.features), columns(inputs[1:], SIGNS) @ self.sign_weights
        sentences, others = _shifted(self.part(x[1:]), shifts), list(x[0, 1:])
        if self.wording:
            runs = (" ".join(run).encode(errors="replace") for of_size in word_runs(text)[:2] for run in of_size)
            buckets = {zlib.crc32(run) % len(self.wording) for run in runs}
            others.append(sum(self.wording[bucket] for bucket in buckets) / max(1, len(buckets)) ** 0.5)
        together = all_right(sentences, np.zeros(len(sentences), int), 1, self.norm)
        whole = self.reply([[*log_odds(together), *others]])[0]
        return [round(float(value), 6) for value in (min([whole, *sentences]), *sentences)]


def _shifted(chances: Array, shifts: Array) -> Array:
    return np.where(shifts == 0, chances, expit(log_odds(chances) + shifts))


def _with_weights(intercept: float, weights: dict[str, float]) -> Calibrator:
    return Calibrator([intercept, *(weights.get(name, 0.0) for name in _FITTED)], [0.0, 0.0])


def _sign_weights(odds: Array, signs: Array, labels: Array, is_made_up: Array) -> Array:
    """Fit what each of `SIGNS` adds to a sentence's log-`odds`. Made-up sentences get an intercept of their own."""
    usual = np.array(list(SIGNS.values()))
    x = np.column_stack([odds + signs @ usual, is_made_up, signs])
    ridge, known = np.array([0.01, 0, 0.01, *[_SIGN_RIDGE] * len(SIGNS)]), ~np.isnan(labels)
    # The rows may take a sign's weight down to 0, but not turn it round.
    bounds = [(None, None), (1, 1), (None, None), *((None, -w) if w < 0 else (-w, None) for w in usual)]
    return usual + fit_logistic(x[known], labels[known], ridge, bounds=bounds)[0][3:]


def fit_sentence_calibration(
    rows: Sequence[LabelledRow], targets: Sequence[RowTargets], rate: Rate, encoder: ChatEncoder
) -> SentenceCalibration:
    """Fit a verifier's `calibrated` on the training rows, at the end of training.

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
