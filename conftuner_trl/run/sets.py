"""Choose a job's sets of questions, and settle how each is asked and graded."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.data.conversations import trimmed
from conftuner_trl.data.entries import Entry
from conftuner_trl.data.generated.requests import data_requests
from conftuner_trl.data.selection import hold_out, select_for_evaluation, select_for_training, select_unlabelled
from conftuner_trl.data.sources import QuestionSet, unlabelled_log
from conftuner_trl.data.tasks import Task
from conftuner_trl.data.two_choice import as_two_choices
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.grading import Grader, describe_auto, get_grader, grader_identity
from conftuner_trl.hub.metadata import read_metadata, spec_of
from conftuner_trl.migrations import with_stored_variants
from conftuner_trl.prompting.variety import asked_again, partly_varied
from conftuner_trl.records import Record, without
from conftuner_trl.rows.origins import Origin
from conftuner_trl.run.recipe import APPLICATION_TOKENS, Recipe
from conftuner_trl.run.split import Split
from conftuner_trl.storage import fingerprint

logger = logging.getLogger(__name__)
# Requests for JSON or a tool call: how many there are for each row under a prompt variant, the fewest that are worth
# a batch of their own, the most, and their replies' longest.
_REQUESTS_PER_ROW, _FEWEST_REQUESTS, _MOST_REQUESTS, _REQUEST_TOKENS = 0.05, 12, 150, 96


@dataclass
class Sets:
    """A job's questions. `usual` is the task that the adapter is trained for, whose prompt is saved with it."""

    recipe: Recipe
    train: list[QuestionSet]
    evaluation: list[QuestionSet]
    unlabelled: list[QuestionSet]
    held_out: list[QuestionSet]
    usual: Task
    grader: str | Callable[..., bool | None] | None

    def asked(self, questions: QuestionSet) -> tuple[Spec, int]:
        """How the set is asked, and the tokens that a reply is given at first."""
        task, own_limit = questions.task if questions.task_name else self.usual, questions.entry.max_new_tokens
        if not (self.recipe.run.task_prompts or self.recipe.training.own_prompt):
            task = replace(task, prompt=self.usual.prompt)
        return self.recipe.spec(task, questions.records, own_limit), own_limit or self.recipe.first_limit(task)

    def split(self, questions: QuestionSet, judge: Callable[[], Grader]) -> Split:
        """The set, ready to be answered and graded."""
        run, task, entry = self.recipe.run, questions.task, questions.entry
        spec, first_limit = self.asked(questions)
        grader = entry.grader or self.grader or ("judge" if task.judged and run.judge_model else task.grader)
        records = questions.records if spec.prompt.from_application else list(map(trimmed, questions.records))
        rows = [without(record, "row_group", "volunteered", "task_seen") for record in records]
        about: Record = {"row_task": entry.task_name}
        if task.claims_nothing:
            about["row_origin"] = Origin.SMALL_TALK.value
        if entry.preserve:  # they are the user's own conversations, which get no prompt of ours
            about |= {"row_origin": Origin.PRESERVED.value, "row_opening": []}
        if entry.weight != 1:
            about["row_weight"] = entry.weight
        # `auto` goes by the whole file, so that its training and held-out rows are graded by one rule.
        whole = list(questions.reading.records.values()) if questions.reading else records
        return Split(
            questions.name,
            questions.source,
            questions.task_name,
            [about | record for record in records],
            questions.answered,
            questions.gradable,
            spec,
            first_limit,
            entry.answers_per_question or run.answers_per_question,
            judge() if grader == "judge" else get_grader(grader, run, whole),
            describe_auto(records, whole) if grader == "auto" else "",
            fingerprint([rows, spec.prompt.to_dict(), grader_identity(grader, run), first_limit]),
        )


def select_sets(
    recipe: Recipe,
    trained_on: list[Record],
    samples: bool,
    grader: str | Callable[..., bool | None] | None = None,
    prompt_variants: Mapping[str, Any] | None = None,
) -> Sets:
    """Load a job's sets. `trained_on` are the records of an adapter that is only evaluated; see `Experiment`."""
    run, training, grader = recipe.run, recipe.training, grader or recipe.run.grader
    seed = training.seed if training.data_seed is None else training.data_seed
    needs_labels = not training.variant.without_labels
    train, evaluation = (
        ([], select_for_evaluation(run, seed, trained_on))
        if run.adapter
        else select_for_training(run, seed, needs_labels)
    )
    train, evaluation = (
        [_in_gradable_form(recipe, questions, grader) for questions in sets] for sets in (train, evaluation)
    )
    usual = _saved_task(spec_of(read_metadata(run.adapter))) if run.adapter else train[0].task
    spec = recipe.spec(usual)
    _check(recipe, spec, train, evaluation, samples)
    _mark_seen(train, evaluation, trained_on)
    unlabelled = select_unlabelled(run, [record for q in evaluation for record in q.records]) if train else []
    if not spec.states_confidence:  # it writes no line after any reply
        unlabelled = [questions for questions in unlabelled if not questions.task.claims_nothing]
    preserved = [questions for questions in unlabelled if questions.entry.preserve]
    if preserved and (spec.activated or not training.answer_kl_weight or run.method != "conftuner"):
        why = "This adapter can't change a reply" if spec.activated else "This loss has no answer KL to hold a reply"
        raise ConfTunerError(f"{why}, so {preserved[0].source} has nothing to do. Remove that entry.")
    held_out = [hold_out(questions, run.eval_share, seed) for questions in preserved]

    if prompt_variants is None:
        varied = sum(len(asked_again(questions.records, spec.prompt, run.varied_prompt_share)) for questions in train)
        varied = varied if _REQUESTS_PER_ROW * varied >= _FEWEST_REQUESTS else 0
    else:
        for questions in train:
            questions.records = with_stored_variants(questions.records, prompt_variants)
        varied = sum("row_opening" in record for questions in train for record in questions.records)
    for questions in (questions for questions in unlabelled if questions.task.claims_nothing):
        questions.records = partly_varied(questions.records, spec.prompt)
    count = min(_MOST_REQUESTS, int(_REQUESTS_PER_ROW * varied))
    if count and spec.states_confidence and training.teacher_weight:
        entry = Entry("requests for JSON and tool calls", max_new_tokens=_REQUEST_TOKENS)
        unlabelled.append(QuestionSet(entry.path, entry, usual, data_requests(count)))
    return Sets(recipe, train, evaluation, unlabelled, held_out, usual, grader)


def _in_gradable_form(recipe: Recipe, questions: QuestionSet, grader: Any) -> QuestionSet:
    grader = questions.entry.grader or grader
    is_by_rule = grader in ("auto", "choice") or (grader is None and not recipe.run.judge_model)
    return as_two_choices(questions) if is_by_rule else questions


def _mark_seen(train: list[QuestionSet], evaluation: list[QuestionSet], trained_on: list[Record]) -> None:
    """Where several sets are evaluated, say of each whether the model was trained on its task."""

    def tasks(sets: list[QuestionSet]) -> set[str | None]:
        return {record.get("row_task", questions.entry.task_name) for questions in sets for record in questions.records}

    seen = (tasks(train) | {record.get("row_task") for record in trained_on}) - {None}
    for questions in evaluation if seen and len(evaluation) > 1 else ():
        is_seen = bool(tasks([questions]) & seen)
        questions.records = [record | {"task_seen": is_seen} for record in questions.records]


def _check(recipe: Recipe, spec: Spec, train: list[QuestionSet], evaluation: list[QuestionSet], samples: bool) -> None:
    run = recipe.run
    for questions in train + evaluation:
        if spec.prompt.from_application and questions.reading and questions.takes_replies_for_answers:
            raise unlabelled_log(questions.reading, "This recipe is for logs")
        if not (spec.writes or questions.answered or run.answerer_model):
            raise ConfTunerError(
                f"This recipe rates another model's replies. Set answerer_model, or add {questions.name}'s."
            )
        if samples and not questions.gradable:
            raise ConfTunerError(f"{run.method} grades new replies, so {questions.source} needs accepted answers.")
    for questions in train:
        if (questions.entry.answers_per_question or run.answers_per_question) == 1:
            continue
        if samples:
            raise ConfTunerError(f"answers_per_question doesn't apply to {run.method}, which has num_samples.")
        if questions.answered or not questions.gradable:
            raise ConfTunerError(
                f"answers_per_question samples and grades new replies, so {questions.source} needs accepted answers "
                "and no replies of its own. Set it only in the entries of such sets."
            )
    for questions in evaluation:
        if not (questions.gradable or spec.keeps_replies):
            logger.warning(
                f"{questions.source} has grades but no accepted answers, so new answers can't be graded. "
                "`tuned` will be the tuned model's confidence in the logged answers."
            )
    spec.check_log([record for questions in train for record in questions.records if record.get("response")])
    if train and spec.prompt.from_application and spec.writes and any(questions.answered for questions in train):
        logger.info(
            "These replies were logged. If another model wrote them, or they are long, use `conftuner run verifier`: "
            "it rates each sentence, where this recipe reads a reply only at its end."
        )


def _saved_task(saved: Spec) -> Task:
    """How an adapter was asked in training, so that the answers cached then are found again."""
    usual = Task(closed_book=False)
    if saved.max_new_tokens < usual.longest_reply:
        return replace(usual, prompt=saved.prompt, usual_reply=saved.max_new_tokens)
    first = APPLICATION_TOKENS if saved.prompt.from_application else usual.usual_reply
    return replace(usual, prompt=saved.prompt, usual_reply=first, longest_reply=saved.max_new_tokens)
