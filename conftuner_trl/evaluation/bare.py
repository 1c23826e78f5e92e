"""Say whether a model's confidence holds when it is asked bare, with no system message or examples."""

from collections.abc import Sequence

from conftuner_trl.evaluation import rivals
from conftuner_trl.evaluation.comparison import chance_ece, compare
from conftuner_trl.evaluation.scores import score
from conftuner_trl.evaluation.verdict import MAX_ECE
from conftuner_trl.prompting.replies import has_ended
from conftuner_trl.records import Record, labelled

_LEAST_STATED, _MOST_BEHIND = 0.95, 0.05


def bare_finding(records: Sequence[Record]) -> str:
    """A few sentences on those replies. `logprob` is fitted on the same ones, which favours it."""
    finished = [record for record in records if has_ended(record)]
    stated = [record for record in finished if record["confidence"] is not None]
    cut = len(records) - len(finished)
    counts = f"{len(stated)} of {len(finished)} replies state one" + f", and {cut} more were cut short" * (cut > 0)
    if len(stated) < _LEAST_STATED * len(finished):
        return f"Asked bare, the confidence doesn't hold: only {counts}. Use the prompt that is saved with the model."
    graded = labelled(stated)
    gain = compare(graded, rivals.logprob(graded, graded)).get("auroc") if graded else None
    if not gain:
        return f"Asked bare, there are too few right and wrong answers to judge the confidence. {counts}."
    found = score(graded)
    if gain.sign < 0 or found["ece"] > max(MAX_ECE, chance_ece(graded)):
        judgement = "the confidence doesn't hold"
    elif gain.value < -_MOST_BEHIND or not compare(graded, rivals.constant(graded, graded))["auroc"].sign > 0:
        judgement = "this sample is too small to tell whether the confidence holds"
    else:
        judgement = "the confidence holds, as far as this sample shows"
    return (
        f"Asked bare, {judgement}: {counts}. Its ECE is {found['ece']:.2f}, and its AUROC {found['auroc']:.2f}, which "
        f"is {gain.value:+.2f} from that of log-probabilities (95% interval {gain.low:+.2f} to {gain.high:+.2f})."
    )
