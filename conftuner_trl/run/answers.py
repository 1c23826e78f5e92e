"""The graded answers that a run trains on."""

from collections import Counter
from dataclasses import dataclass

from conftuner_trl.distributed import print_main, run_on_main
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.diagnosis import check_enough_graded, training_warnings
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.records import (
    TRANSIENT,
    Record,
    counted,
    failures,
    has_label,
    has_reply,
    is_gradable,
    labelled,
)
from conftuner_trl.run.evaluator import RecordsByMethod, starting_replies
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.samples import fixed_rows, training_samples
from conftuner_trl.storage import read_own_records, write_records


@dataclass
class Answers:
    """The base model's replies, as `ConfTunerTrainer` takes them.

    Attributes:
        graded: the training rows, each with its `response` and whether that is `correct`.
        unlabelled: more training rows, which have no grade.
        evaluation: with an `eval_strategy`, the evaluation set, or several by name.
    """

    graded: list[Record]
    unlabelled: list[Record]
    evaluation: list[Record] | dict[str, list[Record]] | None


def training_replies(experiment: Experiment, folder: RunFolder) -> list[list[Record]]:
    """Each training set's graded replies. Once training has begun they are read back, so that a rerun has them."""
    path = folder.records_path("train")
    if not experiment.train_sets:
        return []
    if run_on_main(lambda: path.exists() and folder.has_training()):
        stored = iter(run_on_main(lambda: read_own_records(path)))
        return [[next(stored) for _ in split.records] for split in experiment.train_sets]
    answers = [
        experiment.evaluator.starting_answers(split, f"{split.name}, training answers")
        for split in experiment.train_sets
    ]
    everything = [record for records in answers for record in records]
    run_on_main(lambda: write_records(path, everything))
    train, failed = labelled(everything), failures(everything)
    if experiment.spec.without_labels and not any(map(has_label, everything)):
        print_main(experiment.spec.without_labels)
        return answers
    if train or not set(failed) & set(TRANSIENT):
        check_enough_graded(everything, experiment.recipe.run.max_failed_share)
    if not train:
        fix = f"The calls failed: {counted(failed)}." if failed else "Check that the grader suits the accepted answers."
        raise ConfTunerError(f"No training answer could be graded. {fix}")
    accuracy = sum(bool(record["correct"]) for record in train) / len(train)
    print_main(f"{accuracy:.1%} of {len(train)} graded training answers are right.")
    cut = Counter(
        "cut short by max_new_tokens" for r in everything if r["correct"] is None and r.get("hit_token_limit")
    )
    if failed or cut:
        print_main(f"Warning: these are left out of training: {counted(failed + cut)}.")
    for warning in training_warnings(accuracy, len(train), experiment.spec.prompt.from_application):
        print_main(f"Warning: {warning}")
    return answers


def for_trainer(
    experiment: Experiment, replies: list[list[Record]], untuned: dict[str, RecordsByMethod], folder: RunFolder
) -> Answers:
    """Sort the training sets' `replies` by whether they have a grade, and add any samples and unlabelled sets."""
    args, answer = experiment.recipe.training, experiment.evaluator.starting_answers
    train = [r for split, own in zip(experiment.train_sets, replies, strict=True) for r in split.with_source(own)]
    unlabelled = [r for s in experiment.unlabelled_sets for r in s.with_source(answer(s, f"{s.name}, unlabelled"))]
    graded = labelled(train)
    if any(split.answers_per_question > 1 for split in experiment.train_sets):
        graded += fixed_rows(folder, "samples", lambda: training_samples(experiment))
    if args.teacher_weight or not graded:  # a log's rows that nobody labelled
        unlabelled += (record for record in train if record["correct"] is None and not is_gradable(record))
    answers = Answers(graded, list(filter(has_reply, unlabelled)), None)
    if args.eval_strategy != "no":
        if not experiment.eval_sets:
            raise ConfTunerError("eval_strategy needs labelled rows. Give eval_data, or remove it.")
        sets = {s.name: labelled(s.with_source(starting_replies(untuned[s.name]))) for s in experiment.eval_sets}
        answers.evaluation = sets if len(sets) > 1 else next(iter(sets.values()))
    return answers
