"""Every use of a private name of TRL or transformers. Check this file first when their pinned versions move."""

from functools import partial
from typing import Any

from torch import Tensor

from conftuner_trl.errors import ConfTunerError


def attention_implementation(config: Any) -> str:
    """The name of the attention function that a model with this config calls."""
    return config._attn_implementation


def takes_custom_attention(model: Any) -> bool:
    """Whether the model hands extra arguments on to a registered attention function."""
    return model._supports_attention_backend


def one_gpu_per_process(args: Any) -> None:
    """Keep a lone process from spreading over all visible GPUs with DataParallel, which TRL refuses."""
    args._n_gpu = min(args.n_gpu, 1)


def _means(terms: dict[str, list[Any]]) -> dict[str, float]:
    return {name: float(sum(values) / len(values)) for name, values in terms.items()}


class CheckpointHook:
    """Goes before a trainer in a class's bases, and hands the saving of each checkpoint to `write_checkpoint`."""

    def _save_checkpoint(self: Any, *arguments: Any) -> None:
        self.write_checkpoint(partial(super()._save_checkpoint, *arguments))  # type: ignore[misc]

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        try:
            super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        except ValueError as error:
            raise ConfTunerError(
                f"The optimizer in {checkpoint} doesn't fit the weights that this run trains. Move the checkpoints "
                f"away to train from the start. ({error})"
            ) from error


class SFTTrainerHooks:
    """Goes before `SFTTrainer` in a class's bases, and turns the private methods that ConfTuner needs into public ones.

    The class provides `encoded_columns`, `encode_dataset`, `complete_state_dict`, `save_metadata` and
    `push_checkpoint`.
    """

    _tag_names = ["trl", "conftuner"]
    _name = "ConfTuner"
    _paper = {
        "title": "ConfTuner: Training Large Language Models to Express Their Confidence Verbally",
        "id": "2508.18847",
    }

    def log_term(self: Any, name: str, value: Tensor) -> None:
        """Add a value to those that TRL averages into its next log entry. It stays on its device until then."""
        self._metrics["train" if self.model.training else "eval"][name].append(value)

    def log(self: Any, *args: Any, **kwargs: Any) -> None:
        """Write a log entry, with the means of the terms since the last."""
        terms = self._metrics["train" if self.model.training else "eval"]
        terms |= {name: [mean] for name, mean in _means(terms).items()}
        super().log(*args, **kwargs)  # type: ignore[misc]

    def take_evaluated_terms(self: Any) -> dict[str, float]:
        """The means of what `log_term` was given in an evaluation. TRL would log every set's under the same names."""
        means = _means(self._metrics["eval"])
        self._metrics["eval"].clear()
        return means

    def to_device(self: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        """A batch, with its tensors where the model is."""
        return self._prepare_inputs(inputs)

    def save_without_pushing(self: Any) -> None:
        """`save_model`, which would otherwise upload under `push_to_hub`."""
        self.save_model(_internal_call=True)

    def _prepare_dataset(self: Any, dataset: Any, *_: Any) -> Any:
        return self.encode_dataset(dataset)

    def _set_signature_columns_if_needed(self: Any) -> None:
        self._signature_columns = list(self.encoded_columns)

    def _save(self: Any, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict and self.complete_state_dict(state_dict))  # type: ignore[misc]
        if self.args.should_save:  # every process is called, and only one has written the weights
            self.save_metadata(output_dir or self.args.output_dir)

    def _push_from_checkpoint(self: Any, checkpoint_folder: str) -> None:
        self.push_checkpoint(checkpoint_folder)


class TakesTokenizedDataset:
    """Goes before `DPOTrainer`, whose rendering of finished turns would not give the tokens that generation saw."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


class TakesTokenizedPrompts:
    """Goes before `RLOOTrainer`. A prompt is token ids joined by spaces, so that it can end inside a reply."""

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [list(map(int, prompt.split())) for prompt in prompts], None, {}
