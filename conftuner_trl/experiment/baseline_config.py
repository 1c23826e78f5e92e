"""The baselines' keys. Their recipes set the published sizes."""

from dataclasses import dataclass, fields

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.chat import Sampling
from conftuner_trl.options import option


@dataclass
class BaselineConfig:
    """The keys that only Ensemble, LACIE or SaySelf read."""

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
        for key in fields(self):
            value = getattr(self, key.name)
            least = {"sampling_top_k": -1, "num_samples": 1, "rl_generations": 1}.get(key.name, 0)
            if isinstance(value, int | float) and not value > least:
                raise ConfTunerError(f"{key.name} is {value}. It must be above {least}.")

    def sampling(self, seed: int) -> Sampling:
        """How the baseline samples replies."""
        return Sampling(self.num_samples, self.sampling_temperature, self.sampling_top_k, seed)
