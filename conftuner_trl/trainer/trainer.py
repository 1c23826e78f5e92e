"""TRL's `SFTTrainer`, with the tokenized Brier score as its loss."""

import copy
import logging
import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset
from peft import LoraConfig, PeftConfig
from transformers import AutoTokenizer, EvalPrediction
from trl import SFTTrainer

from conftuner_trl.artifacts.calibration import SavedCalibration, write_calibration
from conftuner_trl.artifacts.card import write_card
from conftuner_trl.artifacts.checks import Check, make_checks, write_checks
from conftuner_trl.artifacts.metadata import FILE_NAME, read_metadata, source_of, write_spec
from conftuner_trl.artifacts.upload import Destination, push, remove_weights_files
from conftuner_trl.compat import SFTTrainerHooks
from conftuner_trl.data.objects import as_table
from conftuner_trl.distributed import run_on_main, settle, use_own_cores
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.layers import decoder_layers
from conftuner_trl.engine.layout_trial import enable_layouts
from conftuner_trl.engine.packing import shared_prefix
from conftuner_trl.engine.reuse import Reuse
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.groups import with_groups
from conftuner_trl.models.loading import keep_trainable
from conftuner_trl.models.precision import sharded_storage
from conftuner_trl.models.rating import tuned_levels
from conftuner_trl.prompting.encoding import stop_tokens
from conftuner_trl.prompting.levels import LevelTree
from conftuner_trl.prompting.rows import LabelledRow
from conftuner_trl.prompting.spec import Spec
from conftuner_trl.trainer.calibration import fit_calibration, fit_sentence_calibration
from conftuner_trl.trainer.collator import CorrectnessCollator
from conftuner_trl.trainer.config import ConfTunerConfig
from conftuner_trl.trainer.evaluation import CalibrationEvaluation
from conftuner_trl.trainer.objective import LossWeights, Objective
from conftuner_trl.trainer.probe_init import fit_probes, fresh_layers, probe_obstacle
from conftuner_trl.trainer.relay import build_relay, has_relay, missing_step
from conftuner_trl.trainer.targets import RowTargets, compute_targets
from conftuner_trl.trainer.targets_cache import cached_tensors

logger = logging.getLogger(__name__)
# A learning rate that is this many times the usual one, or as many times less, gets a warning.
_UNUSUAL_RATE = 4


class ConfTunerTrainer(CalibrationEvaluation, SFTTrainerHooks, SFTTrainer):
    """Teaches a model to state how likely its answer is to be right.

    Args:
        model: a causal language model, or its name.
        args: a `ConfTunerConfig`.
        data_collator: a `CorrectnessCollator`, to choose the prompt or the grader.
        train_dataset: a `Dataset` or a list of rows, with the columns that a file may have. Each needs a reply,
            and a label or what to grade it by.
        eval_dataset: the same, or a mapping of names to such datasets.
        processing_class: the tokenizer. By default, the collator's or the model's.
        compute_metrics: given the stated confidences and the labels. Its metrics are logged beside ours.
        peft_config: the adapter. Without one, the whole model is trained.
        study_cache: a folder, for this starting model alone, that keeps the teacher's targets and the probes.
        unlabelled_dataset: more rows with a reply and no grade, which are trained on the teacher's estimate alone.
        kwargs: passed to `SFTTrainer`. `formatting_func` and `compute_loss_func` don't apply, and are refused.
    """

    loss_is_scaled_for_ga = False
    encoded_columns = ("prompt_ids", "answer_ids", "correct", "fields", "group", "index")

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
        **kwargs: Any,
    ) -> None:
        name = model if isinstance(model, str) else model.config.name_or_path
        args = args or ConfTunerConfig(output_dir=f"{Path(name).name}-ConfTuner")
        _check_arguments(args, data_collator, kwargs)
        data_collator = data_collator or _default_collator(name, processing_class, args)
        self.spec = args.spec(data_collator.prompt)
        peft_config = adapter_for(self.spec, peft_config, data_collator.levels)
        tokenizer = processing_class or data_collator.encoder.tokenizer
        tokenizer.pad_token = args.pad_token or tokenizer.pad_token or tokenizer.eos_token
        if args.push_to_hub:
            run_on_main(Destination.of(args).check)

        self.args, self.data_collator = args, data_collator  # the datasets are encoded before TRL sets these
        self.study_cache = study_cache
        self.objective = objective_for(args, self.spec, data_collator.levels)
        self.targets: list[RowTargets] | None = None  # for each of `rows`
        self.probes: dict[str, torch.Tensor] = {}
        self.calibration: SavedCalibration | None = None
        self.checks: list[Check] = []
        self.reuse: Reuse | None = None
        self.evaluated = defaultdict(dict)
        if unlabelled_dataset and not args.teacher_weight:
            raise ConfTunerError("Unlabelled rows are labelled by the teacher, so teacher_weight must be above 0.")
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
        keep_trainable(self.model)
        self._settle_precision()
        self._settle_start()
        if self.args.fast_paths:  # its trial runs the model, which can't be done once the weights are sharded
            enable_layouts(self.model)

    def _settle_precision(self) -> None:
        for parameter in self.model.parameters():
            if self.args.shards_weights and hasattr(parameter, "quant_storage"):
                sharded_storage(self.args.compute_dtype, parameter.dtype)
            # With 4-bit weights TRL casts the adapter to bfloat16, where small updates can round away.
            if parameter.requires_grad and is_peft_model(self.model):
                parameter.data = parameter.data.float()

    def _settle_start(self) -> None:
        """Decide whether the adapter starts as probes, and then the learning rate unless the user gave one."""
        args, stack, obstacle = self.args, list(decoder_layers(self.model)), probe_obstacle(self.model)
        if obstacle and args.probe_init:
            raise ConfTunerError(f"probe_init can't be done: {obstacle}. Change that, or remove probe_init.")
        if obstacle and args.probe_init is None and args.teacher_weight:
            logger.warning(f"Training starts without probes, and so learns more slowly: {obstacle}.")
        self.starts_from_probes = bool(args.teacher_weight) and args.probe_init is not False and not obstacle
        layers = fresh_layers(self.model) if self.starts_from_probes else {}
        if self.spec.is_verifier and layers and (missing := missing_step(stack, layers)):
            logger.warning(f"Warning: this verifier will learn less well. {missing}.")
        usual = args.usual_learning_rate(is_peft_model(self.model), has_relay(stack, layers))
        if args.learning_rate == args.decided_learning_rate:
            args.learning_rate = args.decided_learning_rate = usual
        elif args.learning_rate > _UNUSUAL_RATE * usual or (layers and args.learning_rate < usual / _UNUSUAL_RATE**2):
            logger.warning(f"Warning: learning_rate is {args.learning_rate:g}. This loss and adapter want {usual:g}.")

    def encode_every_row(self, rows: Any) -> Dataset:
        """Rows as tokens and labels. TRL's own preparation would append an end token and cut long rows."""
        records: list[Any] = self.data_collator.read([row for _, row in as_table(rows)])
        records = records if any("prompt_ids" in record for record in records) else with_groups(records)
        return Dataset.from_list(self.data_collator.encode_all(records, self.args.dataset_num_proc))

    def encode_dataset(self, rows: Any) -> Any:
        """The same for the rows that have a label, in one dataset or in a mapping of several."""
        if isinstance(rows, dict):
            return {name: self.encode_dataset(part) for name, part in rows.items()}
        encoded = self.encode_every_row(rows).to_list()
        labelled = [row for row in encoded if row["correct"] is not None]
        if not labelled:
            raise ConfTunerError("The dataset has no row with a label. Give each row `correct` or `references`.")
        if len(labelled) < len(encoded):
            logger.warning(f"Leaving out {len(encoded) - len(labelled)} of {len(encoded)} rows that have no grade.")
        return Dataset.from_list(labelled)

    def _training_set(self, rows: Any, unlabelled: Any) -> Dataset:
        labelled = self.encode_dataset(rows).to_list()
        has_fields = any(row.get("fields") for row in labelled)
        extra = self.data_collator.encode_unlabelled(list(unlabelled or ()), has_fields, self.args.dataset_num_proc)
        encoded = [row | {"index": i} for i, row in enumerate(labelled + extra)]
        dataset = Dataset.from_list(encoded)
        if not self.args.shuffle_dataset:
            return dataset
        # Replies to one prompt stay together, so that a batch which takes them in order reads that prompt once.
        by_prompt: dict[tuple[int, ...], list[int]] = {}
        for i in random.Random(self.args.seed).sample(range(len(dataset)), len(dataset)):
            by_prompt.setdefault(tuple(encoded[i]["prompt_ids"]), []).append(i)
        return dataset.select([i for rows in by_prompt.values() for i in rows])

    @cached_property
    def rows(self) -> list[LabelledRow]:
        """The training rows as the collator hands them to the loss, by their `index`."""
        encoded = sorted(self.train_dataset or (), key=itemgetter("index"))
        return [
            replace(self.data_collator.unpad(self.data_collator([row]))[0], group=row.get("group")) for row in encoded
        ]

    @cached_property
    def cached_forward(self) -> CachedForward:
        """Runs the model on packed rows, and keeps across epochs what the adapter can't change."""
        return CachedForward(
            self.model,
            prefix=shared_prefix([row.prompt_ids for row in self.rows]),
            invocation_length=len(self.spec.invocation(self.data_collator.levels)),
            budget=int(self.args.frozen_cache_gb * 1e9),
            fast=self.args.fast_paths,
            sharded=self.args.shards_weights,
            reuse=self.reuse,
        )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the teacher's targets and the probes, train as `SFTTrainer` does, and fit `calibrated`."""
        weights = self.objective.weights
        # Before any checkpoint is loaded, so that a resumed run has the same targets.
        if self.targets is None and (weights.teacher or weights.answer_kl or self.args.fit_calibrated):
            self._prepare_targets()
        if self.reuse and self.reuse.store:
            self.reuse.store.clear()
            if not self.spec.activated:  # a plain LoRA is about to change the states that the store is for
                self.cached_forward.reuse = Reuse()
        steps = len(self.train_dataset) / (
            self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        )
        self.args.num_train_epochs = max(self.args.num_train_epochs, self.args.min_train_steps / math.ceil(steps))
        self.calibration, self.checks = None, []
        self.evaluated.clear()
        output = super().train(*args, **kwargs)
        if self.args.load_best_model_at_end:
            self.evaluated[self.state.global_step] = self.evaluated[self.state.best_global_step]
        # Every process reads the same rows, since sharded weights are gathered in step.
        model, collator = self.model_wrapped if self.args.shards_weights else self.model, self.data_collator
        model.eval()
        rate = partial(tuned_levels, self.cached_forward, model, levels=collator.levels)
        with self.accelerator.autocast():
            self.checks = make_checks(self.spec, collator.levels, rate)
            if self.targets and self.args.fit_calibrated:
                self.calibration = (
                    fit_sentence_calibration(self.rows, self.targets, rate, collator.encoder)
                    if self.spec.is_verifier
                    else fit_calibration(self.rows, self.targets, rate)
                )
        settle()
        return output

    def _prepare_targets(self) -> None:
        rows, args, levels = self.rows, self.args, self.data_collator.levels
        use_own_cores()
        writes_cue = args.format_weight and not self.spec.activated
        stop = stop_tokens(levels.tokenizer, self.model) if writes_cue else []

        def compute() -> list[dict[str, Any]]:
            layouts = list(map(self.objective.positions, rows))
            return list(map(vars, compute_targets(self.cached_forward, rows, layouts, levels, stop, self.spec)))

        depends_on = [list(map(astuple, rows)), bool(args.format_weight), stop, levels.paths]
        stored = cached_tensors(self.study_cache, depends_on, compute)
        self.targets = [RowTargets(**fields) for fields in stored]
        if self.starts_from_probes:
            self._start_from_probes([found.probabilities for found in self.targets], depends_on)

    def _start_from_probes(self, estimates: list[list[float]], depends_on: list[Any]) -> None:
        """Set each LoRA `A` to probes for the teacher's estimates, and freeze it. A verifier gets a relay first."""
        layers, forward = fresh_layers(self.model), self.cached_forward
        ranks = {name: layer.r["default"] for name, layer in layers.items()}
        depends_on = [*depends_on, ranks, self.spec.activated]

        def fit(some: dict[str, Any], on_means: bool = False) -> dict[str, torch.Tensor]:
            return cached_tensors(
                self.study_cache,
                [*depends_on, list(some)],
                lambda: fit_probes(forward, self.objective, self.rows, estimates, some, on_means=on_means),
            )

        if self.spec.is_verifier:
            trees, forks = [self.objective.positions(row).tree for row in self.rows], self.objective.levels.forks
            label = "Reading with the probes" if self.is_world_process_zero() else None
            self.probes = build_relay(forward, layers, fit, len(forks), trees, label)
        fitted = fit({name: layer for name, layer in layers.items() if name not in self.probes})
        for name, probes in fitted.items():
            self.model.get_parameter(name).requires_grad_(False).copy_(probes)
        self.probes |= fitted

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The loss of a batch from the collator. The outputs hold the `confidence` that each row would state."""
        rows = self.data_collator.unpad(inputs)
        positions = [self.objective.positions(row) for row in rows]
        # Under mixed precision, accelerate's wrapper would copy all the logits to float32. The loss does so in parts.
        self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        with self.accelerator.autocast():
            logits = self.cached_forward.logits(model, [p.tree for p in positions], [p.keep() for p in positions])
        targets = None
        if self.model.training and self.targets and "index" in inputs:
            pairs = zip(inputs["index"].tolist(), rows, strict=True)
            targets = [self.targets[i].for_reply(self.rows[i], row) for i, row in pairs]
        correct = torch.tensor([label for row in rows for label in row.labels()], device=logits.device)
        output = self.objective(logits, positions, correct, targets)

        means = self.accelerator.reduce(torch.stack(list(output.terms.values())), "mean").tolist()
        for name, value in zip(output.terms, means, strict=True):
            self.log_term(name, value)
        return (output.loss, {"confidence": output.confidence}) if return_outputs else output.loss

    def complete_state_dict(self, state_dict: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Add the frozen probes, which ZeRO-3 leaves out because it gathers only trainable weights."""
        return self.probes | state_dict

    def save_metadata(self, folder: str) -> None:
        """Write our files and the model card beside the weights, and delete those of any earlier weights."""
        parts = self.spec.parts or ("fields" if any(row.parts for row in self.rows) else None)
        remove_weights_files(folder)
        write_spec(folder, self.model, replace(self.spec, parts=parts), self.data_collator.levels, self.results())
        if self.calibration:
            saved = source_of(folder, read_metadata(folder))
            write_calibration(folder, replace(self.calibration, weights=saved.digests()))
        if self.checks:
            write_checks(folder, self.checks)
        write_card(Path(folder), Path(folder), self.args.hub_model_id or folder)

    def create_model_card(self, model_name: str | None = None, *_: Any, **__: Any) -> None:
        """Write the card of the model that is saved in `output_dir`. `save_model` does that too."""
        folder = Path(self.args.output_dir)
        if self.args.should_save and (folder / FILE_NAME).exists():
            write_card(folder, folder, self.args.hub_model_id or model_name or str(folder))

    def push_to_hub(
        self, *_: Any, token: str | None = None, revision: str | None = None, private: bool | None = None, **__: Any
    ) -> str:
        """Save and upload the model's own files with a card, and nothing else in `output_dir`. Returns the Hub id."""
        self.save_without_pushing()
        given: dict[str, Any] = {"token": token, "revision": revision, "private": private}
        destination = replace(Destination.of(self.args), **{k: v for k, v in given.items() if v is not None})
        return run_on_main(lambda: push(Path(self.args.output_dir), destination))

    def push_checkpoint(self, folder: str) -> None:
        """Upload a checkpoint's adapter, if `hub_strategy` asks for that. A failure doesn't stop training."""
        if self.is_world_process_zero() and self.args.hub_strategy != "end":
            try:
                push(Path(folder), Destination.of(self.args))
            except ConfTunerError as error:
                logger.warning(f"Training goes on. {error}")


def _check_arguments(args: Any, collator: Any, others: Mapping[str, Any]) -> None:
    if not isinstance(args, ConfTunerConfig) or not isinstance(collator, CorrectnessCollator | None):
        raise ConfTunerError("args must be a ConfTunerConfig, and data_collator a CorrectnessCollator or None.")
    if collator and collator.rated_parts != args.rated_parts:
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


def adapter_for(spec: Spec, peft_config: PeftConfig | None, levels: LevelTree) -> PeftConfig | None:
    """The adapter's config, or for an activated one a copy that acts only from its invocation on."""
    if not spec.activated:
        return peft_config
    if not isinstance(peft_config, LoraConfig):
        raise ConfTunerError("preserve_answers needs a LoraConfig as peft_config.")
    activated = copy.deepcopy(peft_config)
    activated.alora_invocation_tokens, activated.task_type = spec.invocation(levels), "CAUSAL_LM"
    return activated


def objective_for(args: ConfTunerConfig, spec: Spec, levels: LevelTree) -> Objective:
    """The loss that the settings ask for."""
    weights = LossWeights(
        format=args.format_weight,
        answer_loss=args.answer_loss_weight,
        teacher=args.teacher_weight,
        answer_kl=0.0 if spec.activated else args.answer_kl_weight,  # that adapter can't change the answer
    )
    return Objective(levels, weights, spec)
