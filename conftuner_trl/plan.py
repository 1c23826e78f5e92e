"""Everything about a run that can be loaded and checked before any weights are."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from peft import LoraConfig

from .adapter_file import Usage, read_adapter_file
from .collator import CorrectnessCollator
from .distributed import configure_process
from .encoding import ChatEncoder
from .errors import ConfTunerError
from .generation import ChatModel
from .generation.local import LocalModel
from .grading import Grader, get_grader, grader_identity
from .grading.judge import Judge
from .models import ModelSource
from .prompts import Prompt
from .recipe import Recipe
from .records import Record, fingerprint
from .run_folder import RunFolder
from .tasks.catalog import Task
from .tasks.sources import QuestionSet, load_questions, name_apart
from .tasks.splits import overlap, sample, split_by_question

logger = logging.getLogger(__name__)


@dataclass
class Assignment:
    """A set of questions, with how they are asked and graded."""

    name: str
    task_name: str | None
    records: list[Record]
    answered: bool
    gradable: bool
    prompt: Prompt
    grader: Grader
    max_new_tokens: int
    fingerprint: str


@dataclass
class Plan:
    """`trained_on` holds the graded training records of an adapter that is only evaluated, if its folder has them."""

    recipe: Recipe
    source: ModelSource
    tokenizer: Any
    peft_config: LoraConfig | None
    train: list[Assignment]
    evaluation: list[Assignment]
    trained_on: list[Record]

    def __post_init__(self) -> None:
        run = self.recipe.run
        self.encoder = ChatEncoder(self.tokenizer, self.evaluation[0].prompt.chat_template_kwargs)
        self.base = self.model(None)
        logged = run.method == "conftuner" and all(work.answered for work in self.train + self.evaluation)
        self.answerer: ChatModel = run.open("answerer") if run.answerer_model and not logged else self.base
        self.rater = Judge(run) if run.implicit_confidence else None

    def model(self, adapter: str | None) -> LocalModel:
        run, training = self.recipe.run, self.recipe.training
        options = run.cache(), run.generation_batch_size, training.fast_paths
        from_cue = bool(adapter) and training.preserve_answers
        return LocalModel(replace(self.source, adapter=adapter), self.encoder, *options, from_cue)

    def usage(self) -> Usage:
        return Usage(
            self.source.model_revision,
            self.recipe.training.preserve_answers,
            self.recipe.run.black_box,
            self.train[0].max_new_tokens,
        )

    def fingerprints(self) -> dict[str, str]:
        source = replace(self.source, adapter=self.recipe.run.adapter)
        return {
            "model": fingerprint([source.fingerprint(), self.tokenizer.chat_template]),
            "training set": fingerprint([assignment.fingerprint for assignment in self.train]),
            "evaluation set": fingerprint([assignment.fingerprint for assignment in self.evaluation]),
        }


def make_plan(recipe: Recipe) -> Plan:
    configure_process()
    adapter = recipe.run.adapter
    trained_on = RunFolder(adapter).training_records() if adapter else []
    train_sets, evaluation_sets = _question_sets(recipe, trained_on)
    usual = _saved_task(adapter) if adapter else train_sets[0].task
    graders = cache(lambda name: get_grader(name, recipe.run))
    train, evaluation = (
        [_assign(recipe, questions, usual, graders) for questions in sets] for sets in (train_sets, evaluation_sets)
    )
    source = recipe.source()
    tokenizer = replace(source, adapter=adapter).tokenizer()
    if (template := recipe.training.chat_template_path) and not adapter:
        if not Path(template).is_file():
            raise ConfTunerError(f"There is no file {template}. In a recipe, chat_template_path names a .jinja file.")
        tokenizer.chat_template = Path(template).read_text(encoding="utf-8-sig")
    tokenizer.eos_token = recipe.training.eos_token or tokenizer.eos_token
    peft_config = recipe.peft_config(source.skeleton()) if recipe.trains else None
    source.check_memory()
    for assignment in train + evaluation:
        collator = CorrectnessCollator(tokenizer, assignment.prompt, max_length=recipe.training.max_length)
        for record in assignment.records:
            reply = len(collator.encoder.text(record.get("response") or "")) or assignment.max_new_tokens
            collator.check_length(record, len(collator.encoder.prompt(assignment.prompt.messages(record))) + reply)
    return Plan(recipe, source, tokenizer, peft_config, train, evaluation, trained_on)


def _saved_task(adapter: str) -> Task:
    saved = read_adapter_file(adapter)
    return Task(prompt=Prompt.from_dict(saved["prompt"]), max_new_tokens=saved["max_new_tokens"])


def _assign(recipe: Recipe, questions: QuestionSet, usual: Task, graders: Callable[[str], Grader]) -> Assignment:
    """A set that is not a task is asked like `usual`, the way that the adapter is trained."""
    run, task = recipe.run, questions.task
    if run.black_box and not (questions.answered or run.answerer_model):
        raise ConfTunerError(f"black_box rates another model's replies. Set answerer_model, or add {questions.name}'s.")
    if run.method != "conftuner" and not questions.gradable:
        raise ConfTunerError(f"{run.method} grades new replies, so {questions.source} needs accepted answers.")
    asked = task if questions.task_name else usual
    prompt = recipe.prompt(asked.prompt)
    grader = run.grader or ("judge" if task.judged and run.judge_model else task.grader)
    limit = run.max_new_tokens or asked.max_new_tokens
    digest = fingerprint([questions.records, prompt.to_dict(), grader_identity(grader, run), limit])
    return Assignment(
        questions.name,
        questions.task_name,
        questions.records,
        questions.answered,
        questions.gradable,
        prompt,
        graders(grader),
        limit,
        digest,
    )


def _question_sets(recipe: Recipe, trained_on: list[Record]) -> tuple[list[QuestionSet], list[QuestionSet]]:
    run, seed = recipe.run, recipe.training.seed if recipe.training.data_seed is None else recipe.training.data_seed
    if not run.train_data and not (run.adapter and run.eval_data):
        key = "eval_data" if run.adapter else "train_data"
        raise ConfTunerError(f"{key} is not set. Add --{key} with a file, a task name or a Hub dataset.")
    train_data = () if run.adapter and run.eval_data else run.train_data or ()
    train = [load_questions(source, True, run) for source in train_data]
    evaluation = [load_questions(source, False, run) for source in run.eval_data or ()]
    if not evaluation:
        for questions in train:
            questions.records, held_out = split_by_question(questions.records, run.eval_share, seed)
            evaluation.append(replace(questions, records=held_out))
    name_apart(evaluation)
    for questions in evaluation:
        questions.records = sample(questions.records, run.max_eval_samples, seed)
        if not questions.gradable and not run.black_box:
            logger.warning(
                f"{questions.source} has grades but no accepted answers, so new answers can't be graded. "
                "`tuned` will be the tuned model's confidence in the logged answers."
            )

    if run.adapter:
        for questions in evaluation:
            _keep_apart(questions, trained_on, run.drop_overlap)
        return [], evaluation
    evaluated = [record for questions in evaluation for record in questions.records]
    for questions in train:
        questions.records = sample(questions.records, run.max_train_samples, seed)
        _keep_apart(questions, evaluated, run.drop_overlap)
    return train, evaluation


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
