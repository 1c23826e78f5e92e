"""Everything about a job that can be loaded and checked before any weights are."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from peft import LoraConfig

from conftuner_trl.distributed import configure_process
from conftuner_trl.engine.frozen import FrozenCache
from conftuner_trl.engine.key_value_store import KeyValueStore
from conftuner_trl.engine.layers import decoder_layers
from conftuner_trl.engine.reuse import Reuse
from conftuner_trl.grading import get_grader
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.models.base_pass import probed_layers
from conftuner_trl.models.chat import Log, Writer
from conftuner_trl.models.loading import context_length
from conftuner_trl.models.local import LocalModel
from conftuner_trl.models.precision import device
from conftuner_trl.models.starting_adapter import check_can_be_joined
from conftuner_trl.prompting.encoding import ChatEncoder, with_fixed_date
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.records import labelled
from conftuner_trl.rows.lengths import length_check
from conftuner_trl.run.evaluator import Evaluator, RecordsByMethod, starting_replies
from conftuner_trl.run.recipe import Recipe
from conftuner_trl.run.sets import select_sets
from conftuner_trl.run.split import Split
from conftuner_trl.storage import fingerprint
from conftuner_trl.trainer.collator import CorrectnessCollator
from conftuner_trl.trainer.config import ConfTunerConfig


class Experiment:
    """A recipe's data and models. No model loads its weights until it is first needed.

    Args:
        recipe: the settings.
        trains: whether the job trains an adapter.
        samples: whether it samples new replies even to questions that came with one.
        grader: a grader's name or a function, in place of the recipe's.
        prompt_variants: by question, those that a run of an earlier release had in place of the usual prompt.

    Attributes:
        train_sets: the training sets. A job that evaluates an adapter has none.
        eval_sets: the evaluation sets.
        unlabelled_sets: more training sets, which have no grades.
        held_out_sets: the part of each set to preserve that is not trained on.
        earlier_replies: the training records of an adapter that is only evaluated, if its folder has them.
        trained_on: those of them that are graded.
        readings: how each file was read.
        spec: how the adapter is used.
        tokenizer: the model's, with the recipe's chat template and end token.
        reuse: where answering leaves the states that training goes on from.
        base: the untuned model.
        answerer: the model whose replies are graded. That is `base`, unless the recipe names another.
        evaluator: gives each method's records for a set.
        peft_config: the adapter to train, if any.
        max_length: the most tokens in a prompt and its reply, if there is a limit.
        varied_prompt_share: the share of training questions to ask a second time, under a prompt variant.
    """

    def __init__(
        self,
        recipe: Recipe,
        trains: bool = False,
        samples: bool = False,
        grader: str | Callable[..., bool | None] | None = None,
        prompt_variants: Mapping[str, Any] | None = None,
    ) -> None:
        configure_process()
        self.recipe, run, training = recipe, recipe.run, recipe.training
        self.earlier_replies = RunFolder(run.adapter).training_records() if run.adapter else []
        self.trained_on = labelled(self.earlier_replies)
        chosen = select_sets(recipe, self.trained_on, samples, grader, prompt_variants)
        sets = chosen.train, chosen.evaluation, chosen.unlabelled, chosen.held_out

        self.spec = recipe.spec(chosen.usual, (chosen.train or chosen.evaluation)[0].records)
        self.source, tokenizer = recipe.source(), recipe.tokenizer()
        self.tokenizer = tokenizer
        self._given_template = tokenizer.chat_template
        if not (self.spec.prompt.from_application and self.spec.activated or run.adapter):
            tokenizer.chat_template = with_fixed_date(tokenizer.chat_template)  # it is saved with the adapter
        skeleton = self.source.skeleton()
        self.peft_config: LoraConfig | None = recipe.peft_config(skeleton) if trains else None
        if trains and self.source.starting_adapter:
            is_plain = not self.spec.activated and run.method == "conftuner"
            check_can_be_joined(self.peft_config if is_plain else None)
        self.source.check_memory()
        self.reuse = Reuse() if samples else self._reuse(skeleton)
        self.encoder = ChatEncoder.for_prompt(tokenizer, self.spec.prompt)
        limit = min(filter(None, [training.max_length, context_length(skeleton.config)]), default=None)
        self.max_length, self.varied_prompt_share = limit, run.varied_prompt_share if prompt_variants is None else 0.0
        for questions in (found for found in chain(*sets) if found.reading):
            spec, first_limit = chosen.asked(questions)
            questions.keep_only(length_check(spec.prompt, self.encoder, first_limit, limit))
            if not spec.can_write and not run.answerer_model:
                questions.keep_only(Log().check)
        self.readings = list({id(found.reading): found.reading for found in chain(*sets) if found.reading}.values())
        judge = cache(lambda: get_grader("judge", run))
        self.train_sets, self.eval_sets, self.unlabelled_sets, self.held_out_sets = (
            [chosen.split(q, judge) for q in some] for some in sets
        )
        for split in self.unlabelled_sets:  # their replies have the parts that labelled ones do
            split.spec = replace(split.spec, parts=next(filter(None, (s.spec.parts for s in self.train_sets)), None))
        splits = self.train_sets + self.eval_sets + self.unlabelled_sets + self.held_out_sets
        for split in splits:
            split.spec = replace(split.spec, max_new_tokens=self._longest_reply(split, limit))
        if not (chosen.train or chosen.evaluation)[0].entry.max_new_tokens:  # a set's own limit is not the model's
            self.spec = replace(self.spec, max_new_tokens=splits[0].max_new_tokens)

        self.base = self.with_adapter(None)
        needs_replies = samples or not all(split.answered for split in splits)
        self.answerer: Writer = self.base if self.spec.can_write else Log()
        if run.answerer_model and needs_replies:
            self.answerer = run.open("answerer")
        if run.answerer_url and needs_replies and self.spec.writes and not run.answerer_options:
            from conftuner_trl.models.engines import engine_of

            self.base.engine = engine_of(self.answerer, self.base)
            self.answerer = self.base if self.base.engine else self.answerer
        self.evaluator = Evaluator(self.base, self.answerer)
        if recipe.paper:
            self.evaluator = recipe.paper.evaluator(self.evaluator, run)

    @property
    def model(self) -> Any:
        """The base model's weights, loaded on first use."""
        return self.base.model

    @property
    def training_args(self) -> ConfTunerConfig:
        """The recipe's settings for the trainer, less those that the run carries out itself."""
        args = copy.copy(self.recipe.training)
        args.model_init_kwargs = args.chat_template_path = args.eos_token = None
        args.push_to_hub, args.hub_token = False, None  # the run uploads at its end, and checkpoints store these
        return args

    @property
    def prompts(self) -> dict[str, Prompt]:
        """Each set's prompt, by its source."""
        return {split.source: split.prompt for split in self.train_sets + self.eval_sets + self.unlabelled_sets}

    @property
    def collator(self) -> CorrectnessCollator:
        """A collator that gives each set's rows their own prompt. Their lengths have been checked already."""
        prompt, parts = self.train_sets[0].prompt, self.spec.parts
        return CorrectnessCollator(self.encoder, prompt, max_length=None, rated_parts=parts, task_prompts=self.prompts)

    @property
    def study_cache(self) -> Path:
        """The folder that keeps what is computed before training, for this base model."""
        return self.recipe.run.cache() / "studies" / self.source.cache_key(self.recipe.run.cache())

    @cached_property
    def tuned(self) -> LocalModel:
        """The model with the adapter as it was saved, so that the figures are those of the adapter that users get."""
        model = self.with_adapter(self.recipe.run.adapter or str(self.recipe.training.output_dir))
        model.engine = self.base.engine if model.activated else None  # that adapter takes no part in a reply
        return model

    def compare(self, untuned: dict[str, RecordsByMethod]) -> dict[str, RecordsByMethod]:
        """Add the tuned model's records to the `untuned` ones of each evaluation set."""
        self.base.unload()
        results = {}
        for split in self.eval_sets:
            before = untuned[split.name]
            tuned = self.evaluator.tuned(self.tuned, split, starting_replies(before))
            results[split.name] = {name: before[name] for name in before if name == "base"} | tuned | before
        return results

    def _longest_reply(self, split: Split, limit: int | None) -> int:
        """The set's reply limit, lowered so that its longest prompt, a reply and the confidence fit in `limit`."""
        if not limit or split.answered or split.first_limit >= split.max_new_tokens:
            return split.max_new_tokens
        asked = max(len(self.encoder.prompt(split.prompt.messages(record))) for record in split.records)
        room = limit - asked - split.spec.levels(self.encoder).longest_line
        return max(split.first_limit, min(split.max_new_tokens, room))

    def with_adapter(self, adapter: str | None) -> LocalModel:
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
        if not self.spec.can_write:  # there is no answering to go on from, and its batches share their prompts
            return Reuse()
        if self.recipe.run.judge_model and not self.recipe.run.judge_url and device().type == "cuda":
            return Reuse()  # the judge is loaded after answering, and needs the room
        depth = 0 if self.recipe.model.lora_modules_to_save else self.recipe.lowest_adapted_layer(skeleton)
        # The teacher reads the probed layers and the logits, and the adapter starts from the layer below it.
        count = len(decoder_layers(skeleton))
        layers = sorted({*probed_layers(count), count - 1, depth - 1} - {-1})
        if not self.spec.prompt.from_application:
            return Reuse(self._answer_store(layers if self.peft_config else ()))
        budget = int(self.recipe.training.frozen_cache_gb * 1e9)
        return Reuse(KeyValueStore(budget, layers=layers), FrozenCache(budget), depth)

    def _answer_store(self, layers: Sequence[int] = ()) -> KeyValueStore:
        """A store for the states that answering leaves. Once full it keeps the first rows, which are for training."""
        return KeyValueStore(int(self.recipe.training.frozen_cache_gb * 1e9 / 2), drops_oldest=False, layers=layers)

    def fingerprints(self) -> dict[str, str]:
        """Digests of the model and the data, by the names under which a change in each is reported."""
        source = replace(self.source, adapter=self.recipe.run.adapter)
        return {
            "model": fingerprint([source.fingerprint(), self._given_template]),
            "training set": fingerprint([split.fingerprint for split in self.train_sets + self.unlabelled_sets]),
            "evaluation set": fingerprint([split.fingerprint for split in self.eval_sets]),
        }
