"""Whether an error rate is over a promised one, by a test that may be run again each time that labels come in."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import beta

from conftuner_trl.evaluation.scores import Array

# The chance of ever raising a false alarm, however often it looks.
_RISK = 0.01
# The higher rates that are bet on, as shares of the way from the promised one to 1.
_RISES = np.array([0.02, 0.05, 0.1, 0.2, 0.4, 0.7])
# A new bet starts after this many labels, so that a long good record doesn't hide a recent rise.
_LABELS_PER_BET = 50


def is_exceeded(wrong: Array, weight: float, max_error: float) -> bool:
    """Whether replies that were `wrong` or not, in order and each worth `weight` independent ones, show a higher rate.

    The likelihood ratio of a higher rate to the promised one is a fair bet while the promise holds, and so is an
    average of such bets. By Ville's inequality, it reaches 1 / risk at any time with at most that risk.
    """
    if not len(wrong):
        return False
    rates = max_error + (1 - max_error) * _RISES
    gains = weight * np.where(wrong[:, None], np.log(rates / max_error), np.log((1 - rates) / (1 - max_error)))
    since_each_start = gains[::-1].cumsum(0)[::-1][::_LABELS_PER_BET]
    number = np.arange(1, len(since_each_start) + 1)[:, None]
    return bool(logsumexp(since_each_start, b=1 / (number * (number + 1) * len(rates))) >= -np.log(_RISK))


def highest_rate(rate: float, count: float) -> float:
    """The one-sided 95% Clopper-Pearson bound on an error rate."""
    return 1.0 if rate >= 1 else float(beta.ppf(0.95, count * rate + 1, count * (1 - rate)))
