"""Ask a tuned model questions, the way it was tuned to be asked."""

from dataclasses import dataclass
from pathlib import Path

from .adapter import read_adapter_file
from .encoding import ChatEncoder
from .errors import ConfTunerError
from .generation.answering import answer, state_confidence
from .generation.local import LocalModel
from .models import ModelSource
from .prompts import Prompt

# Only these are taken from the saved file, which may come from anyone.
_LOADING = ("model_revision", "load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")


@dataclass(frozen=True)
class Answer:
    """`answer` is None where the model `abstained`; `response` is its whole text either way."""

    answer: str | None
    confidence: float | None
    abstained: bool
    response: str


class ConfidentModel:
    """An adapter from a folder or a Hub id, on its base model. It abstains below `threshold`, if one is given."""

    def __init__(self, adapter: str | Path, threshold: float | None = None, max_new_tokens: int = 512) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise ConfTunerError(f"threshold is {threshold:g}. Give a fraction between 0 and 1, such as 0.8 for 80%.")
        if max_new_tokens < 1:
            raise ConfTunerError(f"max_new_tokens is {max_new_tokens}. It must be 1 or more.")
        saved = read_adapter_file(str(adapter))
        base = saved["base_model"]
        source = ModelSource(base["model_name_or_path"], adapter=str(adapter), **{key: base[key] for key in _LOADING})
        source.check_memory()
        self.threshold, self.max_new_tokens = threshold, max_new_tokens
        self.prompt = Prompt.from_dict(saved["prompt"])
        encoder = ChatEncoder(source.tokenizer(), self.prompt.chat_template_kwargs)
        self._model = LocalModel(source, encoder, from_cue=saved["preserve_answers"])

    def ask(self, question: str, context: str | None = None) -> Answer:
        """If the model stops without a confidence, the cue is added and it finishes."""
        if not question.strip():
            raise ConfTunerError("The question is empty.")
        records = answer(
            self._model, self.prompt, [{"question": question.strip(), "context": context}], self.max_new_tokens
        )
        (record,) = state_confidence(self._model, self.prompt, records, again=self._model.from_cue)
        confidence = record["confidence"]
        abstained = self.threshold is not None and (confidence is None or confidence < self.threshold)
        return Answer(None if abstained else record["answer"], confidence, abstained, record["response"])
