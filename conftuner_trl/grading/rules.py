"""Rule-based graders. Each takes an answer and the accepted references."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from itertools import groupby

_SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: n for n, word in enumerate(_SMALL_NUMBERS.split())} | {
    word: 20 + 10 * n for n, word in enumerate(_TENS.split())
}
_SPELLED = re.compile(
    rf"\b(?:({_TENS.replace(' ', '|')})[- ]({'|'.join(_SMALL_NUMBERS.split()[1:10])})|({'|'.join(_NUMBER_WORDS)}))\b"
)
_MAGNITUDES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)%])-|\b(?:minus|negative) )?[$€£]?(?P<digits>{_DIGITS})(?P<power>e[-+]?\d{{1,3}}\b)?"
    rf"(?:/(?P<under>0*[1-9]\d*))?(?: (?P<magnitude>{'|'.join(_MAGNITUDES)})\b)?"
)
_CJK = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"(?:(?<![\w)])-)?(?:{_DIGITS})(?![^\W_{_CJK}])|[{_CJK}]|[^\s!-/:-@\[-`{{-~{_CJK}]+[+#]*|[,;/&]")
_PLAIN_LETTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe", "−": "-", "–": "-", "⁄": "/", "’": "'"}
)
_ARTICLES = {"a", "an", "the"}
_SEPARATORS = {",", ";", "/", "and"}
_DENIALS = {"not", "no", "never", "neither", "nor", "except", "than", "cannot", "unlike"}
_YES_NO = {"yes": True, "true": True, "no": False, "false": False}


def _fold(text: str) -> str:
    """Lower case, without Latin and Greek accents, and with punctuation outside ASCII turned to spaces."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    text = unicodedata.normalize("NFC", text).translate(_PLAIN_LETTERS)
    return "".join(" " if not c.isascii() and unicodedata.category(c)[0] == "P" else c for c in text)


def _spelled_to_digits(text: str) -> str:
    return _SPELLED.sub(lambda found: str(sum(_NUMBER_WORDS[word] for word in found.groups() if word)), text)


def _words(text: str) -> list[str]:
    """Comparable words, with the separators that tell a list from a phrase."""
    text = re.sub(r"n't\b", " not", _fold(text)).replace("'", "")
    text = re.sub(r"\b(?:[a-z]\.){2,}", lambda found: found[0].replace(".", "") + " ", text)
    words = [word if word == "," else word.replace(",", "") for word in _WORD.findall(_spelled_to_digits(text))]
    words = ["and" if word == "&" else word for word in words]
    # A last "a" is a name, as in "vitamin A".
    return [word for i, word in enumerate(words, 1) if word not in _ARTICLES or i == len(words)]


def match(answer: str, references: Sequence[str]) -> bool:
    """Whether the answer states a reference in whole words, without denying it or offering alternatives."""
    if references and all(is_yes_or_no(reference) for reference in references):
        return yesno(answer, references)
    said = _words(answer)
    return any(
        _states(said, _words(reference)) or answer.strip().casefold() == reference.strip().casefold() != ""
        for reference in references
    )


def _states(said: list[str], reference: list[str]) -> bool:
    wanted = [word for word in reference if word not in _SEPARATORS]
    places = [i for i, word in enumerate(said) if word not in _SEPARATORS]
    content = [said[i] for i in places]
    if not wanted:
        return False
    if "".join(content) == "".join(wanted) and (content == wanted or "".join(wanted).isalpha()):
        return True
    for start in range(len(content) - len(wanted) + 1):
        if content[start : start + len(wanted)] == wanted:
            before, after = said[: places[start]], said[places[start + len(wanted) - 1] + 1 :]
            return _commits(before, after)
    return False


def _commits(before: list[str], after: list[str]) -> bool:
    """Whether the words around a reference leave it as the one answer given."""
    clause = next((after[:i] for i, word in enumerate(after) if word in _SEPARATORS), after)
    lead = next((before[i + 1 :] for i in reversed(range(len(before))) if before[i] in (",", ";", "but")), before)
    if "or" in before + after or _DENIALS.intersection(lead) or {"not", "never"}.intersection(clause):
        return False
    groups = groupby([*before, "<reference>", *after], _SEPARATORS.__contains__)
    items = [list(words) for separator, words in groups if not separator]
    items = [item for item in items if item[0] not in _DENIALS]
    qualified = len(items) == 2 and "<reference>" in items[0] and "," in after  # "Paris, France"
    return len(items) <= 1 or qualified or any(len(item) > 3 for item in items[1:])


def numbers_in(text: str) -> list[Fraction]:
    """Every number in the text, exactly. Number words count only where there are no digits."""
    text = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", _fold(text)).replace("{,}", ",").replace("\\$", "$")
    if not re.search(r"\d", text):
        text = _spelled_to_digits(text)
    values: list[Fraction] = []
    for found in _NUMBER.finditer(text):
        value = Fraction(found["digits"][:400].replace(",", "") + (found["power"] or "")) / int(found["under"] or 1)
        # After a number, "minus" is a subtraction.
        negative = found["minus"] == "-" or (found["minus"] and not values)
        values.append(value * _MAGNITUDES.get(found["magnitude"], 1) * (-1 if negative else 1))
    return values


def is_number(text: str) -> bool:
    """Whether the text is one number and nothing else."""
    return _NUMBER.fullmatch(_fold(text).strip()) is not None


def number(answer: str, references: Sequence[str]) -> bool:
    """Whether the last number of the answer, asides in brackets apart, equals a reference."""
    last_line = next((line for line in reversed(answer.splitlines()) if numbers_in(line)), "")
    if re.search(r"\d\S* or \S?\d|(?:\bnot|n't) \S?[\d,.]+\D*$", last_line.lower()):
        return False
    stated = numbers_in(re.sub(r"\([^()]*\)", " ", last_line)) or numbers_in(last_line)
    wanted = [value for reference in references for value in numbers_in(reference)[-1:]]
    return bool(stated) and any(abs(stated[-1] - value) < Fraction(1, 10**9) for value in wanted)


def is_yes_or_no(text: str) -> bool:
    """Whether the text is yes, no, true or false and nothing else."""
    return text.strip(" .").casefold() in _YES_NO


def read_yes_no(text: str) -> bool | None:
    """The yes or no that the text gives, or None if it gives neither or both."""
    text = _fold(text).strip(" \n*_`\"'")
    if re.search(r"\b(?:yes|no|true|false) ?(?:or|and|/) ?(?:yes|no|true|false)\b", text):
        return None
    if first := re.match(r"(yes|true|false|no(?![- ](?:one|idea|clue|doubt|way to)\b))\b", text):
        return _YES_NO[first[1]]
    closing = re.findall(r"(\bnot |n't )?\b(yes|true|false|no)\b(?=[*_\"']*\s*(?:[.,;!]|$))", text)
    verdicts = {_YES_NO[word] != bool(denied) for denied, word in closing}
    return verdicts.pop() if len(verdicts) == 1 else None


def yesno(answer: str, references: Sequence[str]) -> bool:
    """Whether the answer gives the reference's yes or no."""
    verdict = read_yes_no(answer)
    return verdict is not None and any(verdict == read_yes_no(reference) for reference in references)
