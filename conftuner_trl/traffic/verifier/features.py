"""What `calibrated` knows of each sentence: its level, its words that the source lacks, and the NLI model's verdict."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from conftuner_trl.data.messages import ROLES
from conftuner_trl.evaluation.logistic import log_odds
from conftuner_trl.evaluation.overlap import OVERLAP_FEATURES, overlap_features
from conftuner_trl.evaluation.scores import Array
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.traffic.verifier.claims import admits_ignorance, claim_of, only_agrees, questions_in
from conftuner_trl.traffic.verifier.conflicts import CONFLICTS, conflicts
from conftuner_trl.traffic.verifier.entailment import Judgement, Premises, is_pleasantry
from conftuner_trl.traffic.verifier.evidence import LEFT_OUT
from conftuner_trl.traffic.verifier.novelty import NOVELTY, novelty
from conftuner_trl.traffic.verifier.source import Source

# *Signs* are findings that hold on any log. Each moves a sentence's log-odds by this much, whatever the labels say.
SIGNS = dict(zip((*CONFLICTS, "no claim", "copied", "contradiction"), (-3.5, -4.5, -3.5, 3.0, 3.0, -0.3), strict=True))
SENTENCE_FEATURES = ("level", *OVERLAP_FEATURES, *NOVELTY, *SIGNS, "entailment", "read whole")
_SUREST = 6.0  # the log-odds beyond which the NLI model is no more often right


def text_of(tokens: Sequence[int], encoder: ChatEncoder) -> str:
    """The text of some of a row's tokens."""
    return encoder.decode(tokens).removeprefix(encoder.think_tag)


def source_of(row: LabelledRow, encoder: ChatEncoder) -> str:
    """The prompt's text. A special token is a line break, since it may be all that parts a role from its message."""
    runs = groupby(row.prompt_ids, encoder.special_tokens.__contains__)
    return "\n".join(text_of(list(run), encoder) for is_special, run in runs if not is_special)


def sentence_features(
    row: LabelledRow, means: Sequence[float] | None, encoder: ChatEncoder, with_nli: bool = True
) -> list[list[float]]:
    """`SENTENCE_FEATURES` for the whole reply and then for each sentence, from each one's mean level, if known.

    The NLI model judges only sentences. Its features are 0 for the whole reply, and throughout if not `with_nli`.
    """
    spans = [row.answer_ids, *(row.answer_ids[part.start : part.stop] for part in row.parts)]
    source, texts = Source(source_of(row, encoder)), [text_of(span, encoder) for span in spans]
    premises, claims = Premises(source.text) if with_nli else None, list(map(claim_of, texts[1:]))
    judged, is_error = np.zeros((len(texts), 3)), [False] * len(texts)
    if premises:
        # A mere "yes" claims what the user asked. If that is left out of the evidence, it conflicts with the source.
        remark = [line for line in source.text.splitlines() if line.strip() not in ("", *ROLES)][-1:]
        is_error[1:] = [only_agrees(claim) and LEFT_OUT in "".join(remark).split() for claim in claims]
        claims = [premises.question.rstrip("?") if only_agrees(claim) else claim for claim in claims]
        places = [i for i, claim in enumerate(claims) if claim]
        for i, verdict in zip(places, premises.judge([claims[i] for i in places]), strict=True):
            claims[i] = "" if is_pleasantry(claims[i], verdict) else claims[i]
            judged[1 + i] = _weighed(verdict, premises.are_read_whole) if claims[i] else 0
    # To say only that the source has no answer is to deny one that it has.
    if not any(claims) and admits_ignorance(texts[0]):
        is_answered = premises and premises.answer([premises.question, *questions_in(texts[0])])
        is_error = [bool(is_answered or source.answers_last_question()) and admits_ignorance(text) for text in texts]
    claims.insert(0, "\n".join(claims))
    signs = np.array([_signs(source, *pair) for pair in zip(claims, is_error, strict=True)])
    # The NLI model overlooks a changed sign or unit, so it can't speak for a sentence with another number.
    judged[:, 1] = np.where(signs[:, 0] + is_error, judged[:, 1].clip(max=0), judged[:, 1])
    words = overlap_features(source.text, texts), novelty(source, claims)
    return np.column_stack([log_odds(means or [0.5] * len(texts)), *words, signs, judged]).tolist()


def _signs(source: Source, claim: str, is_error: bool) -> list[float]:
    conflicting = [0.0, 0.0, 1.0] if is_error else conflicts(source, claim)
    return [*conflicting, float(not claim and not is_error), float(source.quotes(claim) and not any(conflicting))]


def _weighed(verdict: Judgement, is_read_whole: bool) -> tuple[float, float, bool]:
    """The NLI model's features. Its verdict counts twice if its premise was the whole source."""
    times = 1 + is_read_whole
    return times * max(0, verdict.contradiction), times * np.clip(verdict.entailment, -_SUREST, _SUREST), is_read_whole


def columns(lines: Array | Sequence[Sequence[float]], names: Iterable[str]) -> Array:
    """The named columns of `sentence_features` lines, as a [lines, names] array."""
    return np.reshape(lines, (-1, len(SENTENCE_FEATURES)))[:, list(map(SENTENCE_FEATURES.index, names))]
