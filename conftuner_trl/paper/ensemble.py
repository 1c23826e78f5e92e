"""Ensemble: sample several replies, and average the confidences that they state."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from conftuner_trl.paper.baseline import Baseline
from conftuner_trl.records import Record, has_reply, updated
from conftuner_trl.run.evaluator import RecordsByMethod, with_cue
from conftuner_trl.run.samples import by_question, sampled_answers
from conftuner_trl.run.stages import Run


class Ensemble(Baseline):
    """The baseline that averages sampled replies' confidences. It trains nothing, and is reported as `ensemble`."""

    trains = False

    def evaluate(self, run: Run, untuned: dict[str, RecordsByMethod]) -> dict[str, RecordsByMethod]:
        """Sample each evaluation question, and combine its samples."""
        sampling, results = run.recipe.paper.sampling(run.recipe.training.seed), {}
        for split in run.eval_sets:
            groups = sampled_answers(run.answerer, run.base, split, sampling)
            samples = [record for group in groups for record in group]
            combined = list(map(combine, by_question(with_cue(run.base, split, samples), sampling)))
            results[split.name] = {"ensemble": combined} | untuned[split.name]
        return results

    def cost(self, run: Run) -> tuple[int, int]:
        """The replies generated for each question: none in training, and `num_samples` when it is later asked."""
        return 0, run.recipe.paper.num_samples


def combine(samples: Sequence[Record]) -> Record:
    """The commonest answer, or the first among equals, with the mean of all the stated confidences."""
    replies = [record for record in samples if has_reply(record)] or samples
    votes = Counter(record["answer"].casefold() for record in replies)
    chosen = max(replies, key=lambda record: votes[record["answer"].casefold()])
    stated = [record["confidence"] for record in replies if record["confidence"] is not None]
    return updated(
        chosen,
        {
            "confidence": round(fmean(stated), 12) if stated else None,
            "samples": [record["response"] for record in samples],
        },
    )
