"""Say in plain words how a confidence compares with the other scorers, and whether it is fit to ship."""

from collections.abc import Collection

from conftuner_trl.evaluation.comparison import Differences
from conftuner_trl.evaluation.scores import Array, Metrics

MAX_ECE = 0.1
WORD_RIVALS = ("overlap", "tfidf")
_TITLES = {
    "base": "the base model's",
    "constant": "a constant",
    "logprob": "log-probabilities",
    "p_true": "P(True)",
    "calibrated": "its calibrated form",
    "tuned": "the number that the model states",
    "overlap": "counting the words that the source lacks",
    "tfidf": "a bag of words",
}
_MORE_TO_TEST = "give more questions as eval_data."
_MORE_TO_LEARN = "check the grades that report.html shows, and train on more questions."
# What to do about a verdict, by the words of it that give the cause.
_NEXT_STEPS = {
    "Fit to ship": "upload it, by repeating this command with --push_to_hub.",
    "too few graded": _MORE_TO_TEST,
    "Too few questions": _MORE_TO_TEST,
    "could not be compared": _MORE_TO_TEST,
    "accuracy fell": "train with --preserve_answers true, which keeps the base model's answers.",
    "log-probabilities": "see whether `calibrated`, which also reads log-probabilities, does better in the table.",
    "off by more": "see whether `calibrated`, which is fitted to the training grades, has a lower ECE in the table.",
    "state no confidence": "ask it through `conftuner ask` or `ConfidentModel`, which add the cue where it is missing.",
}


def _sign(differences: Differences, name: str) -> int:
    return differences[name].sign if name in differences else 0


def findings(comparisons: dict[str, Differences]) -> list[str]:
    """What the Brier score and the AUROC show against each other scorer, and a sentence on accuracy."""
    sentences = []
    for name, differences in comparisons.items():
        title = _TITLES.get(name, name)
        if "brier" not in differences:
            sentences.append(f"It can't be compared with {title}: too few questions have a confidence in both.")
            continue
        closeness = (
            "about as close to the outcomes as",
            "further from the outcomes than",
            "closer to the outcomes than",
        )
        sentences.append(f"The confidence is {closeness[differences['brier'].sign]} {title}.")
        if sign := _sign(differences, "auroc"):
            sentences[-1] += f" It is {'better' if sign > 0 else 'worse'} at telling right answers from wrong ones."
    if absent := [name for name in ("base", "logprob") if name not in comparisons and "overlap" not in comparisons]:
        sentences.append(f"No file is named {' or '.join(absent)}, so the verdict leaves that comparison out.")
    if change := comparisons.get("base", {}).get("accuracy"):
        moved = ("did not clearly change", "rose", "fell")[change.sign]
        interval = f"95% interval {change.low * 100:+.1f} to {change.high * 100:+.1f}"
        sentences.append(f"Accuracy {moved}: {change.value * 100:+.1f} points ({interval}).")
    return sentences


def in_plain_words(
    judged: str, pairs: tuple[Array, Array], metrics: dict[str, Metrics], comparisons: dict[str, Differences], unit: str
) -> list[str]:
    """What a threshold would do with these `unit`, replies or their parts, and the gain over the best free rival."""
    confidence, correct = pairs
    if not 0 < correct.sum() < len(correct):
        return []
    # The threshold is not fitted to these rows' ratings: it sends on what is rated below the average.
    threshold = min(0.95, max(0.05, round(correct.mean() * 20) / 20))
    sent, wrong = confidence < threshold, correct == 0
    sentences = [
        f"Of {len(correct)} labelled {unit}, {wrong.sum()} ({wrong.mean():.0%}) were wrong.",
        f"At a threshold of {threshold:.0%}, {sent.mean():.0%} of {unit} go to a person, and that catches "
        f"{sent[wrong].mean():.0%} of the errors."
        + (f" Of the rest, {wrong[~sent].mean():.0%} are wrong." if not sent.all() else ""),
    ]
    if free := [name for name in (*WORD_RIVALS, "logprob") if "auroc" in comparisons.get(name, {})]:
        rival = max(free, key=lambda name: metrics[name]["auroc"])
        gain = comparisons[rival]["auroc"]
        sentences.append(
            f"Given one right and one wrong, it picks the right one {metrics[judged]['auroc']:.0%} of the time. "
            f"The best free rival, {_TITLES[rival]}, does so {metrics[rival]['auroc']:.0%} of the time. The gain is "
            f"{gain.value * 100:+.1f} points (95% interval {gain.low * 100:+.1f} to {gain.high * 100:+.1f})."
        )
    return sentences


def verdict(metrics: Metrics, comparisons: dict[str, Differences], chance_ece: float = 0.0) -> tuple[bool, str]:
    """Whether the scorer is fit to ship, and the first reason against. `chance_ece` is what luck alone can give."""
    constant, ece = comparisons["constant"], metrics["ece"] or 0
    objections = {
        "there are too few graded right and wrong answers with a confidence to judge": "auroc" not in constant,
        "the confidence is not clearly better than a constant": not (
            _sign(constant, "brier") < 0 < _sign(constant, "auroc")
        ),
        "it is no better than counting words": any(
            _sign(comparisons[n], "auroc") <= 0 for n in WORD_RIVALS if n in comparisons
        ),
        "accuracy fell": _sign(comparisons.get("base", {}), "accuracy") < 0,
        "the base model's confidence is better": _sign(comparisons.get("base", {}), "brier") > 0,
        "log-probabilities, which need no tuning, do better": _sign(comparisons.get("logprob", {}), "brier") > 0,
        "the stated confidence is off by more than 10 points on average": ece > max(MAX_ECE, chance_ece),
        "more than 1% of replies state no confidence": metrics["unparsed_share"] > 0.01,
    }
    for objection, holds in objections.items():
        if holds:
            return False, f"Not fit to ship: {objection}."
    for name in ("base", "logprob"):
        if name in comparisons and "brier" not in comparisons[name]:
            return False, f"No verdict: the confidence could not be compared with {_TITLES[name]}."
    if ece > MAX_ECE:
        return False, (
            f"Too few questions to tell: the confidence separates right from wrong, but its ECE of {ece:.2f} is within "
            f"what chance gives a calibrated model on a sample this small (up to {chance_ece:.2f})."
        )
    return True, "Fit to ship on questions like these: the confidence is calibrated and tells right from wrong."


def next_step(verdicts: Collection[str]) -> str:
    """One thing to do about the first of the sets' verdicts that is against shipping, if any is."""
    worst = min(verdicts, key=lambda headline: headline.startswith("Fit to ship"))
    return next((step for cause, step in _NEXT_STEPS.items() if cause in worst), _MORE_TO_LEARN)
