"""Ask a run's questions under other prompts than its own: to teach the model to state its confidence, and to check."""

import math
from dataclasses import replace

from conftuner_trl.distributed import print_main
from conftuner_trl.prompting.variety import LIMIT_FACTOR, asked_again
from conftuner_trl.records import Record, updated
from conftuner_trl.rows.origins import as_varied
from conftuner_trl.run.evaluator import graded_answers
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.split import Split

_BARE_QUESTIONS = 64


def varied_answers(experiment: Experiment) -> list[Record]:
    """The graded replies to the training questions that are asked a second time, each under a prompt variant."""
    kept, asked = [], 0
    for split in (split for split in experiment.train_sets if not split.answered):
        copies = asked_again(split.records, split.prompt, experiment.varied_prompt_share)
        again = _with_limit(experiment, split, copies)
        replies = experiment.evaluator.starting_answers(again, f"{split.name}, under other prompts")
        kept += split.with_source(as_varied(replies))
        asked += len(replies)
    if asked:
        print_main(f"Training also on {len(kept)} of {asked} replies under other prompts. Any others ran on too long.")
    return kept


def bare_answers(experiment: Experiment) -> list[Record]:
    """The tuned model's graded replies to a sample of the first evaluation set, with no system message or examples.

    There are none if the model doesn't state its confidence unasked, or if bare is how it was evaluated anyway.
    """
    split = next((split for split in experiment.eval_sets if split.gradable), None)
    if not (split and experiment.spec.states_confidence and split.prompt.opening()):
        return []
    step = max(1, len(split.records) // _BARE_QUESTIONS)
    sample = [updated(record, {"row_opening": []}) for record in split.records[::step][:_BARE_QUESTIONS]]
    bare = _with_limit(experiment, split, sample)
    return graded_answers(experiment.tuned, experiment.tuned, bare, f"{split.name}, tuned model, asked bare")


def _with_limit(experiment: Experiment, split: Split, records: list[Record]) -> Split:
    """The set with those records in it, less any that its new prompt leaves no room for, and with shorter replies."""
    limit, encoder = min(LIMIT_FACTOR * split.first_limit, split.max_new_tokens), experiment.encoder
    room = (experiment.max_length or math.inf) - limit - split.spec.levels(encoder).longest_line
    fitting = [record for record in records if len(encoder.prompt(split.prompt.messages(record))) <= room]
    return replace(split, records=fitting, spec=replace(split.spec, max_new_tokens=limit), first_limit=limit)
