"""What `calibrated` knows of each sentence: its level, its words that the source lacks, and the NLI model's verdict."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from conftuner_trl.data.messages import ROLES
from conftuner_trl.evaluation.logistic import log_odds
from conftuner_trl.evaluation.overlap import OVERLAP_FEATURES, overlap_features, words_of
from conftuner_trl.evaluation.scores import Array
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.traffic.verifier import asides
from conftuner_trl.traffic.verifier.claims import admits_ignorance, claim_of, only_agrees, questions_in
from conftuner_trl.traffic.verifier.conflicts import CONFLICTS, conflicts
from conftuner_trl.traffic.verifier.entailment import Premises
from conftuner_trl.traffic.verifier.evidence import LEFT_OUT
from conftuner_trl.traffic.verifier.novelty import NOVELTY, novelty
from conftuner_trl.traffic.verifier.source import Source

# *Signs* are findings that hold on any log. Each adds this much to a sentence's log-odds, on top of what labels teach.
SIGNS = dict(zip((*CONFLICTS, "no claim", "copied", "contradiction"), (-3.5, -4.5, -3.5, 3.0, 3.0, -0.3), strict=True))
SENTENCE_FEATURES = ("level", *OVERLAP_FEATURES, *NOVELTY, *SIGNS, "entailment", "read whole")
_CLEARLY, _SUREST = 2.0, 6.0  # log-odds of entailment: enough to seek no aside, and the most that counts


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
        claims, kinds, judged[1:] = _checked(premises, claims)
        admits = [kind == "admission" or admits_ignorance(text) for kind, text in zip(kinds, texts[1:], strict=True)]
        # To say only that the source has no answer is to deny one that it has.
        if not any(claims) and any(admits) and premises.answer([premises.question, *questions_in(texts[0])]):
            is_error[1:] = admits
    claims.insert(0, "\n".join(claims))
    signs = np.array([_signs(source, *pair) for pair in zip(claims, is_error, strict=True)])
    # The NLI model overlooks a changed sign or unit, so it can't speak for a sentence with another number.
    judged[:, 1] = np.where(signs[:, 0] + is_error, judged[:, 1].clip(max=0), judged[:, 1])
    words = overlap_features(source.text, texts), novelty(source, claims)
    return np.column_stack([log_odds(means or [0.5] * len(texts)), *words, signs, judged]).tolist()


def _checked(premises: Premises, said: Sequence[str]) -> tuple[list[str], list[str], Array]:
    """Each sentence's claim without any aside, its kind, and its [sentences, 3] features from the NLI model."""
    claims = [premises.question.rstrip("?") if only_agrees(claim) else claim for claim in said]
    verdicts, kinds, shorter = premises.judge(claims), ["claim"] * len(said), [""] * len(said)
    is_bare_no = words_of(" ".join(said)) == ["no"]  # an aside before a claim, but alone it is the answer
    for i in (i for i, verdict in verdicts.items() if verdict.entailment < _CLEARLY and not only_agrees(said[i])):
        kinds[i] = "claim" if is_bare_no else asides.kind_of(claims[i].strip())
        if kinds[i] != "claim":
            claims[i] = ""
        elif premises.are_read_whole and (rest := asides.without_opening(claims[i])) != claims[i]:
            claims[i] = shorter[i] = rest
    found, times = np.zeros((len(said), 3)), 1 + premises.are_read_whole  # a verdict on the whole source counts twice
    for i, (entailment, _, contradiction) in (verdicts | premises.judge(shorter)).items():
        weighed = times * max(0, contradiction), times * np.clip(entailment, -_SUREST, _SUREST), premises.are_read_whole
        found[i] = weighed if claims[i] else 0
    return claims, kinds, found


def _signs(source: Source, claim: str, is_error: bool) -> list[float]:
    conflicting = [0.0, 0.0, 1.0] if is_error else conflicts(source, claim)
    return [*conflicting, float(not claim and not is_error), float(source.quotes(claim) and not any(conflicting))]


def columns(lines: Array | Sequence[Sequence[float]], names: Iterable[str]) -> Array:
    """The named columns of `sentence_features` lines, as a [lines, names] array."""
    return np.reshape(lines, (-1, len(SENTENCE_FEATURES)))[:, list(map(SENTENCE_FEATURES.index, names))]
