"""Sample several graded replies to each question."""

from collections.abc import Sequence

from conftuner_trl.distributed import map_across_processes
from conftuner_trl.experiment.splits import Split
from conftuner_trl.models.answering import answer
from conftuner_trl.models.chat import Sampling, Writer
from conftuner_trl.models.local import LocalModel
from conftuner_trl.records import Record

# A vote samples at this temperature, and so does the training that prepares a model for one.
VOTE_TEMPERATURE = 0.7


def by_question(samples: list[Record], sampling: Sampling) -> list[list[Record]]:
    """Group samples that come in the order of their questions."""
    return [samples[start : start + sampling.count] for start in range(0, len(samples), sampling.count)]


def sampled_answers(model: Writer, reader: LocalModel, split: Split, sampling: Sampling) -> list[list[Record]]:
    """For each question, the model's graded samples. The `reader` says which answer an unclear one gave."""

    def sample(part: Sequence[Record]) -> list[list[Record]]:
        replies = answer(
            model, split.prompt, part, split.max_new_tokens, f"{split.name}, sampling", sampling, split.first_limit
        )
        return by_question(split.grade(replies, reader), sampling)

    return map_across_processes(sample, split.records)
