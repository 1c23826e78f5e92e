"""The settings of `ConfTunerTrainer`."""

import os
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.utils import is_torch_bf16_gpu_available
from trl import SFTConfig

from conftuner_trl.compat import one_gpu_per_process
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.prompting.prompts import OwnPrompt, Prompt
from conftuner_trl.prompting.scales import get_scale
from conftuner_trl.prompting.spec import Spec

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


@dataclass
class ConfTunerConfig(SFTConfig):
    """`SFTConfig`, plus the scale and the terms that go with the tokenized Brier score.

    With `teacher_weight`, `format_weight` and `answer_kl_weight` all 0, the loss is the paper's.
    """

    max_length: int | None = field(
        default=4096, metadata={"help": "The most tokens in a prompt and reply. A longer row is refused, never cut."}
    )
    confidence_scale: str = field(
        default="percent", metadata={"help": "percent, 0-100 (every whole percentage), 0-9, 1-10 or words."}
    )
    teacher_weight: float = field(
        default=1.0, metadata={"help": "Weight of the pull towards a probe's estimate that each answer is right."}
    )
    probe_init: bool = field(
        default=True, metadata={"help": "With a teacher, start LoRA's A matrices as probes for it, and freeze them."}
    )
    format_weight: float = field(
        default=1.0, metadata={"help": "Weight of writing a valid confidence line after the answer, then stopping."}
    )
    answer_kl_weight: float = field(
        default=3.0, metadata={"help": "Weight of the KL divergence from the starting model on the answer's tokens."}
    )
    answer_loss_weight: float = field(
        default=0.0, metadata={"help": "Weight of the paper's cross-entropy on the answer, a mean over its tokens."}
    )
    preserve_answers: bool = field(
        default=False, metadata={"help": "Let the adapter act only from the confidence cue on (activated LoRA)."}
    )
    own_prompt: bool = field(
        default=False, metadata={"help": "Send each row's messages as they are, and rate the reply afterwards."}
    )
    min_train_steps: int = field(
        default=0, metadata={"help": "Add epochs until training has at least this many steps, unless max_steps is set."}
    )
    fit_calibrated: bool = field(
        default=True, metadata={"help": "After training, fit `calibrated` and save it as calibration.json."}
    )
    fast_paths: bool = field(
        default=True, metadata={"help": "Share the prompt's prefix and skip padding. False uses padded batches."}
    )
    frozen_cache_gb: float = field(
        default=4.0, metadata={"help": "Main memory, per process, for activations that the adapter can't change."}
    )
    rated_parts: str | None = field(
        default=None, metadata={"help": "sentences, for a verifier: it rates each sentence of another model's replies."}
    )

    def spec(self, prompt: Prompt | None = None) -> Spec:
        """How the adapter will be used, under that prompt or the default one."""
        prompt = prompt or (OwnPrompt if self.own_prompt else Prompt)(scale=self.confidence_scale)
        if prompt.scale != self.confidence_scale:
            raise ConfTunerError(
                f"The collator's prompt asks for the {prompt.scale} scale, but confidence_scale is "
                f"{self.confidence_scale}. Make them the same."
            )
        if prompt.is_own != self.own_prompt:
            raise ConfTunerError(
                "own_prompt=True goes with a collator whose prompt is an OwnPrompt, and only with that."
            )
        revision = (self.model_init_kwargs or {}).get("revision")
        return Spec(prompt, self.preserve_answers, not self.rated_parts, self.rated_parts, base_revision=revision)

    @property
    def shards_weights(self) -> bool:
        """Whether training runs under FSDP or ZeRO-3."""
        fsdp = self.fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true"
        return bool(fsdp or (self.deepspeed_plugin and self.deepspeed_plugin.zero_stage == 3))

    def __post_init__(self) -> None:
        get_scale(self.confidence_scale)
        for name in ("teacher_weight", "format_weight", "answer_kl_weight", "answer_loss_weight", "frozen_cache_gb"):
            if not getattr(self, name) >= 0:
                raise ConfTunerError(f"{name} is {getattr(self, name)}. It must be 0 or more.")
        for name, allowed in _UNSUPPORTED.items():
            if getattr(self, name) not in (*allowed, None):
                raise ConfTunerError(
                    f"{name} doesn't apply: ConfTuner has its own loss, rows and batches. Remove the setting."
                )
        self.pad_to_multiple_of = None  # TRL would turn "auto" into a number on some GPUs
        if self.rated_parts not in (None, "sentences"):
            raise ConfTunerError(
                f"rated_parts is {self.rated_parts!r}. Give sentences, or remove it: fields need no key."
            )
        if self.rated_parts:  # a verifier writes nothing, so it has no reply to keep and no line to learn
            if self.preserve_answers:
                raise ConfTunerError("A verifier's adapter acts over the reply. Remove preserve_answers.")
            self.own_prompt, self.format_weight, self.answer_kl_weight, self.answer_loss_weight = True, 0.0, 0.0, 0.0
        elif self.own_prompt:  # the replies are the base model's, so there is no answer to train on
            self.preserve_answers, self.answer_loss_weight = True, 0.0
        if self.preserve_answers:
            if self.answer_loss_weight:
                raise ConfTunerError("preserve_answers leaves the answer untrained. Set answer_loss_weight to 0.")
            # Only the few tokens from the cue on hold activations, so there is nothing to save by recomputing.
            self.activation_checkpointing = False

        if not torch.accelerator.is_available():
            # `use_cpu` would silently bypass DeepSpeed.
            self.use_cpu = not (self.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true")
            self.dataloader_pin_memory = False
        if self.bf16 is None:  # type: ignore[has-type]
            self.bf16 = not (self.fp16 or self.use_cpu) and torch.cuda.is_available() and is_torch_bf16_gpu_available()
        super().__post_init__()
        one_gpu_per_process(self)
        state = self.distributed_state
        if state.backend is None and state.distributed_type == "DEEPSPEED":
            # On a CPU, accelerate starts DeepSpeed's process group and then takes each process to be the only one.
            state.backend, state.local_process_index = "gloo", int(os.environ["LOCAL_RANK"])
            state.num_processes, state.process_index = torch.distributed.get_world_size(), torch.distributed.get_rank()
