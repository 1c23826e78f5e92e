"""Choose the questions that a job trains on and those that it evaluates on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from conftuner_trl.data.columns import Columns
from conftuner_trl.data.entries import Entry
from conftuner_trl.data.sources import QuestionSet, load_log, load_questions, name_apart
from conftuner_trl.data.splits import overlap, related, sample, split_by_question
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.groups import with_groups
from conftuner_trl.options import option
from conftuner_trl.records import Record, has_label, without

logger = logging.getLogger(__name__)
_MOST_WITHOUT_LABELS, _FEWEST_LABELS, _MOST_HELD_OUT = 4_000, 30, 100
_LABELS = ("references", "expected", "correct", "wrong_spans")


@dataclass
class DataConfig(Columns):
    """The keys that say where the questions are, and how many of them to use."""

    train_data: list[str] | None = option(None, "Files, tasks, task:file, Hub datasets, mappings or `general`.")
    eval_data: list[str] | None = option(None, "Such sets, to evaluate on. By default, part of train_data.")
    unlabelled_data: list[str] | None = option(None, "More rows to train on, with no grades: the teacher labels them.")
    eval_share: float = option(0.2, "The share of questions held out when there is no eval_data.")
    max_train_samples: int | None = option(None, "Train on a random sample of this many rows of each set.")
    max_eval_samples: int | None = option(None, "Evaluate on a random sample of this many rows of each set.")
    drop_overlap: bool = option(False, "Leave evaluated questions out of training, instead of stopping.")
    unlabelled_per_label: float = option(3.0, "For each labelled row of a log, train on this many that have no label.")

    def files(self) -> list[str]:
        """The files among the sources."""
        given = (*(self.train_data or ()), *(self.eval_data or ()), *(self.unlabelled_data or ()))
        entries = list(map(Entry.of, given))
        labels = filter(None, [self.labels, *(entry.flags.get("labels") for entry in entries)])
        return [*(file for entry in entries for file in entry.files()), *labels]


def select_for_training(
    data: DataConfig, seed: int, needs_labels: bool = True
) -> tuple[list[QuestionSet], list[QuestionSet]]:
    """The training sets and the evaluation sets, which share no question."""
    if not data.train_data:
        raise ConfTunerError("train_data is not set. Add --train_data with a file, a task name or a Hub dataset.")
    train = [load_questions(given, True, data) if needs_labels else load_log(given, data) for given in data.train_data]
    if not needs_labels:
        _set_few_labels_aside(train)
    evaluation = _evaluation_sets(data, train, seed)
    evaluated = [record for questions in evaluation for record in questions.records]
    for questions in train:
        questions.records = _training_sample(questions, data, seed)
        if data.eval_data or len(train) > 1:
            _keep_apart(questions, evaluated, data.drop_overlap)
    _cut_to_fractions(train, seed)
    for questions in train if len(train) > 1 else ():  # several may be called `train`
        questions.name = questions.entry.task or questions.name
    return train, evaluation


def _set_few_labels_aside(logs: Sequence[QuestionSet]) -> None:
    """Drop a mostly unlabelled log's labels if they are too few, or all alike, to calibrate or to evaluate on."""
    rows = [record for log in logs for record in log.records]
    grades = [record.get("correct") for record in rows if has_label(record)]
    if 0 < len(grades) < len(rows) / 2 and (len(grades) < _FEWEST_LABELS or set(grades) in ({True}, {False})):
        logger.warning(
            f"The {len(grades)} label(s) on these {len(rows)} rows are not used. "
            f"Training on labels takes {_FEWEST_LABELS} or more, some right and some wrong."
        )
        for log in logs:
            log.records = [without(record, *_LABELS) | {"correct": None} for record in log.records]


def _cut_to_fractions(train: Sequence[QuestionSet], seed: int) -> None:
    """Cut the sets, as TRL does, to the largest mixture that has their `fraction`s and repeats no row."""
    fractions = [fraction for questions in train if (fraction := questions.entry.fraction)]
    if fractions and len(fractions) < len(train):
        raise ConfTunerError("Give a `fraction` to every training set, or to none.")
    pairs = list(zip(train, fractions, strict=False))
    size = min((len(questions.records) / fraction for questions, fraction in pairs), default=0)
    for questions, fraction in pairs:
        questions.records = sample(questions.records, max(1, round(size * fraction)), seed)


def _training_sample(questions: QuestionSet, data: DataConfig, seed: int) -> list[Record]:
    """At most `max_train_samples` labelled rows, plus up to `unlabelled_per_label` unlabelled rows for each."""
    others = [record for record in questions.records if not has_label(record)]
    most = questions.entry.max_samples or data.max_train_samples
    if len(others) == len(questions.records):
        chosen = sample(others, most or _MOST_WITHOUT_LABELS, seed)
        logger.warning(
            f"{questions.source} has no labels, so an NLI model labels {len(chosen)} of its {len(others)} replies. "
            "If a column holds labels, name it with --correct_column."
        )
        return chosen
    chosen = sample(list(filter(has_label, questions.records)), most, seed)
    unlabelled = sample(others, max(0, int(data.unlabelled_per_label * len(chosen))), seed)
    if others:
        logger.info(
            f"{questions.source}: {len(unlabelled)} of {len(others)} rows with no label are unlabelled training data. "
            "unlabelled_per_label sets how many."
        )
    kept = set(map(id, chosen + unlabelled))
    return [record for record in questions.records if id(record) in kept]


def select_unlabelled(data: DataConfig, evaluated: list[Record]) -> list[QuestionSet]:
    """The sets of `unlabelled_data`, with their labels and any question that is `evaluated` removed."""
    sets = [load_questions(source, True, data, labelled=False) for source in data.unlabelled_data or ()]
    for questions in sets:
        _keep_apart(questions, evaluated, drop_overlap=True)
        chosen = sample(questions.records, questions.entry.max_samples, 0)
        questions.records = [without(record, *_LABELS) for record in chosen]
    return sets


def hold_out(questions: QuestionSet, share: float, seed: int) -> QuestionSet:
    """Take that share of the conversations out of the set, and return some as a set with no replies."""
    questions.records, held = split_by_question(with_groups(questions.records), share, seed, questions.source)
    chosen = [without(record, "response", "tool_calls") for record in sample(held, _MOST_HELD_OUT, seed)]
    return replace(questions, records=chosen)


def select_for_evaluation(data: DataConfig, seed: int, trained_on: list[Record]) -> list[QuestionSet]:
    """The evaluation sets for an adapter that has already been trained on the records `trained_on`."""
    if not (data.eval_data or data.train_data):
        raise ConfTunerError("eval_data is not set. Add --eval_data with a file, a task name or a Hub dataset.")
    train = [] if data.eval_data else [load_questions(source, True, data) for source in data.train_data or ()]
    evaluation = _evaluation_sets(data, train, seed)
    for questions in evaluation:
        _keep_apart(questions, trained_on, data.drop_overlap)
    return evaluation


def _evaluation_sets(data: DataConfig, train: Sequence[QuestionSet], seed: int) -> list[QuestionSet]:
    """Those that `eval_data` names, or else a share of each training set, which is taken out of it."""
    evaluation = [load_questions(source, False, data) for source in data.eval_data or ()]
    sets = [*train, *evaluation]
    files = [number for number, questions in enumerate(sets) for _ in questions.records]
    grouped = iter(with_groups([record for questions in sets for record in questions.records], files))
    for questions in sets:
        questions.records = list(islice(grouped, len(questions.records)))
    if not evaluation:
        for questions in (questions for questions in train if any(map(has_label, questions.records))):
            held_out = split_by_question(_labelled(questions), data.eval_share, seed, questions.source)[1]
            groups = {record["row_group"] for record in held_out}
            questions.records = [record for record in questions.records if record["row_group"] not in groups]
            evaluation.append(replace(questions, records=held_out))
    name_apart(evaluation)
    for questions in evaluation:
        most = (data.eval_data and questions.entry.max_samples) or data.max_eval_samples
        questions.records = sample(_labelled(questions), most, seed)
    return evaluation


def _labelled(questions: QuestionSet) -> list[Record]:
    """The set's records that have a label. No other may be evaluated on."""
    if not (records := list(filter(has_label, questions.records))):
        raise ConfTunerError(f"No row of {questions.source} has a label. Check --correct_column.")
    return records


def _keep_apart(questions: QuestionSet, others: list[Record], drop_overlap: bool) -> None:
    shared = overlap(questions.records, others)
    if any(shared):
        found = (
            f"{sum(shared)} question(s) of {questions.source} are in both the training and the evaluation data, "
            f"such as {questions.records[shared.index(True)]['question']!r:.100}."
        )
        if not drop_overlap or all(shared):
            fix = "Give other eval_data" if all(shared) else "Remove them, or add --drop_overlap to go on without"
            raise ConfTunerError(f"{found} {fix}.")
        logger.warning(f"{found} They are left out of that set.")
        questions.records = [record for record, drop in zip(questions.records, shared, strict=True) if not drop]
    if any(shared := related(questions.records, others)):
        found = f"{sum(shared)} row(s) of {questions.source} share a chat, a document or a group with the other side."
        if all(shared):
            raise ConfTunerError(f"{found} Split the data by group, or name the rows' own with --group_column.")
        logger.warning(f"{found} They are left out of that set.")
        questions.records = [record for record, drop in zip(questions.records, shared, strict=True) if not drop]
