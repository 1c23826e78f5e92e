"""TRL's `SFTTrainer`, with the tokenized Brier score as its loss."""

import logging
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset
from peft import PeftConfig
from transformers import AutoTokenizer, EvalPrediction, ProgressCallback, TrainerCallback
from trl import SFTTrainer

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.adapters.variants import variant_of
from conftuner_trl.compat import SFTTrainerHooks
from conftuner_trl.data.objects import as_replies
from conftuner_trl.distributed import run_on_main, settle, use_own_cores
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.layers import decoder_layers
from conftuner_trl.engine.layout_trial import enable_layouts
from conftuner_trl.engine.packing import shared_prefix
from conftuner_trl.engine.reuse import Reuse
from conftuner_trl.engine.transfers import to_host
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.calibration import ReplyCalibration
from conftuner_trl.evaluation.drift import Traffic
from conftuner_trl.hub.checks import Check, make_checks
from conftuner_trl.hub.model_files import destination_of
from conftuner_trl.models.loading import keep_trainable
from conftuner_trl.models.precision import settle_parameters
from conftuner_trl.models.rating import tuned_levels
from conftuner_trl.models.starting_adapter import check_can_be_joined, resume_own_ranks, starting_layers
from conftuner_trl.prompting.encoding import stop_tokens
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.records import Record, counted, is_gradable, updated
from conftuner_trl.rows.batch import rows_of
from conftuner_trl.rows.origins import NO_LABELS, Origin, training_records, ungraded_origin
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.rows.targets import RowTargets
from conftuner_trl.teacher.probe_init import fresh_layers, probe_obstacle
from conftuner_trl.teacher.study import Study
from conftuner_trl.trainer.checkpoints import WholeCheckpoints
from conftuner_trl.trainer.collator import CorrectnessCollator
from conftuner_trl.trainer.config import ConfTunerConfig
from conftuner_trl.trainer.evaluation import CalibrationEvaluation
from conftuner_trl.trainer.objective import LossWeights, Objective
from conftuner_trl.trainer.publishing import Publishing
from conftuner_trl.trainer.starting_model import check_base_is_as_stored, check_is_trainable, with_any_adapter_built_in

logger = logging.getLogger(__name__)
# A learning rate gets a warning at this many times the usual one, and for an adapter of probes at this share of it.
_HIGH_RATE, _LOW_RATE = 4, 1 / 16
_WHOLE_MODEL_RATE = 2e-5


class ConfTunerTrainer(CalibrationEvaluation, Publishing, WholeCheckpoints, SFTTrainerHooks, SFTTrainer):
    """Teaches a model to state how likely its answer is to be right. `compute_loss` leads to the loss.

    Args:
        model: a causal language model, or its name. With a `peft_config` it may be your own LoRA, to train on top of.
        args: a `ConfTunerConfig`.
        data_collator: a `CorrectnessCollator`, to choose the prompt or the grader.
        train_dataset: a `Dataset` or a list of rows, with the columns that a file may have. Each needs a reply,
            and a label or what to grade it by. One that has neither is preserved. A verifier's may all lack labels.
        eval_dataset: the same, or a mapping of names to such datasets.
        processing_class: the tokenizer. By default, the collator's or the model's.
        compute_metrics: given the stated confidences and the labels. Its metrics are logged beside ours.
        peft_config: the adapter. Without one, the whole model is trained.
        study_cache: a folder, for this starting model alone, that keeps the teacher's targets and the probes.
        unlabelled_dataset: more rows with a reply and no grade, which are trained on the teacher's estimate alone.
        spec: how the adapter will be asked, which is saved with it. By default, `args` and the collator say.
        reuse: the states that answering left, so that the passes before training needn't compute them again.
        kwargs: passed to `SFTTrainer`. `formatting_func` and `compute_loss_func` don't apply, and are refused.
    """

    loss_is_scaled_for_ga = False
    encoded_columns = (*LabelledRow.__dataclass_fields__, "index")

    def __init__(
        self,
        model: Any,
        args: ConfTunerConfig | None = None,
        data_collator: CorrectnessCollator | None = None,
        train_dataset: Dataset | Sequence[Mapping[str, Any]] | None = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        peft_config: PeftConfig | None = None,
        study_cache: str | Path | None = None,
        unlabelled_dataset: Dataset | Sequence[Mapping[str, Any]] | None = None,
        spec: Spec | None = None,
        reuse: Reuse | None = None,
        **kwargs: Any,
    ) -> None:
        name = model if isinstance(model, str) else model.config.name_or_path
        args = args or ConfTunerConfig(output_dir=f"{Path(name).name}-ConfTuner")
        _check_arguments(args, data_collator, kwargs)
        model = with_any_adapter_built_in(model, peft_config, args)
        if not isinstance(model, str) and (peft_config or is_peft_model(model)):
            check_base_is_as_stored(
                model, spec.base_revision if spec else (args.model_init_kwargs or {}).get("revision")
            )
        data_collator = data_collator or _default_collator(name, processing_class, args)
        self.spec = spec or args.spec(data_collator.prompt)
        peft_config = self.spec.adapter(peft_config, data_collator.levels)
        if has_start := not isinstance(model, str) and bool(starting_layers(model)):
            check_can_be_joined(peft_config)
        tokenizer = processing_class or data_collator.encoder.tokenizer
        tokenizer.pad_token = args.pad_token or tokenizer.pad_token or tokenizer.eos_token
        if args.push_to_hub:
            run_on_main(destination_of(args).check)

        self.args, self.data_collator = args, data_collator  # the datasets are encoded before TRL sets these
        self.study_cache = study_cache
        self.objective = objective_for(args, self.spec, data_collator.levels)
        self.targets: list[RowTargets] | None = None  # for each of `rows`
        self.probes: dict[str, torch.Tensor] = {}  # the frozen weights, which `Publishing` saves with the others
        self.calibration: ReplyCalibration | None = None
        self.checks: list[Check] = []
        self.traffic: Traffic | None = None
        self.reuse = reuse or Reuse()
        self.evaluated = defaultdict(dict)  # see `CalibrationEvaluation`
        super().__init__(
            model=model,
            args=args,
            data_collator=data_collator,
            train_dataset=None if train_dataset is None else self._training_set(train_dataset, unlabelled_dataset),
            eval_dataset=self.encode_dataset(eval_dataset) if eval_dataset is not None else None,
            processing_class=tokenizer,
            compute_metrics=compute_metrics,
            peft_config=peft_config,
            **kwargs,
        )
        _check_adapter(getattr(self.model, "active_peft_config", None), self.spec)
        if train_dataset is not None:
            check_is_trainable(self.model)
        if has_start:
            resume_own_ranks(self.model)
        keep_trainable(self.model)
        settle_parameters(self.model, args.compute_dtype, args.shards_weights)
        self._settle_start()
        self.add_callback(_NamedProgress(self))
        if self.args.fast_paths:  # its trial runs the model, which can't be done once the weights are sharded
            enable_layouts(self.model)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Study the rows, train as `SFTTrainer` does, and fit `calibrated`."""
        if self.targets is None:  # before any checkpoint is loaded, so that a resumed run has the same targets
            self._study()
        output = super().train(*args, **kwargs)
        self._calibrate()
        return output

    def _study(self) -> None:
        """Have the teacher estimate each row's chance of being right, and start the adapter as probes for that."""
        use_own_cores()
        weights, levels = self.objective.weights, self.data_collator.levels
        if weights.teacher or weights.answer_kl or self.args.fit_calibrated:  # these need the targets
            # A model that learns to write the cue does so where it would have ended its reply.
            stop = stop_tokens(levels.tokenizer, self.model) if weights.format and not self.spec.activated else []
            layouts = list(map(self.objective.positions, self.rows))
            self.cached_forward.make_room_for([layout.tree for layout in layouts])
            study = Study(self.cached_forward, self.rows, layouts, levels, stop, self.study_cache)
            # They are kept as plain dictionaries, which torch loads without running any code.
            stored = study.kept("targets", lambda: list(map(vars, self.spec.teach(study))))
            self.targets = [RowTargets(**fields) for fields in stored]
            if self.starts_from_probes:
                self.probes = self.spec.start_adapter(study, self.targets, fresh_layers(self.model))
        if self.reuse.store:
            self.reuse.store.clear()
        if not self.spec.activated:  # a plain LoRA is about to change the states that the store is for
            self.cached_forward.reuse = Reuse()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """As training begins: add epochs up to `min_train_steps`, and forget what was known of any earlier weights."""
        steps = math.ceil(len(dataloader) / args.gradient_accumulation_steps)
        args.num_train_epochs = max(args.num_train_epochs, args.min_train_steps / steps)
        self.calibration, self.checks = None, []
        self.evaluated.clear()
        return super().set_initial_training_values(args, dataloader)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The loss of a batch from the collator. The outputs hold the `confidence` that each row would state."""
        tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        inputs = dict(zip(tensors, to_host(*tensors.values()), strict=True))
        given = rows_of(inputs, self.data_collator.levels)
        if self.model.training and "index" in inputs:
            given = [
                replace(r, origin=self.rows[i].origin) for i, r in zip(inputs["index"].tolist(), given, strict=True)
            ]
        # Rows that start alike are put side by side, so that the pass reads their shared prefix once.
        order = sorted(range(len(given)), key=lambda i: given[i].prompt_ids)
        rows = [given[i] for i in order]
        positions = list(map(self.objective.positions, rows))
        # This takes off accelerate's wrapper, which would copy all the logits to float32. The loss does so in parts.
        self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        with self.accelerator.autocast():
            logits = self.cached_forward.logits(model, [p.tree for p in positions], [p.keep() for p in positions])
        targets = None
        if self.model.training and self.targets and "index" in inputs:
            pairs = zip(inputs["index"][order].tolist(), rows, strict=True)
            targets = [self.targets[i].for_reply(self.rows[i], row) for i, row in pairs]
        correct = torch.tensor([label for row in rows for label in row.labels()], device=logits.device)
        output = self.objective(logits, positions, correct, targets)

        means = self.accelerator.reduce(torch.stack(list(output.terms.values())), "mean")
        for name, value in zip(output.terms, means, strict=True):
            self.log_term(name, value)
        confidence = output.confidence[torch.tensor(order).argsort()]
        return (output.loss, {"confidence": confidence}) if return_outputs else output.loss

    def _calibrate(self) -> None:
        """Fit `calibrated` for the trained weights, and note the ratings that an engine must reproduce."""
        # Every process reads the same rows, since sharded weights are gathered in step.
        model = self.model_wrapped if self.args.shards_weights else self.model
        levels = self.data_collator.levels
        model.eval()
        rate = partial(tuned_levels, self.cached_forward, model, levels=levels)
        with self.accelerator.autocast():
            self.checks = make_checks(self.spec, levels, rate)
            if self.targets and self.args.fit_calibrated:
                logger.info("Fitting `calibrated` on the training answers.")
                self.calibration = self.spec.calibrate(self.rows, self.targets, rate, levels)
        settle()

    def _settle_start(self) -> None:
        """Decide whether the adapter starts as probes, and then the learning rate unless the user gave one."""
        args, stack, obstacle = self.args, list(decoder_layers(self.model)), probe_obstacle(self.model)
        if obstacle and args.probe_init:
            raise ConfTunerError(f"probe_init can't be done: {obstacle}. Change that, or remove probe_init.")
        if obstacle and args.probe_init is None and args.teacher_weight:
            logger.warning(f"Training starts without probes, and so learns more slowly: {obstacle}.")
        self.starts_from_probes = bool(args.teacher_weight) and args.probe_init is not False and not obstacle
        layers = fresh_layers(self.model) if self.starts_from_probes else {}
        usual = self.spec.learning_rate(args, stack, layers) if is_peft_model(self.model) else _WHOLE_MODEL_RATE
        if args.learning_rate == args.decided_learning_rate:  # it is the config's own guess, and not the user's
            args.learning_rate = args.decided_learning_rate = usual
        elif args.learning_rate > _HIGH_RATE * usual or (layers and args.learning_rate < _LOW_RATE * usual):
            logger.warning(f"Warning: learning_rate is {args.learning_rate:g}. This loss and adapter want {usual:g}.")

    def encode_dataset(self, rows: Any, needs_labels: bool = True) -> Any:
        """One dataset, or a mapping of several, as tokens and labels. TRL would add an end token and cut long rows."""
        if isinstance(rows, dict):
            return {name: self.encode_dataset(part) for name, part in rows.items()}
        if "prompt_ids" in (getattr(rows, "column_names", None) or ()):
            return rows
        records = self.data_collator.label_all(rows)
        if needs_labels and not (records := _labelled(records)):
            raise ConfTunerError(NO_LABELS)
        return self.data_collator.encode_all(records, self.args.dataset_num_proc)

    def _training_set(self, rows: Any, unlabelled: Any) -> Dataset:
        given = self.data_collator.label_all(rows)
        others = as_replies(unlabelled or ())
        if self.objective.weights.answer_kl and any(record["correct"] is not None for record in given):
            others += [
                updated(r, {"row_origin": Origin.PRESERVED, "row_opening": []}) for r in given if _is_plain_chat(r)
            ]
            given = [record for record in given if not _is_plain_chat(record)]
        labelled = _labelled(given)
        if not self.args.teacher_weight and any(ungraded_origin(record).is_rated for record in others):
            raise ConfTunerError("Unlabelled rows are labelled by the teacher, so teacher_weight must be above 0.")
        label = partial(self.spec.with_own_labels, levels=self.data_collator.levels)
        records = training_records(labelled, others if labelled else [*given, *others], label)
        if self.spec.keeps_replies:  # so they are like those that it will rate
            self.traffic = Traffic.of([], [*(labelled or given), *others])
        dataset = self.data_collator.encode_all(records, self.args.dataset_num_proc)
        logger.info(f"Training on {len(dataset)} rows: {counted(Counter(dataset['origin']))}.")
        self.spec = replace(self.spec, knows_small_talk=Origin.SMALL_TALK in dataset["origin"])
        dataset = dataset.add_column("index", list(range(len(dataset))))
        if not self.args.shuffle_dataset:
            return dataset
        # Replies to one prompt stay together, so that a batch which takes them in order reads that prompt once.
        prompts, by_prompt = list(dataset["prompt_ids"]), defaultdict(list)
        for i in random.Random(self.args.seed).sample(range(len(dataset)), len(dataset)):
            by_prompt[tuple(prompts[i])].append(i)
        return dataset.select([i for rows in by_prompt.values() for i in rows])

    @cached_property
    def rows(self) -> list[LabelledRow]:
        """The training rows by their `index`. They are read off the collator's tensors, which a subclass may alter."""
        rows = []
        for row in sorted(self.train_dataset or (), key=itemgetter("index")):
            (given,) = rows_of(self.data_collator([row]), self.data_collator.levels)
            rows.append(replace(given, group=row["group"], task=row["task"], origin=Origin(row["origin"])))
        return rows

    @cached_property
    def cached_forward(self) -> CachedForward:
        """Runs the model on packed rows, and keeps across epochs what the adapter can't change."""
        has_variants = any(row.origin is Origin.VARIED for row in self.rows)
        return CachedForward(
            self.model,
            prefix=shared_prefix([row.prompt_ids for row in self.rows if row.origin.is_evidence or not has_variants]),
            invocation_length=len(self.spec.invocation(self.data_collator.levels)),
            budget=int(self.args.frozen_cache_gb * 1e9),
            fast=self.args.fast_paths and not self.args.neftune_noise_alpha,  # cached states would have no noise
            sharded=self.args.shards_weights,
            reuse=self.reuse,
        )


class _NamedProgress(TrainerCallback):
    """Gives transformers' progress bar a title, as each other stage's has."""

    def __init__(self, trainer: ConfTunerTrainer) -> None:
        self.bars = [found for found in trainer.callback_handler.callbacks if isinstance(found, ProgressCallback)]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        for callback in self.bars:
            if callback.training_bar is not None:
                callback.training_bar.set_description("Training")


def _is_plain_chat(record: Record) -> bool:
    return record["correct"] is None and not is_gradable(record) and "prompt_ids" not in record


def _labelled(records: Sequence[Record]) -> list[Record]:
    labelled = [record for record in records if record["correct"] is not None]
    if 0 < len(labelled) < len(records):
        logger.warning(f"Leaving out {len(records) - len(labelled)} of {len(records)} rows that have no grade.")
    return labelled


def _check_arguments(args: Any, collator: Any, others: Mapping[str, Any]) -> None:
    if not isinstance(args, ConfTunerConfig) or not isinstance(collator, CorrectnessCollator | None):
        raise ConfTunerError("args must be a ConfTunerConfig, and data_collator a CorrectnessCollator or None.")
    if collator and collator.variant is not variant_of(collator.prompt.from_application, args.rated_parts):
        raise ConfTunerError("Give the collator the same rated_parts as the config.")
    if args.chat_template_path or args.eos_token:
        raise ConfTunerError("Set the chat template and the end token on the tokenizer that you pass instead.")
    if others.get("formatting_func"):
        raise ConfTunerError("formatting_func doesn't apply: the collator's Prompt formats each row. Remove it.")
    if others.get("compute_loss_func"):
        raise ConfTunerError("compute_loss_func doesn't apply: ConfTuner has its own loss. Override compute_loss.")


def _check_adapter(adapter: PeftConfig | None, spec: Spec) -> None:
    own_invocation = getattr(adapter, "alora_invocation_tokens", None) and not spec.activated
    if own_invocation or getattr(adapter, "is_prompt_learning", False):
        raise ConfTunerError(
            "Prompt-learning adapters and your own alora_invocation_tokens are not supported. Use a plain "
            "LoraConfig, with preserve_answers=True for an activated LoRA."
        )


def _default_collator(model_name: str, tokenizer: Any, args: ConfTunerConfig) -> CorrectnessCollator:
    tokenizer = tokenizer or AutoTokenizer.from_pretrained(
        model_name,
        revision=(args.model_init_kwargs or {}).get("revision"),
        trust_remote_code=args.trust_remote_code,
        mistral_format=False,
    )
    return CorrectnessCollator(tokenizer, args.spec().prompt, max_length=args.max_length, rated_parts=args.rated_parts)


def objective_for(args: ConfTunerConfig, spec: Spec, levels: LevelTree) -> Objective:
    """The loss that the settings ask for."""
    weights = LossWeights(
        format=args.format_weight,
        answer_loss=args.answer_loss_weight,
        teacher=args.teacher_weight,
        answer_kl=0.0 if spec.activated else args.answer_kl_weight,  # that adapter can't change the answer
    )
    return (spec.objective or Objective)(levels, weights, spec)
