"""Read plain numbers, however they are written, and compare them exactly."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from conftuner_trl.grading.words import DIGITS, spelled_to_digits

_MAGNITUDES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_LONGEST_NUMBER = 400
QUANTITY = re.compile(
    r"(?P<clock>\b\d{1,2}(?::\d\d){1,2}\b(?: ?[ap]\.?m\b)?)|"
    r"(?P<minus>(?<![\w)%])-|\b(?:minus|negative) )?[€£]?(?:(?<![\d.,/])(?P<whole>\d{1,9}) (?=\d+/\d))?"
    rf"(?P<digits>(?<![\d,.])\d+,(?:\d\d?|\d{{4,}})(?![\d,])|\b0,\d+|{DIGITS})"
    r"(?:(?:e| ?[×x*] ?10\^)(?P<power>[-+]?\d{1,3})\b)?(?:/(?P<under>0*[1-9]\d{0,99}))?"
    rf"(?: (?P<magnitude>{'|'.join(_MAGNITUDES)})\b)?(?P<percent> ?(?:%|per ?cent))?"
)
# Ways of writing a plain number, in Markdown, LaTeX or Unicode, and what each is replaced by.
_NOTATION: list[tuple[str, Any]] = [
    (r"\*\*|\\[()\[\]!]|\\?\$|\\left|\\right|\^\{?\\circ\}?", ""),
    (r"(?<=\d)(?:\\[,; ]|\{,\}|[\u2009\u202f\xa0])(?=\d{3})", ","),
    (r"\\(?:text|mathrm|textbf|mbox)\{([^{}]*)\}", r" \1"),
    (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r" \1/\2"),
    (r"(?<![\w)])- +(?=\d+/)", "-"),
    (r"(?<![\d.,])\d{1,3}(?: \d{3})+(?![\d/])", lambda found: found[0].replace(" ", ",")),
    (r"(?<=[a-z])\d(?=[a-z]\b)", ""),  # as in H2O
    (r"\\times|\\cdot", "×"),
    (r"\\%", "%"),
    (r"\\[,; ]", " "),
    (r" +", " "),
    (r"\^\{([-+]?\d+)\}", r"^\1"),
    (r"(?<=[a-z]{2})\^\d|(?<=\d m)\^\d|(?<=\dm)\^\d", ""),  # the exponent of a unit
]
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"


@dataclass(frozen=True)
class Quantity:
    """A number, or with `is_time` a clock time in seconds."""

    value: Fraction
    is_percent: bool = False
    is_time: bool = False

    def equals(self, other: "Quantity") -> bool:
        """35% is both 35 and 0.35. A fraction also equals its decimals, from the sixth significant digit on."""
        if self.is_time != other.is_time:
            return False
        pairs = [(self.value, other.value)]
        if self.is_percent != other.is_percent:
            pairs.append((self.value / 100, other.value) if self.is_percent else (self.value, other.value / 100))
        return any(a == b or (_repeats(a) != _repeats(b) and abs(a - b) * 10**5 < abs(b)) for a, b in pairs)


def is_number(text: str) -> bool:
    """Whether the text is one number and nothing else."""
    return bool(QUANTITY.fullmatch(plain(text).strip()))


def same_numbers(one: str, other: str) -> bool:
    """Whether the two texts have the same numbers, in any order."""
    ours, theirs = quantities(plain(one)), quantities(plain(other))
    pairs = ((ours, theirs), (theirs, ours))
    return bool(ours) and all(any(a.equals(b) for b in second) for first, second in pairs for a in first)


def plain(text: str) -> str:
    """The text in lower case, with its numbers in the plain notation that `QUANTITY` matches."""
    text = re.sub(f"[{_SUPERSCRIPTS}]+", lambda found: "^" + found[0], text.casefold())
    text = re.sub("[¼-¾⅐-⅞]", lambda found: " " + found[0], text)
    text = re.sub(r"([$€£]\d[\d.]{0,9})k\b", r"\1 thousand", re.sub(*_NOTATION[1], text))
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans("−–⁄’", "--/'"))
    for pattern, replacement in _NOTATION:
        text = re.sub(pattern, replacement, text)
    if re.search(r"\d", text):
        return text
    hundreds = r"\b(\d\d?) hundred(?: and)? (\d\d?)\b"
    return re.sub(hundreds, lambda found: str(100 * int(found[1]) + int(found[2])), spelled_to_digits(text))


def quantities(text: str) -> list[Quantity]:
    """The numbers in a `plain` text."""
    found: list[Quantity] = []
    for parts in QUANTITY.finditer(text):
        if clock := parts["clock"]:
            hours, minutes, seconds = [*map(int, re.findall(r"\d+", clock)), 0][:3]
            hours = hours % 12 + 12 * ("p" in clock) if "m" in clock else hours
            found.append(Quantity(Fraction(hours * 3600 + minutes * 60 + seconds), is_time=True))
            continue
        digits = parts["digits"][:_LONGEST_NUMBER]
        # A lone comma is a decimal mark, unless it sets off thousands.
        is_decimal = re.fullmatch(r"\d+,\d+", digits) and not re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits)
        value = Fraction(digits.replace(",", "." if is_decimal else "").rstrip(".")) / int(parts["under"] or 1)
        value = (value + int(parts["whole"] or 0)) * Fraction(10) ** int(parts["power"] or 0)
        negative = parts["minus"] == "-" or (parts["minus"] and not found)  # after a number, "minus" subtracts
        found.append(
            Quantity(value * _MAGNITUDES.get(parts["magnitude"], 1) * (-1 if negative else 1), bool(parts["percent"]))
        )
    return found


def _repeats(value: Fraction) -> bool:
    """Whether its decimals never end."""
    return pow(10, value.denominator.bit_length(), value.denominator) != 0
