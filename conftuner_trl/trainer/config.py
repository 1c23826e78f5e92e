"""The settings of `ConfTunerTrainer`."""

import os
import re
from dataclasses import dataclass
from typing import Any

import torch
from trl import SFTConfig

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.adapters.variants import variant_of
from conftuner_trl.compat import one_gpu_per_process
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.precision import mixed_precision
from conftuner_trl.options import option
from conftuner_trl.prompting.prompts import OwnPrompt, Prompt
from conftuner_trl.prompting.scales import get_scale

# SFTConfig's keys for other kinds of loss, row and batch, with the values that each may keep besides None.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "packing": (False,),
    "eval_packing": (False,),
    "padding_free": (False,),
    "pad_to_multiple_of": ("auto",),
    "truncation_mode": ("keep_start",),
    "dataset_text_field": ("text",),
    "dataset_kwargs": ({},),
    "assistant_only_loss": (False,),
    "completion_only_loss": (True,),
    "label_smoothing_factor": (0,),
    "loss_type": ("nll",),
    "router_aux_loss_coef": (0,),
}


# Our metrics and loss terms of which less is better, under any set's name.
_LOWER_IS_BETTER = re.compile(r"(?:^|_)(?:ece|brier|format|teacher|answer_kl)$")


@dataclass
class ConfTunerConfig(SFTConfig):
    """`SFTConfig`, plus the scale and the terms that go with the tokenized Brier score.

    With `teacher_weight`, `format_weight` and `answer_kl_weight` all 0, the loss is the paper's.
    """

    # A default of None follows from the other keys.
    learning_rate: float = option(None, "By default, what suits the loss and the adapter: 1e-3 for the default loss.")
    max_length: int | None = option(4096, "The most tokens in a prompt and reply. A longer row is refused, never cut.")
    confidence_scale: str = option("percent", "percent, 0-100 (every whole percentage), 0-9, 1-10 or words.")
    teacher_weight: float = option(1.0, "Weight of the pull towards a probe's estimate that each answer is right.")
    probe_init: bool | None = option(None, "Start LoRA's A matrices as frozen probes. By default, for any fresh LoRA.")
    format_weight: float = option(None, "Weight of writing a valid confidence line after the answer, then stopping: 1.")
    answer_kl_weight: float = option(None, "Weight of the KL divergence from the starting model on the answer: 3.")
    answer_loss_weight: float = option(0.0, "Weight of the paper's cross-entropy on the answer, per token.")
    preserve_answers: bool = option(None, "Let the adapter act only from the confidence cue on (activated LoRA).")
    own_prompt: bool = option(False, "Send each row's messages as they are, and rate the reply afterwards.")
    min_train_steps: int = option(0, "Add epochs until training has this many steps, unless max_steps is set.")
    fit_calibrated: bool = option(True, "After training, fit `calibrated` and save it as calibration.json.")
    fast_paths: bool = option(True, "Share the prompt's prefix and skip padding. False uses padded batches.")
    frozen_cache_gb: float = option(4.0, "Main memory, per process, for states that are kept. 0 keeps none anywhere.")
    rated_parts: str | None = option(None, "sentences, for a verifier: it rates each sentence of a logged reply.")

    @property
    def variant(self) -> type[Spec]:
        """What is trained: the paper's model, a rater or a verifier."""
        return variant_of(self.own_prompt, self.rated_parts)

    def spec(self, prompt: Prompt | None = None) -> Spec:
        """How the adapter will be used, under that prompt or the default one."""
        prompt = prompt or (OwnPrompt if self.own_prompt else Prompt)(scale=self.confidence_scale)
        if prompt.scale != self.confidence_scale:
            raise ConfTunerError(
                f"The collator's prompt asks for the {prompt.scale} scale, but confidence_scale is "
                f"{self.confidence_scale}. Make them the same."
            )
        if prompt.from_application != self.own_prompt:
            raise ConfTunerError(
                "own_prompt=True goes with a collator whose prompt is an OwnPrompt, and only with that."
            )
        revision = (self.model_init_kwargs or {}).get("revision")
        return self.variant(
            prompt, self.preserve_answers, self.variant.can_write, self.rated_parts, base_revision=revision
        )

    @property
    def shards_weights(self) -> bool:
        """Whether training runs under FSDP or ZeRO-3."""
        fsdp = self.fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true"
        return bool(fsdp or (self.deepspeed_plugin and self.deepspeed_plugin.zero_stage == 3))

    @property
    def compute_dtype(self) -> str | None:
        """The name of the dtype of mixed precision, or None if that is off."""
        return "bfloat16" if self.bf16 else "float16" if self.fp16 else None

    def _decide_variant(self) -> None:
        """Fill in the keys that depend on what is trained, and refuse any that the user set against it."""
        self.own_prompt |= not self.variant.can_write
        fixed, reason = dict(self.variant.fixed_keys), self.variant.fixed_because
        if self.preserve_answers and not fixed:
            fixed, reason = {"answer_loss_weight": 0.0}, "With preserve_answers, the answer is left untrained"
        for name, value in ({"preserve_answers": False, "format_weight": 1.0, "answer_kl_weight": 3.0} | fixed).items():
            if getattr(self, name) is None:
                setattr(self, name, value)
            elif name in fixed and getattr(self, name) != value:
                raise ConfTunerError(f"{reason}, so {name} can't be {getattr(self, name)}. Remove it.")
        if self.probe_init and not self.teacher_weight:
            raise ConfTunerError("probe_init fits probes for the teacher, so teacher_weight must be above 0.")

    def __post_init__(self) -> None:
        get_scale(self.confidence_scale)
        if self.rated_parts not in (None, "sentences"):
            raise ConfTunerError(
                f"rated_parts is {self.rated_parts!r}. Give sentences, or remove it: fields need no key."
            )
        self._decide_variant()
        for name in ("teacher_weight", "format_weight", "answer_kl_weight", "answer_loss_weight", "frozen_cache_gb"):
            if not getattr(self, name) >= 0:
                raise ConfTunerError(f"{name} is {getattr(self, name)}. It must be 0 or more.")
        for name, allowed in _UNSUPPORTED.items():
            if getattr(self, name) not in (*allowed, None):
                raise ConfTunerError(
                    f"{name} doesn't apply: ConfTuner has its own loss, rows and batches. Remove the setting."
                )
        self.pad_to_multiple_of = None  # TRL would turn "auto" into a number on some GPUs
        if self.preserve_answers:
            # Only the few tokens from the cue on hold activations, so there is nothing to save by recomputing.
            self.activation_checkpointing = False

        # The trainer decides this again once it knows the adapter, unless the rate has been changed by then.
        self.decided_learning_rate = self.variant.learning_rate(self) if self.learning_rate is None else None
        self.learning_rate = self.decided_learning_rate or self.learning_rate
        if self.greater_is_better is None and _LOWER_IS_BETTER.search(self.metric_for_best_model or ""):  # type: ignore[has-type]
            self.greater_is_better = False

        if not torch.accelerator.is_available():
            # `use_cpu` would silently bypass DeepSpeed.
            self.use_cpu = not (self.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true")
            self.dataloader_pin_memory = False
        if not (self.bf16 and self.fp16):  # type: ignore[has-type]
            dtype = self.model_init_kwargs.get("dtype") if isinstance(self.model_init_kwargs, dict) else None
            mixed = mixed_precision(self.bf16, self.fp16, self.use_cpu, dtype)  # type: ignore[has-type]
            self.bf16, self.fp16 = mixed == "bfloat16", mixed == "float16"
        super().__post_init__()
        one_gpu_per_process(self)
        state = self.distributed_state
        if state.backend is None and state.distributed_type == "DEEPSPEED":
            # On a CPU, accelerate starts DeepSpeed's process group and then takes each process to be the only one.
            state.backend, state.local_process_index = "gloo", int(os.environ["LOCAL_RANK"])
            state.num_processes, state.process_index = torch.distributed.get_world_size(), torch.distributed.get_rank()
