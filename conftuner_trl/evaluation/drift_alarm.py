"""Tell whether rated replies are still like those that a rater was measured on."""

from scipy.special import kolmogorov
from scipy.stats import fisher_exact, ks_2samp

from conftuner_trl.evaluation.drift import Traffic

# The chance of a false alarm in one look, shared among the traits.
_RISK = 0.002
# On a large log, any shift is significant. It counts only if the two distributions are this far apart somewhere.
_LEAST_DISTANCE = 0.15
_FLOOD = "the share of the commonest prompt"


def drifted(baseline: Traffic, now: Traffic) -> dict[str, float]:
    """The traits in which `now` differs from the drift baseline, `baseline`, each with its distance from 0 to 1.

    Distributions are compared by Kolmogorov and Smirnov's test, with a group of related replies as one draw. A flood
    of one prompt is one such group, so it has a test of its own.
    """
    tests = {}
    for name in (name for name in now.traits if baseline.traits.get(name)):
        distance = float(ks_2samp(baseline.traits[name], now.traits[name], method="asymp").statistic)
        then, since = (side.groups.get(name, len(side.traits[name])) for side in (baseline, now))
        tests[name] = distance, kolmogorov(distance * (then * since / (then + since)) ** 0.5)
    if sum(baseline.commonest) and sum(now.commonest):
        rise = now.commonest[0] / sum(now.commonest) - baseline.commonest[0] / sum(baseline.commonest)
        tests[_FLOOD] = rise, fisher_exact([now.commonest, baseline.commonest], "greater").pvalue
    return {
        name: round(distance, 3)
        for name, (distance, chance) in tests.items()
        if chance < _RISK / len(tests) and distance >= _LEAST_DISTANCE
    }
