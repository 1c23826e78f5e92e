"""Everything about a job that can be loaded and checked before any weights are."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

from peft import LoraConfig

from conftuner_trl.artifacts.metadata import read_metadata, spec_of
from conftuner_trl.artifacts.run_folder import RunFolder
from conftuner_trl.data.conversations import trimmed
from conftuner_trl.data.selection import select_for_evaluation, select_for_training, select_unlabelled
from conftuner_trl.data.sources import QuestionSet, unlabelled_log
from conftuner_trl.data.tasks import Task
from conftuner_trl.data.two_choice import as_two_choices
from conftuner_trl.distributed import configure_process
from conftuner_trl.engine.frozen import FrozenCache
from conftuner_trl.engine.key_value_store import KeyValueStore
from conftuner_trl.engine.layers import decoder_layers
from conftuner_trl.engine.reuse import Reuse
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.experiment.evaluation import Evaluator
from conftuner_trl.experiment.recipe import APPLICATION_TOKENS, Recipe
from conftuner_trl.experiment.splits import Split
from conftuner_trl.grading import describe_auto, get_grader, grader_identity
from conftuner_trl.grading.judge import Judge
from conftuner_trl.kinds import Spec
from conftuner_trl.models.base_pass import probed_layers
from conftuner_trl.models.chat import Log, Writer
from conftuner_trl.models.loading import context_length
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.encoding import ChatEncoder, with_fixed_date
from conftuner_trl.records import Record, without
from conftuner_trl.rows.lengths import length_check
from conftuner_trl.storage import fingerprint

logger = logging.getLogger(__name__)


class Experiment:
    """A recipe's data and models. No model loads its weights until it is first needed.

    Args:
        recipe: the settings.
        trains: whether the job trains an adapter.
        samples: whether it samples new replies even to questions that came with one.

    Attributes:
        train: the training sets. A job that evaluates an adapter has none.
        evaluation: the evaluation sets.
        unlabelled: more training sets, which have no grades.
        trained_on: the graded training records of an adapter that is only evaluated, if its folder has them.
        readings: how each file was read.
        spec: how the adapter is used.
        base: the untuned model.
        answerer: the model whose replies are graded. That is `base`, unless the recipe names another.
        evaluator: gives each method's records for a set.
        peft_config: the adapter to train, if any.
    """

    def __init__(self, recipe: Recipe, trains: bool = False, samples: bool = False) -> None:
        configure_process()
        self.recipe, run, training = recipe, recipe.run, recipe.training
        self.trained_on: list[Record] = RunFolder(run.adapter).training_records() if run.adapter else []
        sets, usual = _select(recipe, self.trained_on, samples)

        self.spec = recipe.spec(usual, (sets[0] or sets[1])[0].records)
        self.source, tokenizer = recipe.source(), recipe.tokenizer()
        self._given_template = tokenizer.chat_template
        if isinstance(tokenizer.chat_template, str) and not (
            self.spec.prompt.from_application and self.spec.activated or run.adapter
        ):
            tokenizer.chat_template = with_fixed_date(tokenizer.chat_template)  # it is saved with the adapter
        skeleton = self.source.skeleton()
        self.peft_config: LoraConfig | None = recipe.peft_config(skeleton) if trains else None
        self.source.check_memory()
        self.reuse = Reuse() if samples else self._reuse(skeleton)
        self.encoder = ChatEncoder.for_prompt(tokenizer, self.spec.prompt)
        limit = min(filter(None, [training.max_length, context_length(skeleton.config)]), default=None)
        for questions in chain(*sets):
            spec = recipe.spec(task := questions.task if questions.task_name else usual)
            questions.keep_only(length_check(spec.prompt, self.encoder, recipe.first_limit(task), limit))
            if spec.is_verifier and not run.answerer_model:
                questions.keep_only(Log().check)
        self.readings = list({id(found.reading): found.reading for found in chain(*sets) if found.reading}.values())
        judge = cache(lambda: Judge(run))
        self.train, self.evaluation, self.unlabelled = (
            [_split(recipe, q, usual, judge) for q in some] for some in sets
        )
        for split in self.unlabelled:  # their replies have the parts that labelled ones do
            split.spec = replace(split.spec, parts=next(filter(None, (s.spec.parts for s in self.train)), None))
        splits = self.train + self.evaluation + self.unlabelled
        for split in splits:
            split.spec = replace(split.spec, max_new_tokens=self._longest_reply(split, limit))
        self.spec = replace(self.spec, max_new_tokens=splits[0].max_new_tokens)

        self.base = self.model(None)
        needs_replies = samples or not all(split.answered for split in splits)
        self.answerer: Writer = (
            run.open("answerer")
            if run.answerer_model and needs_replies
            else Log()
            if self.spec.is_verifier
            else self.base
        )
        tone_judge = Judge(run) if run.implicit_confidence else None
        self.evaluator = Evaluator(self.base, self.answerer, tone_judge)

    def _longest_reply(self, split: Split, limit: int | None) -> int:
        """As many of the spec's tokens as fit, with the confidence, after the longest prompt that needs a reply."""
        if not limit or split.answered or split.first_limit >= split.max_new_tokens:
            return split.max_new_tokens
        asked = max(len(self.encoder.prompt(split.prompt.messages(record))) for record in split.records)
        room = limit - asked - split.spec.levels(self.encoder).longest_line
        return max(split.first_limit, min(split.max_new_tokens, room))

    def model(self, adapter: str | None) -> LocalModel:
        """The base model, with the adapter in that folder if one is given."""
        run, reuse = self.recipe.run, self.reuse
        if reuse.store and adapter and not self.spec.activated:  # its states are not the base model's
            reuse = Reuse(self._answer_store())
        source = replace(self.source, adapter=adapter)
        invoked, fast = len(self.spec.invocation(self.spec.levels(self.encoder))), self.recipe.training.fast_paths
        return LocalModel(
            source, self.encoder, run.cache(), run.generation_batch_size, fast, reuse=reuse, invocation_length=invoked
        )

    def _reuse(self, skeleton: Any) -> Reuse:
        if self.spec.is_verifier:  # it writes no replies, and its batches share their prompts
            return Reuse()
        depth = 0 if self.recipe.model.lora_modules_to_save else self.recipe.lowest_adapted_layer(skeleton)
        # The teacher reads the probed layers and the logits, and the adapter starts from the layer below it.
        count = len(decoder_layers(skeleton))
        layers = sorted({*probed_layers(count), count - 1, depth - 1} - {-1})
        if not self.spec.prompt.from_application:
            return Reuse(self._answer_store(layers if self.peft_config else ()))
        budget = int(self.recipe.training.frozen_cache_gb * 1e9)
        return Reuse(KeyValueStore(budget, layers=layers), FrozenCache(budget), depth)

    def _answer_store(self, layers: Sequence[int] = ()) -> KeyValueStore:
        """For a whole set's answers. The training rows come first, and are the ones worth keeping."""
        return KeyValueStore(int(self.recipe.training.frozen_cache_gb * 1e9 / 2), drops_oldest=False, layers=layers)

    def fingerprints(self) -> dict[str, str]:
        """Digests of the model and the data, by the names under which a change in each is reported."""
        source = replace(self.source, adapter=self.recipe.run.adapter)
        return {
            "model": fingerprint([source.fingerprint(), self._given_template]),
            "training set": fingerprint([split.fingerprint for split in self.train + self.unlabelled]),
            "evaluation set": fingerprint([split.fingerprint for split in self.evaluation]),
        }


def _select(recipe: Recipe, trained_on: list[Record], samples: bool) -> tuple[list[list[QuestionSet]], Task]:
    """The training, evaluation and unlabelled sets, and the task that the adapter is trained for."""
    run, training = recipe.run, recipe.training
    seed = training.seed if training.data_seed is None else training.data_seed
    if run.adapter:
        saved = spec_of(read_metadata(run.adapter))
        train: list[QuestionSet] = []
        evaluation = select_for_evaluation(run, seed, trained_on)
        usual = _saved_task(saved)
    else:
        train, evaluation = select_for_training(run, seed)
    if run.grader in (None, "auto", "choice") and not (run.judge_model and run.grader is None):
        train, evaluation = ([as_two_choices(questions) for questions in sets] for sets in (train, evaluation))
    if train:
        usual = train[0].task

    spec = recipe.spec(usual)
    for questions in train + evaluation:
        if spec.prompt.from_application and questions.reading and questions.takes_replies_for_answers:
            raise unlabelled_log(questions.reading, "This recipe is for logs")
        if not (spec.writes or questions.answered or run.answerer_model):
            raise ConfTunerError(
                f"This recipe rates another model's replies. Set answerer_model, or add {questions.name}'s."
            )
        if samples and not questions.gradable:
            raise ConfTunerError(f"{run.method} grades new replies, so {questions.source} needs accepted answers.")
    for questions in evaluation:
        if not (questions.gradable or spec.keeps_replies):
            logger.warning(
                f"{questions.source} has grades but no accepted answers, so new answers can't be graded. "
                "`tuned` will be the tuned model's confidence in the logged answers."
            )
    if train and spec.prompt.from_application and spec.writes and any(questions.answered for questions in train):
        logger.info(
            "These replies were logged. If another model wrote them, or they are long, use `conftuner run verifier`: "
            "it rates each sentence, where this recipe reads a reply only at its end."
        )
    unlabelled = select_unlabelled(run, [record for q in evaluation for record in q.records]) if train else []
    return [train, evaluation, unlabelled], usual


def _saved_task(saved: Spec) -> Task:
    """How an adapter was asked in training, so that the answers cached then are found again."""
    usual = Task(closed_book=False)
    if saved.max_new_tokens < usual.longest_reply:
        return replace(usual, prompt=saved.prompt, usual_reply=saved.max_new_tokens)
    first = APPLICATION_TOKENS if saved.prompt.from_application else usual.usual_reply
    return replace(usual, prompt=saved.prompt, usual_reply=first, longest_reply=saved.max_new_tokens)


def _split(recipe: Recipe, questions: QuestionSet, usual: Task, judge: Callable[[], Judge]) -> Split:
    """A set that is not a task is asked like `usual`, the way that the adapter is trained."""
    run, task = recipe.run, questions.task
    asked = task if questions.task_name else usual
    spec, first_limit = recipe.spec(asked, questions.records), recipe.first_limit(asked)
    grader = run.grader or ("judge" if task.judged and run.judge_model else task.grader)
    records = questions.records if spec.prompt.from_application else list(map(trimmed, questions.records))
    rows = [without(record, "row_group", "volunteered") for record in records]
    return Split(
        questions.name,
        questions.source,
        questions.task_name,
        records,
        questions.answered,
        questions.gradable,
        spec,
        first_limit,
        judge() if grader == "judge" else get_grader(grader, run, records),
        describe_auto(records) if grader == "auto" else "",
        fingerprint([rows, spec.prompt.to_dict(), grader_identity(grader, run), first_limit]),
    )
