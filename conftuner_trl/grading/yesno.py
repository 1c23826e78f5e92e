"""The `yesno` grader."""

import re
from collections.abc import Sequence

from conftuner_trl.grading.words import fold

_YES_NO = {"yes": True, "true": True, "no": False, "false": False}
_CLAUSE_STARTS = r"(?:it|he|she|they|we|you|i|the|a|an|there|that|this|not|because|since|as)\b"


def is_yes_or_no(text: str) -> bool:
    """Whether the text is yes, no, true or false and nothing else."""
    return text.strip(" .").casefold() in _YES_NO


def read_yes_no(text: str) -> bool | None:
    """The yes or no that the text gives, or None if it gives neither or both."""
    text = fold(text).strip(" \n*_`\"'")
    if re.search(r"\b(?:yes|no|true|false) ?(?:or|and|/) ?(?:yes|no|true|false)\b", text):
        return None
    # "No" also opens a phrase, as in "No other planet", so it counts only before a pause or a new clause.
    opens = rf"(yes|true|false|no(?![- ](?!{_CLAUSE_STARTS})\w))\b"
    if first := re.match(opens, text):
        return _YES_NO[first[1]]
    closing = re.findall(r"(\bnot |n't )?\b(yes|true|false|no)\b(?=[*_\"']*\s*(?:[.,;!]|$))", text)
    verdicts = {_YES_NO[word] != bool(denied) for denied, word in closing}
    return verdicts.pop() if len(verdicts) == 1 else None


def yesno(answer: str, references: Sequence[str]) -> bool:
    """Whether the answer gives the reference's yes or no."""
    verdict = read_yes_no(answer)
    return verdict is not None and any(verdict == read_yes_no(reference) for reference in references)
