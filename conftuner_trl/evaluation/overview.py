"""Several sets at a glance: the means over seen and over unseen tasks, and the worst set."""

from statistics import fmean

from conftuner_trl.evaluation.scores import Metrics

# Metrics by set and scorer.
Results = dict[str, dict[str, Metrics]]
_METHODS = ("tuned", "calibrated", "logprob", "constant")
_KEYS = {"AUROC": "auroc", "ECE": "ece", "Brier": "brier"}


def task_means(results: Results) -> dict[str, Metrics]:
    """Each scorer's means over the seen sets and over the unseen. Pooling the sets' rows would flatter them.

    A figure that one of the sets lacks has no mean, which would be over other sets than its rivals'.
    """
    means = {}
    for title, sets in _by_seen(results).items():
        for method in (method for method in _METHODS if all(method in methods for methods in sets.values())):
            values = {name: [methods[method][key] for methods in sets.values()] for name, key in _KEYS.items()}
            whole = {name: None if None in found else fmean(found) for name, found in values.items()}
            means[f"{title}: {method}"] = {"sets": len(sets)} | whole
    return means


def overall_verdict(results: Results) -> str:
    """How the stated confidence does on average, and on the set where it falls furthest behind a constant."""
    means, sentences = task_means(results), []
    for title, sets in _by_seen(results).items():
        tuned, constant = (means.get(f"{title}: {method}", {}) for method in ("tuned", "constant"))
        if None in (tuned.get("AUROC"), constant.get("Brier")):
            continue
        rival = means.get(f"{title}: logprob", {}).get("AUROC")
        gaps = {name: methods["tuned"]["brier"] - methods["constant"]["brier"] for name, methods in sets.items()}
        worst = sets[name := max(gaps, key=gaps.__getitem__)]
        sentences.append(
            f"On {title} tasks, the stated confidence has a mean AUROC of {tuned['AUROC']:.2f}"
            + (f" (log-probabilities have {rival:.2f})" if rival is not None else "")
            + f" and a mean ECE of {tuned['ECE']:.2f}. The worst is {name}, with an ECE of {worst['tuned']['ece']:.2f} "
            f"and a Brier score of {worst['tuned']['brier']:.3f} (a constant has {worst['constant']['brier']:.3f})."
        )
    return " ".join(sentences)


def _by_seen(results: Results) -> dict[str, Results]:
    groups = {
        title: {name: methods for name, methods in results.items() if methods.get("tuned", {}).get("seen") is seen}
        for title, seen in (("seen", True), ("unseen", False))
    }
    return {title: sets for title, sets in groups.items() if sets}
