"""What the NLI model is asked about each sentence of a reply, and what it finds."""

from collections.abc import Sequence
from typing import NamedTuple

from conftuner_trl.data.messages import ROLES
from conftuner_trl.traffic.verifier import asides
from conftuner_trl.traffic.verifier.claims import admits_ignorance, claim_of, only_agrees, questions_in
from conftuner_trl.traffic.verifier.entailment import Premises, contradicted
from conftuner_trl.traffic.verifier.evidence import LEFT_OUT
from conftuner_trl.traffic.verifier.fields import named_in
from conftuner_trl.traffic.verifier.source import Source

CLEARLY = 2.0  # with these log-odds of entailment, a sentence is no aside, and has no conflict but of a number


class Claim(NamedTuple):
    """What a sentence claims, the NLI model's log-odds on it, and from 0 to 1 any conflict that this model shows."""

    text: str
    entailment: float = 0.0
    contradiction: float = 0.0
    conflict: float = 0.0
    is_read_whole: bool = False


def judged_claims(source: Source, flags: dict[str, str], texts: Sequence[str]) -> list[Claim]:
    """The claim of each sentence. `texts` has the whole reply's text first, and `flags` is as `flags_in` gives it."""
    premises, said = Premises(source.text), [source.on_its_clock(claim_of(text)) for text in texts[1:]]
    agrees = list(map(only_agrees, said))
    claims = [premises.question.rstrip("?") if agrees[i] else claim for i, claim in enumerate(said)]
    verdicts, shorter = premises.judge(claims), [""] * len(said)
    doubted = (i for i, verdict in verdicts.items() if verdict.entailment < CLEARLY and not agrees[i])
    kinds = {i: asides.kind_of(claims[i].strip()) for i in doubted}
    admits = [kinds.get(i) == "admission" or admits_ignorance(text) for i, text in enumerate(texts[1:])]
    # An aside is a question back, or stands beside an answer. Otherwise, like a bare "No.", it is checked as it is.
    has_answer = any(admits) or any(kinds.get(i) != "aside" or "?" in claims[i].replace("？", "?") for i in verdicts)
    for i, kind in kinds.items() if has_answer else ():
        if kind != "claim":
            claims[i] = ""
        elif premises.are_read_whole and (rest := asides.without_opening(claims[i])) != claims[i]:
            claims[i] = shorter[i] = rest
    # To say only that the source has no answer is to deny one that it has.
    if not any(claims) and any(admits) and premises.answer([premises.question, *questions_in(texts[0])]):
        return [Claim("", conflict=denies) for denies in admits]
    # A mere "yes" claims what the user asked. If that is left out of the evidence, it conflicts with the source.
    remark = [line for line in source.text.splitlines() if line.strip() not in ("", *ROLES)][-1:]
    is_guess, found = LEFT_OUT in "".join(remark).split(), [Claim("")] * len(said)
    for i, (entailment, _, contradiction) in (verdicts | premises.judge(shorter)).items():
        if claim := claims[i]:
            denied = contradicted(named_in(claim, flags) if entailment < CLEARLY else [], claim)
            conflict = max(denied, is_guess and agrees[i])
            found[i] = Claim(claim, entailment, contradiction, conflict, premises.are_read_whole)
    return found
