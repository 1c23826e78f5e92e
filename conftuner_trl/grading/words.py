"""Turn text into words that can be compared, whatever their case, accents, spelling of numbers or plural."""

import re
import unicodedata

_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_NUMBER_WORDS = {word: n for n, word in enumerate(_UNITS.split())} | {
    word: 20 + 10 * n for n, word in enumerate(_TENS.split())
}
_SPELLED = re.compile(
    rf"\b(?:({_TENS.replace(' ', '|')})[- ]({'|'.join(_UNITS.split()[1:10])})|({'|'.join(_NUMBER_WORDS)}))\b"
)
MONTHS = "january february march april may june july august september october november december".split()
_SAME_WORD = (
    {word: str(n) for n, word in enumerate(_ORDINALS.split(), 1)}
    | {month[:3]: month for month in MONTHS}
    | {"sept": "september", "&": "and", "saint": "st", "mount": "mt", "doctor": "dr", "ii": "2", "iii": "3"}
)
DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# Thai, Japanese, Chinese and Korean join words or their endings without a space, so they are compared by character.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(
    rf"(?:(?<![\w)])-)?(?:{DIGITS})(?::\d\d)?|[{_UNSPACED}]|[^\s\d!-/:-@\[-`{{-~{_UNSPACED}]+[+#]*|[,;/&]|[.!?:](?=\s)"
)
_PLAIN = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe", "−": "-", "–": "-", "⁄": "/", "’": "'", "、": ","}
)
PUNCTUATION = set(",;/.!?:")
ARTICLES = {"a", "an", "the"}


def fold(text: str) -> str:
    """Lower case, without Latin and Greek accents, and with punctuation and symbols outside ASCII as spaces."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    text = unicodedata.normalize("NFC", text).translate(_PLAIN)
    return "".join(" " if not c.isascii() and unicodedata.category(c)[0] in "PS" else c for c in text)


def spelled_to_digits(text: str) -> str:
    """The folded text, with the number words from zero to ninety-nine as digits."""
    return _SPELLED.sub(lambda found: str(sum(_NUMBER_WORDS[word] for word in found.groups() if word)), text)


def words(text: str) -> list[str]:
    """The text's words in a standard spelling, and the punctuation that separates clauses."""
    text = re.sub(r"'s\b", "", re.sub(r"n't\b", " not", fold(text))).replace("'", "")
    text = re.sub(r"\b(?:[a-z]\.){2,}", lambda found: found[0].replace(".", "") + " ", text)  # U.S.A.
    text = re.sub(r"\b([a-z]|st|mt|dr|mrs?|jr)\.", r"\1 ", text)  # a full stop that ends no sentence
    text = re.sub(r"\b(\d{4})-(0[1-9]|1[0-2])-0?(\d\d?)\b", lambda d: f"{d[3]} {MONTHS[int(d[2]) - 1]} {d[1]}", text)
    text = re.sub(r"\b(\d\d?)([./])(\d\d?)\2(\d{4})\b", _spelled_date, text)
    text = re.sub(r"(?<=\d)(?:st|nd|rd|th|s)\b", "", spelled_to_digits(text))
    return [_standard(word) for word in _WORD.findall(text.replace("\n", " . "))]


def _spelled_date(found: re.Match[str]) -> str:
    """The day comes first between full stops. Between slashes, a date that could be read either way is left alone."""
    first, second = int(found[1]), int(found[3])
    day, month = (first, second) if found[2] == "." else (max(first, second), min(first, second))
    is_clear = 1 <= month <= 12 and (found[2] == "." or day > 12 or day == month)
    return f"{day} {MONTHS[month - 1]} {found[4]}" if is_clear else found[0]


def _standard(word: str) -> str:
    if word[-1].isdigit():
        return re.sub(r"(?<=\d)\.0+$", "", word.replace(",", ""))
    word = _SAME_WORD.get(word, word)
    # The singular and the plural end up alike: city and cities, box and boxes, rock and rocks.
    return re.sub(r"(?<=\w{2})ies$", "y", re.sub(r"(?<=[sxh])es$|(?<=\w\w[^s])(?<!ie)s$", "", word))
