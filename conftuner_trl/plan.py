"""Everything about a run that can be loaded and checked before any weights are."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peft import LoraConfig

from .collator import CorrectnessCollator
from .errors import ConfTunerError
from .grading import Grader, get_grader, grader_identity
from .models import ModelSource
from .prompts import Prompt
from .recipe import Recipe
from .records import Record, fingerprint
from .tasks.sources import QuestionSet, load_questions, name_apart
from .tasks.splits import overlap, sample, split_by_question

logger = logging.getLogger(__name__)


@dataclass
class Assignment:
    """A set of questions, with how they are asked and graded."""

    name: str
    records: list[Record]
    answered: bool
    gradable: bool
    prompt: Prompt
    grader: Grader
    max_new_tokens: int
    fingerprint: str


@dataclass
class Plan:
    source: ModelSource
    tokenizer: Any
    peft_config: LoraConfig
    train: list[Assignment]
    evaluation: list[Assignment]

    def fingerprints(self) -> dict[str, str]:
        return {
            "model": fingerprint([self.source.fingerprint(), self.tokenizer.chat_template]),
            "training set": fingerprint([assignment.fingerprint for assignment in self.train]),
            "evaluation set": fingerprint([assignment.fingerprint for assignment in self.evaluation]),
        }


def make_plan(recipe: Recipe) -> Plan:
    train, evaluation = ([_assign(recipe, questions) for questions in sets] for sets in _question_sets(recipe))
    source = recipe.source()
    tokenizer = source.tokenizer()
    if template := recipe.training.chat_template_path:
        if not Path(template).is_file():
            raise ConfTunerError(f"There is no file {template}. In a recipe, chat_template_path names a .jinja file.")
        tokenizer.chat_template = Path(template).read_text(encoding="utf-8-sig")
    tokenizer.eos_token = recipe.training.eos_token or tokenizer.eos_token
    peft_config = recipe.peft_config(source.skeleton())
    source.check_memory()
    for assignment in train + evaluation:
        collator = CorrectnessCollator(tokenizer, assignment.prompt, max_length=recipe.training.max_length)
        for record in assignment.records:
            reply = len(collator.encoder.text(record.get("response") or "")) or assignment.max_new_tokens
            collator.check_length(record, len(collator.encoder.prompt(assignment.prompt.messages(record))) + reply)
    return Plan(source, tokenizer, peft_config, train, evaluation)


def _assign(recipe: Recipe, questions: QuestionSet) -> Assignment:
    prompt = recipe.prompt(questions.task)
    grader = recipe.run.grader or questions.task.grader
    limit = recipe.run.max_new_tokens or questions.task.max_new_tokens
    digest = fingerprint([questions.records, prompt.to_dict(), grader_identity(grader), limit])
    return Assignment(
        questions.name,
        questions.records,
        questions.answered,
        questions.gradable,
        prompt,
        get_grader(grader),
        limit,
        digest,
    )


def _question_sets(recipe: Recipe) -> tuple[list[QuestionSet], list[QuestionSet]]:
    run, seed = recipe.run, recipe.training.seed if recipe.training.data_seed is None else recipe.training.data_seed
    train = [load_questions(source, True, run) for source in run.train_data or ()]
    evaluation = [load_questions(source, False, run) for source in run.eval_data or ()]
    if not evaluation:
        for questions in train:
            questions.records, held_out = split_by_question(questions.records, run.eval_share, seed)
            evaluation.append(replace(questions, records=held_out))
    name_apart(evaluation)
    for questions in evaluation:
        questions.records = sample(questions.records, run.max_eval_samples, seed)
        if not questions.gradable:
            logger.warning(
                f"{questions.source} has grades but no accepted answers, so new answers can't be graded. "
                "`tuned` will be the tuned model's confidence in the logged answers."
            )

    evaluated = [record for questions in evaluation for record in questions.records]
    for questions in train:
        questions.records = sample(questions.records, run.max_train_samples, seed)
        shared = overlap(questions.records, evaluated)
        if any(shared):
            found = (
                f"{sum(shared)} question(s) of {questions.source} are in both the training and the evaluation data, "
                f"such as {questions.records[shared.index(True)]['question']!r:.100}."
            )
            if not run.drop_overlap or all(shared):
                fix = "Give other eval_data" if all(shared) else "Remove them, or add --drop_overlap to train without"
                raise ConfTunerError(f"{found} {fix}.")
            logger.warning(f"{found} They are left out of training.")
            questions.records = [record for record, drop in zip(questions.records, shared, strict=True) if not drop]
    return train, evaluation
