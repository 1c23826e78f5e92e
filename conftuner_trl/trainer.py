"""TRL's `SFTTrainer`, with the tokenized Brier score as its loss."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PeftConfig
from transformers import AutoTokenizer, EvalPrediction
from trl import SFTTrainer

from . import hub
from .adapter_file import FILE_NAME, Usage, write_adapter_file
from .collator import CorrectnessCollator, LabelledRow
from .config import ConfTunerConfig
from .distributed import on_main
from .engine.frozen import Runner
from .engine.packing import shared_length
from .errors import ConfTunerError
from .hub.card import write_card
from .metrics import calibration_metrics
from .models import keep_trainable
from .objective import Objective, Target
from .probe_init import fit_probes, fresh_layers
from .prompts import Prompt
from .records import Record
from .study import study
from .study_cache import remembered

logger = logging.getLogger(__name__)


def _calibration(prediction: EvalPrediction) -> dict[str, float]:
    metrics = calibration_metrics(prediction.predictions, prediction.label_ids)
    return {key: metrics[key] for key in ("ece", "auroc", "brier", "levels") if metrics[key] is not None}


class ConfTunerTrainer(SFTTrainer):
    """Teaches a model to state how likely its answer is to be right.

    A dataset is a `Dataset` or a list of rows, each with `question`, `response`, and either `correct` or
    `references`. Pass a `CorrectnessCollator` as `data_collator` to choose the prompt or the grader.
    `study_cache` is a folder, for this starting model alone, that keeps what the passes before training find. Every
    other argument is `SFTTrainer`'s.
    """

    _tag_names = ["trl", "conftuner"]
    _name = "ConfTuner"
    _paper = {
        "title": "ConfTuner: Training Large Language Models to Express Their Confidence Verbally",
        "id": "2508.18847",
    }
    loss_is_scaled_for_ga = False

    def __init__(
        self,
        model: Any,
        args: ConfTunerConfig | None = None,
        data_collator: CorrectnessCollator | None = None,
        train_dataset: Dataset | Sequence[Record] | None = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        peft_config: PeftConfig | None = None,
        study_cache: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        name = model if isinstance(model, str) else model.config.name_or_path
        args = args or ConfTunerConfig(output_dir=f"{Path(name).name}-ConfTuner")
        if not isinstance(args, ConfTunerConfig) or not isinstance(data_collator, CorrectnessCollator | None):
            raise ConfTunerError("args must be a ConfTunerConfig, and data_collator a CorrectnessCollator or None.")
        if data_collator is None:
            processing_class = processing_class or AutoTokenizer.from_pretrained(
                name,
                revision=(args.model_init_kwargs or {}).get("revision"),
                trust_remote_code=args.trust_remote_code,
                mistral_format=False,
            )
            prompt = Prompt(scale=args.confidence_scale)
            data_collator = CorrectnessCollator(processing_class, prompt, max_length=args.max_length)
        if data_collator.prompt.scale != args.confidence_scale:
            raise ConfTunerError(
                f"The collator's prompt asks for the {data_collator.prompt.scale} scale, but confidence_scale is "
                f"{args.confidence_scale}. Make them the same."
            )
        if args.chat_template_path or args.eos_token:
            raise ConfTunerError("Set the chat template and the end token on the tokenizer that you pass instead.")
        if args.preserve_answers:
            if not isinstance(peft_config, LoraConfig):
                raise ConfTunerError("preserve_answers needs a LoraConfig as peft_config.")
            peft_config = copy.deepcopy(peft_config)
            peft_config.alora_invocation_tokens, peft_config.task_type = data_collator.levels.cue, "CAUSAL_LM"
        tokenizer = processing_class or data_collator.encoder.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

        if args.push_to_hub:
            on_main(hub.Destination.of(args).check)

        self.data_collator, self.study_cache = data_collator, study_cache  # the datasets are encoded first
        self.usage = Usage((args.model_init_kwargs or {}).get("revision"), args.preserve_answers)
        self._probes: dict[str, torch.Tensor] = {}
        self.objective = Objective(data_collator.levels, args)
        self.targets: dict[LabelledRow, Target] | None = None
        super().__init__(
            model=model,
            args=args,
            data_collator=data_collator,
            train_dataset=self._encoded(train_dataset),
            eval_dataset=self._encoded(eval_dataset) if eval_dataset is not None else None,
            processing_class=tokenizer,
            compute_metrics=compute_metrics or _calibration,
            peft_config=peft_config,
            **kwargs,
        )
        adapter = getattr(self.model, "active_peft_config", None)
        activated = getattr(adapter, "alora_invocation_tokens", None) and not args.preserve_answers
        if activated or getattr(adapter, "is_prompt_learning", False):
            raise ConfTunerError(
                "Prompt-learning adapters and your own alora_invocation_tokens are not supported. Use a plain "
                "LoraConfig, with preserve_answers=True for an activated LoRA."
            )
        keep_trainable(self.model)
        if peft_config and not self.args.shards_weights:
            # With 4-bit weights TRL casts the adapter to bfloat16, where small updates can round away.
            for parameter in self.model.parameters():
                if parameter.requires_grad:
                    parameter.data = parameter.data.float()

    def _encoded(self, rows: Any) -> Any:
        """Rows as tokens and labels. TRL's own preparation would append an end token and cut long rows."""
        if isinstance(rows, dict):
            return {name: self._encoded(part) for name, part in rows.items()}
        encoded = [self.data_collator.encode(row) for row in rows or ()]
        labelled = [row for row in encoded if row["correct"] is not None]
        if not labelled:
            raise ConfTunerError("The dataset has no row with a label. Give each row `correct` or `references`.")
        if len(labelled) < len(encoded):
            logger.warning(f"Leaving out {len(encoded) - len(labelled)} of {len(encoded)} rows that have no grade.")
        return Dataset.from_list(labelled)

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Dataset:
        return dataset if "prompt_ids" in getattr(dataset, "column_names", ()) else self._encoded(dataset)

    def _set_signature_columns_if_needed(self) -> None:
        self._signature_columns = ["prompt_ids", "answer_ids", "correct"]

    @cached_property
    def runner(self) -> Runner:
        prompts = list(self.train_dataset["prompt_ids"])
        return Runner(
            self.model,
            prompts[0][: shared_length(prompts)],
            len(self.data_collator.levels.cue) if self.args.preserve_answers else 0,
            int(self.args.frozen_cache_gb * 1e9),
            self.args.fast_paths,
            self.args.shards_weights,
        )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # Before any checkpoint is loaded, so that a resumed run has the same targets.
        if self.targets is None and (self.args.teacher_weight or self.objective.kl_weight):
            self._study()
        return super().train(*args, **kwargs)

    def _study(self) -> None:
        rows, args = [LabelledRow.of(row) for row in self.train_dataset], self.args
        depends_on = [list(map(astuple, rows)), bool(args.format_weight), self.data_collator.levels.paths]
        found = remembered(self.study_cache, depends_on, lambda: study(self.runner, self.objective, rows))
        self.targets = targets = {row: Target(**target) for row, target in zip(rows, found, strict=True)}
        if args.teacher_weight and args.probe_init:
            layers = fresh_layers(self.model)
            depends_on += [{name: layer.r["default"] for name, layer in layers.items()}, args.preserve_answers]
            self._probes = remembered(
                self.study_cache, depends_on, lambda: fit_probes(self.runner, self.objective, targets, layers)
            )
            for name, probes in self._probes.items():
                self.model.get_parameter(name).requires_grad_(False).copy_(probes)
            if self._probes and args.learning_rate < 1e-4:
                logger.warning(f"learning_rate {args.learning_rate:g} is low for probe_init. The recipes use 1e-3.")

    def _step(self, model: Any, inputs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss, and the confidence that each row would state."""
        readings = [self.objective.reading(row) for row in inputs["rows"]]
        logits = self.runner.logits(model, [r.row for r in readings], [r.keep() for r in readings])
        training = self.model.training
        targets = [self.targets[row] for row in inputs["rows"]] if training and self.targets else None
        loss, terms, levels = self.objective.terms(logits, readings, inputs["correct"], targets)
        means = self.accelerator.reduce(torch.stack(list(terms.values())), "mean").tolist()
        for name, value in zip(terms, means, strict=True):
            self._metrics["train" if training else "eval"][name].append(value)
        return loss, loss.new_tensor(self.data_collator.levels.scale.values)[levels]

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        loss, confidence = self._step(model, inputs)
        return (loss, {"confidence": confidence}) if return_outputs else loss

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """Predictions are the confidences written after the cue, choosing greedily among valid tokens."""
        inputs = self._prepare_inputs(inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, confidence = self._step(model, inputs)
        return (loss, None, None) if prediction_loss_only else (loss, confidence, inputs["correct"])

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        # ZeRO-3 gathers only the trainable weights, which would leave out the frozen probes.
        super()._save(output_dir, state_dict and self._probes | state_dict)
        write_adapter_file(output_dir or self.args.output_dir, self.model, self.data_collator.prompt, self.usage)

    def create_model_card(self, model_name: str | None = None, *_: Any, **__: Any) -> None:
        folder = Path(self.args.output_dir)
        if self.args.should_save and (folder / FILE_NAME).exists():
            write_card(folder, folder, self.args.hub_model_id or model_name or folder.name)

    def push_to_hub(
        self, *_: Any, token: str | None = None, revision: str | None = None, private: bool | None = None, **__: Any
    ) -> str:
        """Save and upload the model's own files with a card, and nothing else in `output_dir`. Returns the Hub id."""
        self.save_model(_internal_call=True)
        given: dict[str, Any] = {"token": token, "revision": revision, "private": private}
        destination = replace(hub.Destination.of(self.args), **{k: v for k, v in given.items() if v is not None})
        return on_main(lambda: hub.push(Path(self.args.output_dir), destination))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.is_world_process_zero() and self.args.hub_strategy != "end":
            try:
                hub.push(Path(checkpoint_folder), hub.Destination.of(self.args))
            except ConfTunerError as error:
                logger.warning(f"Training goes on. {error}")
