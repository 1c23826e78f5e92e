"""`calibrated`: the best estimate that a reply is right, from the model's levels and the reply's log-probabilities.

It is a logistic regression on a few numbers that any server can give, so it needs no hidden states and no torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from conftuner_trl.evaluation.logistic import Bounds, fit_logistic
from conftuner_trl.evaluation.scores import Array

# The inputs, in order. All but the last rise with the chance of being right, so their weights may not be negative.
# A reply that only repeats its prompt is a bad sign in a quiz, and can be a good one with a passage.
FEATURES = ("level", "sum", "mean", "least", "first", "copied")
_LEVEL_EDGE = 1e-3
# Log-probabilities are taken as -log(floor - logprob), which spreads out the many that are close to 0.
_LOGPROB_FLOOR = 1e-3
# The ridge penalty on the standardised weights of the log-probabilities, and the smaller one on the level's.
_RIDGE, _LEVEL_RIDGE = 2.0, 0.5
# `copied` is not standardised, or a few rows that differ from the rest would be free to set a huge weight.
_COPIED_RIDGE = 1.0
# The level gets no weight until it helps by about this many standard errors, and likewise `copied`.
_EVIDENCE, _COPIED_EVIDENCE = 1.0, 2.0


def features(mean_level: float, logprobs: Sequence[float] | None, copied: bool = False) -> list[float]:
    """The inputs for one reply or field, from the mean of the model's levels and its tokens' log-probabilities.

    `copied` says that each of those tokens is in the prompt. Without log-probabilities, all but the level are NaN.
    """
    level = float(logit(np.clip(mean_level, _LEVEL_EDGE, 1 - _LEVEL_EDGE)))
    if logprobs is None:
        return [level, *[np.nan] * (len(FEATURES) - 1)]
    tokens = np.minimum(np.array(logprobs or [0.0], dtype=float), 0)
    summaries = np.array([tokens.sum(), tokens.mean(), tokens.min(), tokens[0]])
    return [level, *(-np.log(_LOGPROB_FLOOR - summaries)).tolist(), float(copied)]


@dataclass(frozen=True)
class Calibrator:
    """A logistic regression: an intercept and a weight for each of `FEATURES`, with a fallback on the level alone.

    An input is held between the `lowest` and `highest` that it was fitted on, if those are known.
    """

    weights: list[float]
    without_logprobs: list[float]
    lowest: list[float] | None = None
    highest: list[float] | None = None

    def __call__(self, inputs: Array | Sequence[Sequence[float]]) -> Array:
        """[rows] probabilities for [rows, features] inputs."""
        x = np.array(inputs, dtype=float).reshape(-1, len(self.weights) - 1)
        x = x if self.lowest is None else x.clip(self.lowest, self.highest)
        full = self.weights[0] + x @ self.weights[1:]
        return expit(np.where(np.isnan(full), self.without_logprobs[0] + x[:, 0] * self.without_logprobs[1], full))

    @property
    def uses_level(self) -> bool:
        """Whether the model's own confidence adds anything to the log-probabilities."""
        return self.weights[1] > 0

    @classmethod
    def fit(cls, inputs: Array, correct: Array) -> "Calibrator":
        """Fit on [rows, features] inputs, whose levels come from a model that was not trained on those rows."""
        whole = ~np.isnan(inputs).any(1)
        return cls(_logistic(inputs[whole], correct[whole]), _logistic(inputs[:, :1], correct), *_range(inputs))

    @classmethod
    def fit_on_training_rows(cls, inputs: Array, stand_in: Array, correct: Array) -> "Calibrator":
        """Fit on the rows that the model was trained on, whose levels would flatter it.

        The weights are fitted with `stand_in` in the level's place: the log-odds of the teacher's probe, scored out of
        fold. The level then takes that place to the extent that it has learned to follow the probe. Rows whose level
        was not read have NaN there.
        """
        fitted = cls.fit(np.column_stack([stand_in, inputs[:, 1:]]), correct)
        read = ~np.isnan(inputs[:, 0])
        on_levels = fitted.on_levels(inputs[read, 0], stand_in[read])
        return cls(on_levels.weights, on_levels.without_logprobs, *_range(inputs))

    def on_levels(self, level: Array, probe: Array) -> "Calibrator":
        """This calibrator, changed to take the level in place of the probe's score. The two are [rows] log-odds."""
        slope = max(0.0, float(np.mean((level - level.mean()) * probe) / (level.var() + 1e-2)))
        offset = float(probe.mean() - slope * level.mean())
        both, alone = ([w[0] + w[1] * offset, w[1] * slope, *w[2:]] for w in (self.weights, self.without_logprobs))
        ends = ((self.lowest, level.min()), (self.highest, level.max()))
        return Calibrator(both, alone, *(known and [float(end), *known[1:]] for known, end in ends))


def _range(inputs: Array) -> tuple[list[float], list[float]]:
    return np.nanmin(inputs, 0).tolist(), np.nanmax(inputs, 0).tolist()


def out_of_fold(inputs: Array, correct: Array, folds: Array) -> Array:
    """[rows] probabilities, each from a calibrator fitted on the rows of the other `folds`."""
    estimates = np.zeros(len(correct))
    for fold in np.unique(folds):
        held = folds == fold
        estimates[held] = Calibrator.fit(inputs[~held], correct[~held])(inputs[held])
    return estimates


def _logistic(inputs: Array, correct: Array) -> list[float]:
    """The intercept and the weights of a penalised logistic regression on `FEATURES`, or on the level alone."""
    mean, deviation = inputs.mean(0), inputs.std(0) + 1e-6
    ridge = np.array([0.01, _LEVEL_RIDGE, *[_RIDGE] * (inputs.shape[1] - 1)])
    if has_copied := inputs.shape[1] == len(FEATURES):
        deviation[-1], ridge[-1] = 1.0, _COPIED_RIDGE
    x = (inputs - mean) / deviation
    # The slope of the log-likelihood has this standard error at a weight that is truly 0.
    lasso = np.zeros(len(ridge))
    lasso[1] = _EVIDENCE * np.sqrt(len(correct) * correct.var())

    bounds: Bounds = [(None, None), *((0, 0 if name == "copied" else None) for name in FEATURES[: inputs.shape[1]])]
    w, loss = fit_logistic(x, correct, ridge, lasso, bounds)
    if w[1] > 0:  # the level has shown its worth, so it is fitted without the handicap
        lasso[1] = 0
        w, loss = fit_logistic(x, correct, ridge, lasso, bounds)
    if has_copied:  # a likelihood-ratio test
        freed, freed_loss = fit_logistic(x, correct, ridge, lasso, [*bounds[:-1], (None, None)])
        w = freed if 2 * (loss - freed_loss) > _COPIED_EVIDENCE**2 else w
    return unstandardised(w, mean, deviation)


def unstandardised(w: Array, mean: Array, deviation: Array) -> list[float]:
    """The intercept and weights for raw inputs, from those that were fitted on standardised ones."""
    weights = w[1:] / deviation
    return [float(w[0] - weights @ mean), *weights.tolist()]
