"""Ask a tuned model questions, the way it was tuned to be asked."""

from dataclasses import dataclass
from pathlib import Path

from conftuner_trl.artifacts.metadata import read_metadata, source_of
from conftuner_trl.errors import ConfTunerError, check_fraction
from conftuner_trl.grading import read_response
from conftuner_trl.models.answering import answer, state_confidence
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.records import Record


@dataclass(frozen=True)
class Answer:
    """`answer` is None where the model `abstained`; `response` is its whole text either way."""

    answer: str | None
    confidence: float | None
    abstained: bool
    response: str


class ConfidentModel:
    """An adapter or an exported model, from a folder or a Hub id. It abstains below `threshold`, if one is given.

    `max_new_tokens` and `base_model`, the place of the adapter's base, are by default as in training.
    """

    def __init__(
        self,
        adapter: str | Path,
        threshold: float | None = None,
        max_new_tokens: int | None = None,
        base_model: str | None = None,
    ) -> None:
        check_fraction("threshold", threshold)
        if max_new_tokens is not None and max_new_tokens < 1:
            raise ConfTunerError(f"max_new_tokens is {max_new_tokens}. It must be 1 or more.")
        saved = read_metadata(str(adapter))
        source = source_of(str(adapter), saved, base_model)
        source.check_memory()
        self.threshold, self.max_new_tokens = threshold, max_new_tokens or saved["max_new_tokens"]
        self._black_box = saved["black_box"]
        self.prompt = Prompt.from_dict(saved["prompt"])
        encoder = ChatEncoder(source.tokenizer(), self.prompt.chat_template_kwargs)
        self._model = LocalModel(source, encoder, activated=saved["preserve_answers"])

    def ask(self, question: str, context: str | None = None, response: str | None = None) -> Answer:
        """If the model stops without a confidence, the cue is added. Given a `response`, it rates that instead."""
        if not question.strip():
            raise ConfTunerError("The question is empty.")
        if response is None and self._black_box:
            raise ConfTunerError("This adapter rates another model's replies. Give one as the response.")
        asked: Record = {"question": question.strip(), "context": context}
        if response is None:
            records = answer(self._model, self.prompt, [asked], self.max_new_tokens)
        else:
            records = [read_response(asked | {"response": response}, self.prompt.scale)]
        again = self._model.activated or response is not None
        (record,) = state_confidence(self._model, self.prompt, records, again=again)
        confidence = record["confidence"]
        abstained = self.threshold is not None and (confidence is None or confidence < self.threshold)
        return Answer(None if abstained else record["answer"], confidence, abstained, record["response"] or "")
