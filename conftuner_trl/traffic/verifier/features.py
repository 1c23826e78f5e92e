"""What `calibrated` knows of each sentence: its level, its words that the source lacks, and the NLI model's verdict."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np
from scipy.special import expit

from conftuner_trl.evaluation.logistic import log_odds
from conftuner_trl.evaluation.overlap import OVERLAP_FEATURES, overlap_features
from conftuner_trl.evaluation.scores import Array
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.traffic.verifier.claims import claim_of
from conftuner_trl.traffic.verifier.conflicts import CONFLICTS, conflicts
from conftuner_trl.traffic.verifier.fields import flags_in, in_words
from conftuner_trl.traffic.verifier.judging import CLEARLY, Claim, judged_claims
from conftuner_trl.traffic.verifier.novelty import NOVELTY, novelty
from conftuner_trl.traffic.verifier.source import Source

# *Signs* are findings that hold on any log. Each adds this much to a sentence's log-odds, on top of what labels teach.
SIGNS = dict(zip((*CONFLICTS, "no claim", "copied", "contradiction"), (-3.5, -4.5, -3.5, 3.0, 3.0, -0.3), strict=True))
SENTENCE_FEATURES = ("level", *OVERLAP_FEATURES, *NOVELTY, *SIGNS, "entailment", "doubt")
_SUREST = 6.0  # the most log-odds of entailment that count. They count twice if the premise was the whole source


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
    prompt, texts = source_of(row, encoder), [text_of(span, encoder) for span in spans]
    if with_nli:
        source = Source(in_words(prompt))
        claims = judged_claims(source, flags_in(prompt), texts)
    else:
        source, claims = Source(prompt), [Claim(claim_of(text)) for text in texts[1:]]
    claims.insert(0, Claim("\n".join(claim.text for claim in claims)))
    words = overlap_features(prompt, texts), novelty(source, [claim.text for claim in claims])
    findings = [_findings(source, claim) for claim in claims]
    return np.column_stack([log_odds(means or [0.5] * len(texts)), *words, findings]).tolist()


def _findings(source: Source, claim: Claim) -> list[float]:
    """The features from `SIGNS` on. `doubt` is the chance of no entailment, if the premise was the whole source."""
    number, name, polarity = conflicts(source, claim.text)
    entailment, contradiction = np.clip(claim.entailment, -_SUREST, _SUREST), max(0, claim.contradiction)
    doubt, times = (expit(-entailment), 2) if claim.is_read_whole else (0, 1)
    if number or claim.conflict:  # the NLI model overlooks a changed sign or unit
        entailment = min(0, entailment)
    elif entailment > CLEARLY:
        name = polarity = 0
    found = [number, name, max(polarity, claim.conflict)]
    is_copied = source.quotes(claim.text) and not any(found)
    return [*found, not claim.text and not claim.conflict, is_copied, times * contradiction, times * entailment, doubt]


def columns(lines: Array | Sequence[Sequence[float]], names: Iterable[str]) -> Array:
    """The named columns of `sentence_features` lines, as a [lines, names] array."""
    return np.reshape(lines, (-1, len(SENTENCE_FEATURES)))[:, list(map(SENTENCE_FEATURES.index, names))]
