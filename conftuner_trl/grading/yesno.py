"""Find the yes or no that a reply gives."""

import re

from conftuner_trl.grading.candidates import Candidates, boxed, declines, sentences
from conftuner_trl.grading.words import fold
from conftuner_trl.prompting.final_answer import final_answer

_YES_NO = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
_CLAUSE_STARTS = r"(?:it|he|she|they|we|you|i|the|a|an|there|that|this|not|because|since|as)\b"
_BOTH = re.compile(r"\b(?:yes|no|true|false) ?(?:or|and|/) ?(?:yes|no|true|false)\b", re.I)


def is_yes_or_no(text: str) -> bool:
    """Whether the text is yes, no, true or false and nothing else."""
    return text.strip(" .").casefold() in _YES_NO


def read_yes_no(text: str) -> str | None:
    """The `yes` or `no` that the text opens with, or that closes a clause of it. None for neither or both."""
    text = re.sub(r"(?<=\w )no\. (?=\d)", "", fold(text)).strip(" \n*_`\"'")  # "No. 1" is a number
    # These also open phrases, as in "No other planet", so they count only before a pause or a new clause.
    first = re.match(rf"(yes|(?:no|true|false)(?![- ](?!{_CLAUSE_STARTS})\w))\b", text)
    if first and not _BOTH.match(text):
        return _YES_NO[first[1]]
    closing = re.findall(r"(\bnot |n't )?\b(yes|true|false|no)\b(?=[*_\"'}]*\s*(?:[.,;!]|$))", _BOTH.sub("", text))
    verdicts = {(_YES_NO[word] == "yes") != bool(denied) for denied, word in closing}
    return None if len(verdicts) != 1 else "yes" if verdicts.pop() else "no"


def find_yes_no(answer: str, question: str) -> Candidates:
    """The yes or no that the reply settles on. A reply that has neither word may still mean one."""
    corrected = re.split(r"(?i)[.!]\s+wait\b\W*(?:actually\b\W*)?", answer)[1:][-1:]
    for part in (boxed(answer), *corrected, final_answer(answer), answer):
        if part and (word := read_yes_no(part)):
            return Candidates.only(word)
    if not answer.strip() or _BOTH.match(answer.strip(" *")) or declines(answer):
        return Candidates()
    # Asked again, a model opens with the word that it meant, or with "I" if it is declining.
    return Candidates({" Yes": "yes", " No": "no", " I": None}, " ".join(["So,", *sentences(question)[-1:]]))
