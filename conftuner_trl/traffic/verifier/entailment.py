"""What a public model of natural language inference (NLI) makes of a claim, given the source's nearest sentences."""

import textwrap
import threading
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from conftuner_trl.data.messages import ROLES
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.evaluation.overlap import words_of
from conftuner_trl.models.precision import device, has_fast_bfloat16
from conftuner_trl.traffic.verifier.sentences import split_sentences
from conftuner_trl.traffic.verifier.source import terms_of

MODEL = "MoritzLaurer/mDeBERTa-v3-base-xnli-multilingual-nli-2mil7"
# In characters: a premise takes sentences until it is this long, and never passes the limit. Longer ones are cut up.
_PREMISE, _PREMISE_LIMIT, _LONGEST_PIECE = 500, 600, 300
# What a term of the claim still counts for, once the premise has it.
_ONCE_FOUND = 0.2
_FRIENDLY, _MOST_PLEASANTRY_WORDS = "The speaker is being friendly.", 4
# The user's question is among this many last sentences, and has more than these terms, unlike "Are you sure?".
_LAST_SENTENCES, _FOLLOW_UPS = 3, set(terms_of("sure really right true correct thanks please"))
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


@lru_cache(2**13)
def judge(*pairs: tuple[str, str]) -> list[Judgement]:
    """Whether each hypothesis follows from its premise. A batch is of one reply, so no rating depends on another."""
    tokenizer, model = load_judge()
    order, found = [model.config.label2id[label] for label in Judgement._fields], []
    for start in range(0, len(pairs), _BATCH):
        with _ONE_AT_A_TIME, torch.no_grad(), torch.autocast(device().type, enabled=False):
            inputs = tokenizer(pairs[start : start + _BATCH], padding=True, truncation=True, return_tensors="pt")
            found += model(**inputs.to(model.device)).logits.cpu().double().softmax(1).logit(1e-6)[:, order].tolist()
    return [Judgement(*odds) for odds in found]


def is_pleasantry(claim: str, verdict: Judgement) -> bool:
    """Whether it is a short and friendly exclamation that the source says nothing of, such as "Drive safely!"."""
    is_short = len(words_of(claim)) <= _MOST_PLEASANTRY_WORDS and not any(map(str.isdigit, claim))
    could_be = is_short and claim.endswith(("!", "！")) and verdict.neutral > 0
    return could_be and judge((claim, _FRIENDLY))[0].entailment > 0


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

    def judge(self, claims: Sequence[str]) -> list[Judgement]:
        """Whether the source entails each claim.

        Other sentences can distract the model, so a claim that it finds neutral is tried against the nearest alone.
        """
        hypotheses = [" ".join(claim.split()).lstrip(",.!:; ") for claim in claims]
        found = judge(*((self._premise(hypothesis), hypothesis) for hypothesis in hypotheses))
        neutral = [i for i, verdict in enumerate(found) if verdict.neutral > 0]
        again = judge(*((self._premise(hypotheses[i], 1), hypotheses[i]) for i in neutral))
        entailed = {i: verdict for i, verdict in zip(neutral, again, strict=True) if verdict.entailment > 0}
        return [entailed.get(i, verdict) for i, verdict in enumerate(found)]

    def answer(self, questions: Sequence[str]) -> bool:
        """Whether the source bears on any of the questions. One that it has no answer to is neutral."""
        found = judge(*((self._premise(question, but=question), question) for question in questions))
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
