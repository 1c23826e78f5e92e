"""Plain conflicts between a sentence and the source's sentence that is most like it.

Counting new words misses these, since one word decides, and so does a linear probe on a small model.
"""

import re
from collections.abc import Callable, Iterable

from conftuner_trl.traffic.verifier.numbers import lacking, numbers_in
from conftuner_trl.traffic.verifier.source import Source, names_in, stems_of, terms_of

CONFLICTS = ("other number", "other name", "other polarity")
# It is no denial of a fact to say that the source doesn't give it, or to open with "No,".
_NEGATION = re.compile(
    r"(?:\b(?:not|no(?![,.!:;])|never|cannot|none|neither|nor)|n['’]t)\b"
    r"(?! (?:\w+ly )?(?:only|just|say|state|mention|specif|know|find|tell|sure|inform|answer"
    r"|provided in|provide (?:\w+ ){0,2}(?:inform|detail|answer)))",
    re.I,
)
# What these govern agrees with a negation. They are too vague to contradict its absence.
_WITHOUT = re.compile(r"\b(?:without|avoid\w*|rather than|instead of|except|den(?:y|ie[sd])|lacks?)\b[^,;.]*", re.I)
_RULED_OUT = re.compile(r"\b(?:closed|prohibited|forbidden|banned|false)\b", re.I)
# A pair of sentences with none of these is in another language, where "no" may mean anything.
_ENGLISH = re.compile(r"\b(?:the|is|are|were|and|of|to|we|you|with|has|have|for|it|not|never|cannot)\b|n['’]t", re.I)
_CLAUSE = re.compile(r"[^,;.]{1,80}")
# The share of a sentence that its match must have for a conflict in polarity, and for one of names.
_POLARITY_MATCH, _NAME_MATCH = 0.6, 0.3


def conflicts(source: Source, claim: str) -> list[float]:
    """How far the claim conflicts with the source, from 0 to 1 for each of `CONFLICTS`. Polarity needs English."""
    stems = stems_of(_NEGATION.sub("", claim))
    match, share = source.match(stems)
    # One is put in another's place: the claim has a new one, and lacks one of its match's.
    number = source.new_numbers(claim) and lacking(numbers_in(match), numbers_in(claim))
    name = source.new_names(claim) and names_in(f"_ {match}") - stems and share >= _NAME_MATCH
    polarity = share >= _POLARITY_MATCH and _differs_in_polarity(claim, match)
    # Writers often add a name that is right, so one counts only as far as the rest of the claim follows its match.
    return [float(bool(number)), share * bool(name), float(polarity)]


def _differs_in_polarity(claim: str, match: str) -> bool:
    """Whether just one of the two has a negation, and the other has what that denies."""
    if not _ENGLISH.search(f"{claim} {match}"):
        return False
    # A source's negation often belongs to a clause that the claim leaves out, so more must agree there.
    return _denies(claim, match, any) or _denies(match, claim, all)


def _denies(text: str, other: str, enough: Callable[[Iterable[bool]], bool]) -> bool:
    if _NEGATION.search(other):
        return False
    affirmed = _CLAUSE.findall(_WITHOUT.sub("", other))
    stems = stems_of(" ".join(part for part in affirmed if _RULED_OUT.search(text) or not _RULED_OUT.search(part)))
    clauses = (_CLAUSE.match(text, found.end()) for found in _NEGATION.finditer(text))
    denied = (terms_of(clause[0])[:2] for clause in clauses if clause)
    return any(terms and enough(term in stems for term in terms) for terms in denied)
