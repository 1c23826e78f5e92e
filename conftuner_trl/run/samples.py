"""Sample several graded replies to each question."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from conftuner_trl.distributed import map_across_processes, print_main, run_on_main
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.models.answering import answer, as_logged
from conftuner_trl.models.chat import Sampling, Writer
from conftuner_trl.models.local import LocalModel
from conftuner_trl.records import Record, labelled, without
from conftuner_trl.rows.origins import Origin
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.split import Split
from conftuner_trl.storage import read_own_records, write_records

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


def fixed_rows(folder: RunFolder, name: str, build: Callable[[], list[Any]]) -> list[Any]:
    """A stage's training rows, built once: a resumed run must meet the rows that its checkpoint was trained on."""
    path = folder.records_path(name)
    if not run_on_main(path.exists):
        rows = build()
        run_on_main(lambda: write_records(path, rows))
    return run_on_main(lambda: read_own_records(path))


def training_samples(experiment: Experiment) -> list[Record]:
    """The distinct graded samples of each set that asks for several answers, under the prompt that a vote will have."""
    kept, drawn = [], 0
    for split in (split for split in experiment.train_sets if split.answers_per_question > 1):
        usually_asked = replace(split, records=[without(record, "row_opening") for record in split.records])
        sampling = Sampling(split.answers_per_question - 1, VOTE_TEMPERATURE, seed=experiment.recipe.training.seed)
        for samples in sampled_answers(experiment.answerer, experiment.base, usually_asked, sampling):
            distinct = {sample["response"]: sample | {"row_origin": Origin.SAMPLED} for sample in labelled(samples)}
            kept += split.with_source(list(distinct.values()))
            drawn += len(samples)
    print_main(f"Training also on {len(kept)} of {drawn} samples. Any others repeat one of those, or have no grade.")
    return kept if experiment.answerer is experiment.base else as_logged(kept)
