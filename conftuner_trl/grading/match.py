"""The `match` grader: does a free-text answer state one of the references?"""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import groupby, pairwise
from unicodedata import normalize

from conftuner_trl.grading.words import ARTICLES, MONTHS, PUNCTUATION, words

# Words that a reference can be stated without.
_FILLERS = ARTICLES | set(
    words(
        "of in on at to for from by with and or as is are was were be it its his her their that which "
        "about around approximately roughly between during sir dr mr mrs"
    )
)
_DENIALS = {
    *words("not never neither nor except cannot unlike nicht kein keine pas non não niet inte ikke nie не"),
    *("不是", "并非", "不在"),
}
_DENIALS_AFTER = {"ではない", "ではありません", "じゃない", "아니", "아닙"}
_ALTERNATIVES = {*words("or oder ou o oppure eller lub или"), "或", "还是"}
# These may stand between a denial and what it denies: "I don't think it is in Oslo".
_BETWEEN = set(words("in by be think believe it is was that"))
_NEGATIONS = set(words("not no non never without"))
# Before a name, these make another name of it.
_QUALIFIERS = set(words("new north south east west non anti vice"))
# But South Asia is in Asia.
_WHOLES = {"asia", "europe"}
_LIST_MARKS = {",", ";", "/", "and"}
_VERBS = set(words("is was are were did does do could can has had"))
# A long reference is stated if this share of its words is.
_LEAST_SHARE = 0.6
# An item of a list of guesses has at most this many words, and a bare answer at most this many.
_ITEM_WORDS, _BARE_WORDS = 3, 12
# Two words this long are one if they are spelled this much alike.
_LONG_WORD, _ALIKE = 6, 0.85


def match(answer: str, references: Sequence[str], question: str = "") -> bool:
    """Whether the answer states a reference, without plainly denying it or offering other guesses beside it."""
    if any(answer.strip().casefold() == reference.strip().casefold() != "" for reference in references):
        return True
    said, asked = words(answer), set(words(question)) - _FILLERS
    references = [reference for reference in references if not _is_another_formula(answer, reference)]
    accepted = [words(form) for reference in references for form in _forms(reference)]
    expected = asked.union(*accepted)
    # In a sentence, "a new car" is a car, and only the capital makes a name of "New York".
    qualifiers = (_QUALIFIERS if len(said) <= 2 or "New " in answer else _QUALIFIERS - {"new"}) - expected
    for wanted in accepted:
        places = _places(said, wanted, asked)
        committed = places and not is_denied(said, places, wanted) and not _is_hedged(said, places, expected)
        committed = committed and not _is_another(said, places, wanted, asked, qualifiers)
        if committed or _same_letters(said, wanted):
            return True
    return False


def _is_another(
    said: list[str], places: Sequence[int], wanted: list[str], asked: set[str], qualifiers: set[str]
) -> bool:
    """Whether a word that only one side has makes it another thing: "spam" for "not spam", "New York" for "York"."""
    if (
        _NEGATIONS.intersection(wanted[:-1])
        and not (_NEGATIONS | _DENIALS).intersection(said)
        and len(wanted) <= _ITEM_WORDS + 1
    ):
        return True
    if places[0] and said[places[0] - 1] in qualifiers and said[places[0]].isalpha() and said[places[0]] not in _WHOLES:
        return True
    return any(
        word in _QUALIFIERS - asked - set(said) and following in said
        for word, following in pairwise(wanted[:_ITEM_WORDS])
    )


def _is_another_formula(answer: str, reference: str) -> bool:
    """Whether the answer has the reference's letters only with other digits among them: H2O2 for H2O, CO for CO2."""
    if not re.fullmatch(r"(?:[A-Z][a-z]?\d{0,2}){2,12}", reference):
        return False
    letters = re.sub(r"\d", "", reference)
    alike = {word for word in re.findall(r"\w+", normalize("NFKC", answer)) if re.sub(r"\d", "", word) == letters}
    return bool(alike) and reference not in alike and not re.search(rf"{letters}[ -]\d", answer)


def _forms(reference: str) -> set[str]:
    """The reference, and what is enough of it: "copper (Cu)" without its aside, "Gurkha or Nepalese" by halves."""
    head = re.sub(r" \([^()]*\)|, (?:who|which|as|in)\b.*|(?<=[a-z]{4})\. [A-Z].*", "", reference)
    halves = head.split(" or ")
    return {reference, head, *(halves if all(half[:1].isupper() for half in halves) else ())}


def _same_letters(said: list[str], wanted: list[str]) -> bool:
    """Spiderman is Spider-Man, and "To be or not to be" denies nothing."""
    ours, theirs = ("".join(word for word in side if word not in PUNCTUATION) for side in (said, wanted))
    return ours == theirs and ours.isalpha()


def _key_words(wanted: list[str], said: list[str]) -> list[str]:
    """The reference's words, without fillers."""
    content = [word for word in wanted if word not in PUNCTUATION]
    # "A" is a name where it comes last, as in "vitamin A", or where the answer has another letter in its place.
    after_a_letter = {word for letter, word in pairwise(said) if _kind(letter) == "letter"}
    names_a = content[-1:] == ["a"] or any(a == "a" and word in after_a_letter for a, word in pairwise(content))
    return list(dict.fromkeys(word for word in content if word not in _FILLERS or (word == "a" and names_a))) or content


def _places(said: list[str], wanted: list[str], asked: set[str]) -> list[int]:
    """Where the answer has the reference's key words, if it has enough of them."""
    keys = _key_words(wanted, said)
    if keys == ["a"]:  # the name, and not the article
        return [i for i, word in enumerate(said) if word == "a" and PUNCTUATION.issuperset(said[i + 1 : i + 2])]
    found = {key: at for key in keys if (at := _find(said, key, len(keys) > 1))}
    if not found:
        return []
    # Of a word's several places, the one nearest to the rarest word's.
    anchor = min(found.values(), key=len)[-1]
    places = sorted(min(at, key=lambda i: abs(i - anchor)) for at in found.values())
    spread = places[-1] - places[0] - len(wanted)
    is_range = all(key[-1].isdigit() for key in keys) and "and" not in wanted
    if is_range and (spread >= _ITEM_WORDS or [said[i] for i in places] != list(found)):
        return []  # a score of 5-3 is not one of 3-5, and nor are the numbers of a list's items a range
    if len(found) == len(keys):
        return places if spread <= _BARE_WORDS or "and" in wanted else []
    is_pair = "and" in wanted and not {keys[0], keys[-1]} <= set(found)
    return places if not is_pair and spread <= _ITEM_WORDS and _is_enough(said, keys, set(found), asked) else []


def _find(said: list[str], key: str, is_part: bool) -> list[int]:
    """Where the answer has the word, or else nearly that. One that `is_part` of a name may be longer or shorter."""

    def is_near(word: str, following: str) -> bool:
        if word + following == key or re.sub("(?:ing|ed)$", "", word) == key:
            return True
        shorter, longer = sorted((word, key), key=len)
        if (
            is_part
            and len(shorter) >= _LONG_WORD - 2
            and longer.startswith(shorter)
            and len(longer) - len(shorter) <= 2
        ):
            return True
        if not is_part:  # alone, one letter makes another word: Iceland and Ireland, nitrate and nitrite
            return len(key) >= _LONG_WORD and _sound(word) == _sound(key)
        same_ends = len(key) >= _LONG_WORD and (word[0], word[-1]) == (key[0], key[-1])
        return same_ends and len(longer) - len(shorter) <= 1 and SequenceMatcher(None, word, key).ratio() >= _ALIKE

    exact = [i for i, word in enumerate(said) if word == key]
    return exact or [i for i, pair in enumerate(pairwise([*said, ""])) if key.isalpha() and is_near(*pair)]


def _sound(word: str) -> str:
    """The word without the differences that spellings of it commonly have."""
    return re.sub(r"(.)\1", r"\1", word).replace("ou", "o").replace("ph", "f").translate(str.maketrans("yzk", "isc"))


def _is_enough(said: list[str], keys: list[str], found: set[str], asked: set[str]) -> bool:
    """Whether part of a reference will do: nothing in the answer may stand in the place of the rest."""
    missing, own = (
        [key for key in keys if key not in found],
        {w for w in said if w not in PUNCTUATION | _FILLERS} - asked,
    )
    others = own - found
    if not found - asked:
        return False
    if any(_kind(key) != "word" and _kind(key) in map(_kind, others) for key in missing):
        return False  # another number, month or letter
    numbers = {key for key in keys if key[-1].isdigit()}
    if numbers and not (numbers & found if set(MONTHS).intersection(keys) or len(keys) > 2 else numbers <= found):
        return False  # a year will do for a date, but one number won't do for two
    if asked.issuperset(missing):  # "Pacific", for "Which ocean...?"
        return True
    if not others and keys[-1] in found:  # a surname or a year alone
        return True
    if {keys[0], keys[-1]} <= found and len(missing) <= len(found):  # without the middle names
        return True
    is_replaced = bool(others) and len(said) <= _BARE_WORDS  # "South Atlantic Ocean" for "North Atlantic Ocean"
    return not is_replaced and len(found - asked) >= _LEAST_SHARE * len(set(keys) - asked)


def _kind(word: str) -> str:
    if word[-1].isdigit():
        return "year" if len(word) == 4 else "number"
    return "month" if word in MONTHS else "letter" if len(word) == 1 else "word"


def is_denied(said: list[str], places: Sequence[int], wanted: Sequence[str]) -> bool:
    """Whether the words right beside `places` deny them: "not Oslo", "Oslo is not", "larger than Oslo"."""
    before = [word for word in said[: places[0]] if word not in ARTICLES | _BETWEEN]
    after = said[places[-1] + 1 :]
    is_bare = len(said) <= _BARE_WORDS
    denials = (_DENIALS | {"than"} if is_bare and not wanted[0][-1].isdigit() else _DENIALS).difference(wanted)
    if denials.intersection(("".join(before[-1:]), "".join(before[-2:]))):
        return True
    following = "".join(after[:8])
    denied_after = bool(_VERBS.intersection(after[:1])) and after[1:2] == ["not"]
    return is_bare and (denied_after or any(denial in following for denial in _DENIALS_AFTER))


def _is_hedged(said: list[str], places: Sequence[int], expected: set[str]) -> bool:
    """Whether the reference is one of several guesses: "Oslo or Bergen", or nothing but a list."""
    before, after = said[: places[0]], said[places[-1] + 1 :]
    beside = {"".join(side) for side in (before[-1:], before[-2:], after[:1], after[:2])}
    if set(before + after) <= expected | PUNCTUATION | _FILLERS | _ALTERNATIVES:
        return False  # it offers nothing that isn't accepted, or in the question
    if _ALTERNATIVES.intersection(beside) and len(said) <= _BARE_WORDS:
        return True
    marks = _LIST_MARKS | _ALTERNATIVES
    line = [word for word in [*before, "<reference>", *after] if word not in ARTICLES | {"."}]
    items = [list(item) for is_mark, item in groupby(line, marks.__contains__) if not is_mark]
    guesses = [item for item in items if "<reference>" not in item and not _DENIALS.intersection(item)]
    if ["<reference>"] not in items or not guesses or any(len(item) > _ITEM_WORDS for item in items):
        return False
    is_date = any(word in MONTHS for item in guesses for word in item)
    is_qualified = len(items) == 2 and not before and after[0] == "," and "and" not in after  # "Paris, France"
    return not is_date and not is_qualified
