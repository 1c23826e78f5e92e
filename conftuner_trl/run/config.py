"""The keys of a recipe that belong to neither the model nor the trainer."""

from dataclasses import dataclass

from conftuner_trl.data.entries import Entry
from conftuner_trl.data.mixtures import with_mixture
from conftuner_trl.data.selection import DataConfig
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.grading import RULE_NAMES
from conftuner_trl.models.roles import Roles
from conftuner_trl.options import option


@dataclass
class RunConfig(DataConfig, Roles):
    """The keys of a recipe that belong to neither the model nor the trainer."""

    grader: str | None = option(None, f"{', '.join(RULE_NAMES)}, judge or file.py:function.")
    system_prompt: str | None = option(None, "Sent as it is, with none of our examples. With `none`, nothing is.")
    examples: str | None = option(None, "Replaces the task's examples: question, answer, confidence, reasoning.")
    varied_prompt_share: float = option(0.0, "The share of training questions asked again, under other prompts.")
    answers_per_question: int = option(1, "Answers to each training question: the greedy one, and then samples.")
    task_prompts: bool = option(False, "Ask each named task under its own prompt, and not under the one that is saved.")
    chat_template_kwargs: str | None = option(None, "A mapping passed to the chat template.")
    max_new_tokens: int | None = option(None, "The longest reply: 512 tokens, or for gsm8k 1,024.")
    p_true: bool = option(False, "Also evaluate untrained P(True), which costs one more pass over the test rows.")
    lora_layer_share: float = option(1.0, "The share of layers, from the top, that get the adapter.")
    overwrite_output_dir: bool = option(False, "Replace the run that output_dir holds.")
    max_failed_share: float = option(0.2, "Stop before training if more replies than this failed or were cut short.")
    method: str = option("conftuner", "conftuner, or a baseline: ensemble, lacie or sayself.")
    adapter: str | None = option(None, "Evaluate this adapter instead of training one.")
    black_box: bool = option(False, "The tuned model rates the answerer's or the log's replies, and gives none.")
    hub_base_model: str | None = option(None, "For an upload, the Hub id of a base model loaded from a folder.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_train_samples", "max_eval_samples", "max_new_tokens", "answers_per_question"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise ConfTunerError(f"{name} is {getattr(self, name)}. It must be 1 or more.")
        for name in ("eval_share", "lora_layer_share"):
            if not 0 < getattr(self, name) <= 1:
                raise ConfTunerError(f"{name} is {getattr(self, name)}. It must be above 0 and at most 1.")
        train, unlabelled = with_mixture(self.train_data or [], self.unlabelled_data or [], self.max_train_samples)
        unlabelled = unlabelled + [given for given in train if Entry.of(given).preserve]
        train = [given for given in train if not Entry.of(given).preserve]
        self.train_data, self.unlabelled_data = train or None, unlabelled or None
        if not 0 <= self.varied_prompt_share <= 1:
            raise ConfTunerError(f"varied_prompt_share is {self.varied_prompt_share}. It must be from 0 to 1.")
