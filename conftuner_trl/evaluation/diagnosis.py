"""Plain-language warnings about a run whose confidence is of little use."""

from collections.abc import Sequence
from typing import Any

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.scores import Metrics
from conftuner_trl.prompting.replies import is_cut_short
from conftuner_trl.records import TRANSIENT, Record, accepted, failures, is_gradable

_LOPSIDED = 0.05
_NEAR_CHANCE = 0.55
_FEW_ROWS, _FEW_ROWS_TO_RATE = 300, 100
_MANY_UNFINISHED = 0.1


def limit_warnings(metrics: Metrics, whose: str) -> list[str]:
    """A warning if many of `whose` replies reached the token limit."""
    share = metrics.get("hit_token_limit", 0) / metrics["n"]
    if share <= _MANY_UNFINISHED:
        return []
    return [
        f"{share:.0%} of {whose} replies reached max_new_tokens. Those that it cut short are not graded, so the "
        "figures leave out the longest replies. Raise it."
    ]


def check_enough_graded(records: Sequence[Any], max_share: float) -> None:
    """Refuse to train if outages or the token limit left over `max_share` ungraded, since the rows are then fixed."""
    cut = sum(record.get("correct") is None and is_gradable(record) and is_cut_short(record) for record in records)
    if cut > max_share * len(records):
        raise ConfTunerError(
            f"{cut} of {len(records)} replies were cut short by the token limit, and so are ungraded. Raise "
            "max_new_tokens, or raise max_failed_share to train on the shorter replies alone."
        )
    failed = sum(count for kind, count in failures(records).items() if kind in TRANSIENT)
    if failed > max_share * len(records):
        raise ConfTunerError(
            f"{failed} of {len(records)} calls met an outage or a rate limit. Run the same command to ask for just "
            "those again, or raise max_failed_share to train without them."
        )


def training_warnings(accuracy: float, rows: int, own_prompt: bool = False) -> list[str]:
    """Warnings about training answers that are too few, or nearly all alike."""
    is_few = rows < (_FEW_ROWS_TO_RATE if own_prompt else _FEW_ROWS)
    few = [f"{rows} training answers are too few to learn much from. Add more graded rows."] if is_few else []
    if _LOPSIDED <= accuracy <= 1 - _LOPSIDED:
        return few
    kind, fix = ("wrong", "Check the grader, or add easier") if accuracy < 0.5 else ("right", "Add harder")
    return [
        f"Nearly all training answers are {kind} ({accuracy:.1%} right), so there is little to tell apart. "
        f"{fix} questions.",
        *few,
    ]


def result_warnings(methods: dict[str, Metrics]) -> list[str]:
    """What is wrong with `tuned`, beside the other scorers on the same evaluation set."""
    if "overlap" in methods:
        ours = methods.get("calibrated", methods["tuned"])["auroc"] or 0
        best = max(methods[name]["auroc"] or 0 for name in ("overlap", "tfidf"))
        return [f"The verifier is no better than counting words: AUROC {ours:.3f} against {best:.3f}."] * (ours <= best)
    warnings = limit_warnings(methods["base"], "the base model's")
    if not {"tuned", "constant"} <= set(methods):
        return warnings
    base, tuned, constant, logprob = (methods[name] for name in ("base", "tuned", "constant", "logprob"))
    if tuned["unparsed_share"] > 0.01:
        warnings.append(f"{tuned['unparsed_share']:.0%} of the tuned model's replies have no confidence.")
    if tuned["levels"] == 1:
        warnings.append("The confidence has collapsed: the tuned model states the same number for every answer.")
    if None not in (tuned["brier"], constant["brier"]):
        if tuned["brier"] >= constant["brier"]:
            warnings.append(f"tuned is no better than a constant: {_against(tuned, constant)}.")
        elif tuned["auroc"] is not None and tuned["auroc"] < _NEAR_CHANCE:
            warnings.append(f"tuned is no better than a constant at finding wrong answers: AUROC {tuned['auroc']:.3f}.")
        if tuned["brier"] > logprob["brier"]:
            warnings.append(f"tuned is worse than logprob, which needs no tuning: {_against(tuned, logprob)}.")
    if None not in (base["accuracy"], tuned["accuracy"]) and base["accuracy"] - tuned["accuracy"] > 0.01 + 1e-9:
        warnings.append(
            f"Accuracy fell from {base['accuracy']:.1%} to {tuned['accuracy']:.1%}. "
            "preserve_answers: true keeps the base model's answers."
        )
    return warnings


def _against(ours: Metrics, theirs: Metrics) -> str:
    return f"Brier score {ours['brier']:.3f} against {theirs['brier']:.3f}"


def check_labels_differ(records: Sequence[Record]) -> None:
    """Refuse to train on labels that are all alike, and show some: the usual cause is a wrong column or grader."""
    if len({record["correct"] for record in records}) == 1:
        examples = "; ".join(
            f"{record['question']!r:.80} got {record['answer']!r:.60}"
            + (f" where {accepted(record)!r:.60} is accepted" if accepted(record) else "")
            for record in records[:3]
        )
        raise ConfTunerError(
            f"All {len(records)} training answers are graded {'right' if records[0]['correct'] else 'wrong'}, so there "
            f"is nothing to learn. Check the grader and the columns, or use other questions. For example: {examples}."
        )
