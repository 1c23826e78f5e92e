"""The keys of a recipe that only this wing reads. The baselines' recipes set the published sizes."""

from dataclasses import dataclass, fields

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.grading.judge import Judge
from conftuner_trl.models.chat import Sampling
from conftuner_trl.options import option
from conftuner_trl.paper.implicit import ProseEvaluator, ProsePrompt
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.run.config import RunConfig
from conftuner_trl.run.evaluator import Evaluator
from conftuner_trl.trainer.config import ConfTunerConfig


@dataclass
class PaperConfig:
    """The keys of the baselines, of self-correction and of implicit confidence."""

    implicit_confidence: bool = option(False, "For `evaluate`: ask for confidence in prose, which the judge rates.")
    self_correction: str = option("vote", "What `self-correct` does with a doubtful answer: vote, or revise.")
    max_answers: int = option(5, "The most answers in one question's vote, with the first.")
    num_samples: int = option(3, "Replies sampled for each question.")
    sampling_temperature: float = option(1.0, "The temperature of those samples.")
    sampling_top_k: int = option(0, "Sample among this many likeliest tokens; 0 for all.")
    sample_max_new_tokens: int | None = option(None, "The longest sample for training. By default, the task's limit.")
    listener_model: str | None = option(None, "LACIE: the local model that listens. By default, the base model.")
    max_pairs: int = option(3, "LACIE: the most preference pairs for one question.")
    dpo_beta: float = option(0.1, "LACIE: DPO's beta.")
    embedding_model: str = option("sentence-transformers/all-MiniLM-L6-v2", "SaySelf: embeds the chains.")
    cluster_threshold: float = option(0.9, "SaySelf: the cosine similarity at which a chain joins a cluster.")
    rl_questions: int = option(3000, "SaySelf: the most questions in the RL stage.")
    rl_learning_rate: float = option(1e-5, "SaySelf: the RL stage's learning rate.")
    rl_generations: int = option(4, "SaySelf: confidences sampled for each reply.")
    rl_batch_questions: int = option(2, "SaySelf: questions in each process's RL step.")

    def __post_init__(self) -> None:
        if self.self_correction not in ("vote", "revise"):
            raise ConfTunerError(f"self_correction is {self.self_correction!r}. Give vote or revise.")
        for key in fields(self):
            value = getattr(self, key.name)
            least = {"sampling_top_k": -1, "num_samples": 1, "rl_generations": 1}.get(key.name, 0)
            if type(value) in (int, float) and not value > least:
                raise ConfTunerError(f"{key.name} is {value}. It must be above {least}.")

    def check(self, run: RunConfig, training: ConfTunerConfig) -> None:
        """Refuse the core's keys that can't go with these, or with a baseline."""
        if self.implicit_confidence and (not run.adapter or run.black_box):
            raise ConfTunerError(
                "implicit_confidence is for `conftuner evaluate`, on a model that gives its own answers."
            )
        if self.implicit_confidence and training.preserve_answers:
            raise ConfTunerError("preserve_answers acts only after the cue, so it rules out confidence in prose.")
        for key in ("black_box", "own_prompt", "preserve_answers", "unlabelled_data"):
            if run.method != "conftuner" and (getattr(run, key, None) or getattr(training, key, None)):
                raise ConfTunerError(f"{key} doesn't apply to {run.method}. Remove it.")

    def prompt(self, usual: Prompt) -> Prompt:
        """The `usual` prompt, or for implicit confidence one that asks for prose."""
        return ProsePrompt.like(usual) if self.implicit_confidence else usual

    def evaluator(self, usual: Evaluator, run: RunConfig) -> Evaluator:
        """The `usual` evaluator, or for implicit confidence one that has the judge rate the prose."""
        return ProseEvaluator(usual.base, usual.answerer, Judge(run)) if self.implicit_confidence else usual

    def sampling(self, seed: int) -> Sampling:
        """How the baseline samples replies."""
        return Sampling(self.num_samples, self.sampling_temperature, self.sampling_top_k, seed)
