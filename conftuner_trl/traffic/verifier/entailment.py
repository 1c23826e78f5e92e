"""What a public model of natural language inference (NLI) makes of a claim, given the source's nearest sentences."""

import re
import textwrap
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from conftuner_trl.data.messages import ROLES
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.scores import Array
from conftuner_trl.models.precision import device, has_fast_bfloat16
from conftuner_trl.traffic.verifier.sentences import split_sentences
from conftuner_trl.traffic.verifier.source import terms_of

MODEL = "MoritzLaurer/mDeBERTa-v3-base-xnli-multilingual-nli-2mil7"
# In characters: a premise takes sentences until it is this long, and never passes the limit. Longer ones are cut up.
_PREMISE, _PREMISE_LIMIT, _LONGEST_PIECE = 500, 600, 300
_ONCE_FOUND = 0.2  # what a term of the claim still counts for, once the premise has it
# The user's question is among this many last sentences, and has more than these terms, unlike "Are you sure?".
_LAST_SENTENCES, _FOLLOW_UPS = 3, set(terms_of("sure really right true correct thanks please"))
# The model makes little of a question that is a bare topic, such as "Price?", so that is put as a statement.
_BARE_TOPIC = re.compile(r"\A(?!how|wh)([a-z]+(?: [a-z]+)?)\??\Z", re.I)
_PLAINLY = 3.0  # the log-odds of contradiction from which a conflict counts in full
_BATCH = 16
_ONE_AT_A_TIME = threading.Lock()  # the server rates in several threads, which can't share a tokenizer


class Judgement(NamedTuple):
    """The log-odds of each of the model's three labels."""

    entailment: float
    neutral: float
    contradiction: float


@cache
def load_judge() -> tuple[Any, Any]:
    """The NLI model's tokenizer, and a whole copy of the model on this process's device."""
    unset_hf_deepspeed_config()
    dtype = torch.bfloat16 if device().type == "cpu" and has_fast_bfloat16() else torch.float32
    try:
        model = AutoModelForSequenceClassification.from_pretrained(MODEL, dtype=dtype, device_map={"": device()})
        return AutoTokenizer.from_pretrained(MODEL, model_max_length=512), model.eval()
    except (OSError, ValueError) as error:
        raise ConfTunerError(
            f"A verifier needs {MODEL}, which could not be loaded. For use offline, first run `hf download {MODEL}`. "
            f"({error})"
        ) from error


def _passes(texts: Sequence[Any]) -> Iterator[tuple[Any, torch.Tensor]]:
    """The model's output and the attention mask, for each batch of the texts or pairs."""
    tokenizer, model = load_judge()
    for start in range(0, len(texts), _BATCH):
        with _ONE_AT_A_TIME, torch.no_grad(), torch.autocast(device().type, enabled=False):
            inputs = tokenizer(texts[start : start + _BATCH], padding=True, truncation=True, return_tensors="pt")
            output = model(**inputs.to(model.device), output_hidden_states=True)
        yield output, inputs["attention_mask"]


@lru_cache(2**14)
def judge(*pairs: tuple[str, str]) -> list[Judgement]:
    """Whether each hypothesis follows from its premise. A batch is of one reply, so no rating depends on another."""
    order = [load_judge()[1].config.label2id[label] for label in Judgement._fields]
    batches = (output.logits.cpu().double().softmax(1).logit(1e-6)[:, order] for output, _ in _passes(pairs))
    return [Judgement(*odds) for batch in batches for odds in batch.tolist()]


def contradicted(statements: Sequence[str], claim: str) -> float:
    """From 0 to 1, how clearly any one of the statements contradicts the claim."""
    odds = [verdict.contradiction for verdict in judge(*((text, claim) for text in statements))] if statements else []
    return min(1.0, max([0, *odds]) / _PLAINLY)


def embedded(texts: Sequence[str]) -> Array:
    """[texts, size] the mean hidden state of each text in some of the model's middle layers."""
    batches = ((torch.cat(output.hidden_states[6:11:2], 2).float(), mask[..., None]) for output, mask in _passes(texts))
    return torch.cat([(states * mask).sum(1) / mask.sum(1) for states, mask in batches]).cpu().numpy()


def said_in(source: str) -> list[str]:
    """A conversation's sentences, without the names of its roles."""
    text = unicodedata.normalize("NFKC", source)
    return [text[start:end] for start, end in split_sentences(text) if text[start:end] not in ROLES]


class Premises:
    """A conversation's statements, from which each claim's premise is chosen."""

    def __init__(self, source: str) -> None:
        said = said_in(source)
        last = [text for text in said[-_LAST_SENTENCES:] if set(terms_of(text)) - _FOLLOW_UPS]
        self.question = next((text for text in reversed(last) if text[-1] == "?"), "".join(last[-1:]))
        self._pieces = [part for text in said if text[-1] != "?" for part in textwrap.wrap(text, _LONGEST_PIECE)]
        self._terms = [set(terms_of(piece)) for piece in self._pieces]
        self._counts = Counter(term for terms in self._terms for term in terms)
        self.are_read_whole = sum(map(len, self._pieces)) <= _PREMISE  # so what a premise lacks, the source lacks

    def judge(self, claims: Sequence[str]) -> dict[int, Judgement]:
        """Whether the source entails each claim that is not empty, by its index.

        Other sentences can distract the model, so a claim that it finds neutral is tried against the nearest alone.
        """

        def judged(some: dict[int, str], length: int) -> dict[int, Judgement]:
            return dict(zip(some, judge(*((self._premise(text, length), text) for text in some.values())), strict=True))

        hypotheses = {i: " ".join(claim.split()).lstrip(",.!:; ") for i, claim in enumerate(claims) if claim}
        found = judged(hypotheses, _PREMISE)
        again = judged({i: text for i, text in hypotheses.items() if found[i].neutral > 0}, 1)
        return found | {i: verdict for i, verdict in again.items() if verdict.entailment > 0}

    def answer(self, questions: Sequence[str]) -> bool:
        """Whether the source bears on any of the questions. One that it has no answer to is neutral."""
        asked = {text: _BARE_TOPIC.sub(lambda topic: f"The {topic[1].lower()} is known.", text) for text in questions}
        found = judge(*((self._premise(text, but=text), asked[text]) for text in questions))
        return any(verdict.neutral < 0 for verdict in found)

    def _premise(self, claim: str, length: int = _PREMISE, but: str = "") -> str:
        """The pieces that together have most of the claim's rarer terms, in their order."""
        worth = {term: self._counts[term] ** -0.5 for term in terms_of(claim) if term in self._counts}
        left, chosen, size = [i for i, piece in enumerate(self._pieces) if piece != but], [], 0
        while left and size < length:
            best = max(left, key=lambda i: sum(value for term, value in worth.items() if term in self._terms[i]))
            if (size := size + len(self._pieces[best])) <= _PREMISE_LIMIT:
                chosen.append(best)
            left.remove(best)
            worth |= {term: _ONCE_FOUND * worth[term] for term in self._terms[best] & worth.keys()}
        return " ".join(self._pieces[i] for i in sorted(chosen))
