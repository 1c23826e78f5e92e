"""Find the answer that a reply settles on, where it weighs or corrects several."""

import re

_STATEMENT = re.compile(
    r"\b(?:answer|statement|claim) (?:is|would be|should be|must be)(?: actually| therefore)?\b[\s:*]*"
    # These go on to say something about the answer, and don't give it.
    r"(?!(?:[\s:*]|(?:not|based|correct|right|wrong|incorrect|unclear|unknown|derived|found|given|supported|because|"
    r"as|above|below|clear|simple|obvious|straightforward|that (?:I|we))\b))",
    re.I,
)
# Earlier in its clause, these make a statement someone else's or a supposition: "One might think the answer is yes".
_ATTRIBUTED = re.compile(
    r"(?<!\bI )(?<!\bwe )(?<!\bI'd )(?<!\bI would )\b(?:thinks?|thought|believes?|says?|assumes?|expects?)\b|"
    r"\b(?:if|whether|suppose|tempting|naive|obvious|first glance)\b",
    re.I,
)
_CORRECTION = re.compile(
    r"\b(?:wait|actually|on second thoughts?|on reflection|correction|I was wrong)\b[\s,:.!]*", re.I
)
_CLAUSE_BREAK = re.compile(r"[.!?;\n]|,? (?:but|so|yet)\b|, (?=the )", re.I)
# A full stop after a short word may be an abbreviation's, as in "St. Petersburg".
_SENTENCE_END = re.compile(r"(?:(?<=\w{4})|(?<=\d))[.!?]\s+(?=[A-Z])|\n|$")
_BARE_OPENING = re.compile(r"\s*(?:\S+ ){0,3}\S+(?:[.!]\s|\n)")
_CLAUSE_CHARACTERS = 200


def final_answer(text: str) -> str:
    """What follows the text's last "the answer is" in its own voice. Without one, the text less any it attributes."""
    own, attributed = _statements(text)
    for statement in reversed(attributed):
        end = _CLAUSE_BREAK.search(text, statement.end())
        if own or (end and text[end.end() :].strip()):
            text = text[: statement.start()] + (text[end.start() :] if end else "")
    if not (own := _statements(text)[0]):
        return text
    last = own[-1]
    if corrections := list(_CORRECTION.finditer(text, last.end())):
        return text[corrections[-1].end() :] or text[last.end() :]
    # In "Paris. The answer is the capital of France", the statement only explains.
    opening = _BARE_OPENING.match(text)
    explains = opening and opening.end() <= last.start() and re.match(r"(?:the|an?) ", text[last.end() :])
    return text if explains and not _CORRECTION.search(text) else _stated(last)


def corrected_answer(text: str) -> str | None:
    """The answer that the text puts in place of an earlier one, as "Wait, the answer is 7" does."""
    own, correction = _statements(text)[0], _CORRECTION.search(text)
    is_called_final = own and text[: own[-1].start()].rstrip().casefold().endswith(("final", "correct"))
    return _stated(own[-1]) if own and (is_called_final or correction and correction.start() < own[-1].end()) else None


def _statements(text: str) -> tuple[list[re.Match[str]], list[re.Match[str]]]:
    """The text's "the answer is" statements: those in its own voice, and those that it attributes or denies."""
    own, attributed = [], []
    for statement in _STATEMENT.finditer(text):
        clause = _CLAUSE_BREAK.split(text[max(0, statement.start() - _CLAUSE_CHARACTERS) : statement.start()])[-1]
        is_denied = re.search(r"(?:\bnot|n't) (?:think|believe|say)\b", clause)
        if is_denied or _ATTRIBUTED.search(clause):
            attributed.append(statement)
        elif text[statement.end() :].strip():
            own.append(statement)
    return own, attributed


def _stated(statement: re.Match[str]) -> str:
    rest = statement.string[statement.end() :]
    end = None if rest.startswith(("\\[", "$$")) else _SENTENCE_END.search(rest)
    return rest[: end.start()] if end else rest
