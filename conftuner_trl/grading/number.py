"""The `number` grader. Plain numbers are compared exactly, and other maths by `math-verify`."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from conftuner_trl.grading.words import DIGITS, MONTHS, spelled_to_digits

_MAGNITUDES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_LONGEST_NUMBER = 400
_QUANTITY = re.compile(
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
_MATHS = re.compile(r"\\[a-z]|[√π^]|\bsqrt\b|\dpi\b")
_MONTH = "|".join(MONTHS)
_DAY = re.compile(rf"\b\d\d?(?:st|nd|rd|th)? (?:of )?(?:{_MONTH})\b|\b(?:{_MONTH}) \d\d?(?:st|nd|rd|th)?\b")
_BOUND = r"(?:more|less|fewer|greater) than |between "
_LIST_MARKS = re.compile(r"(?:[\s,;.]|\b(?:and|or)\b)*")


@dataclass(frozen=True)
class _Quantity:
    """A number, or with `is_time` a clock time in seconds."""

    value: Fraction
    is_percent: bool = False
    is_time: bool = False

    def equals(self, other: "_Quantity") -> bool:
        """35% is both 35 and 0.35. A fraction also equals its decimals, from the sixth significant digit on."""
        if self.is_time != other.is_time:
            return False
        pairs = [(self.value, other.value)]
        if self.is_percent != other.is_percent:
            pairs.append((self.value / 100, other.value) if self.is_percent else (self.value, other.value / 100))
        return any(a == b or (_repeats(a) != _repeats(b) and abs(a - b) * 10**5 < abs(b)) for a, b in pairs)


def number(answer: str, references: Sequence[str], is_final: bool = True) -> bool:
    """Whether the answer's number equals a reference.

    A final answer, as on an `Answer:` line, is read from its start. In a worked solution, the last number counts.
    """
    stated = _statement(_plain(answer), is_final)
    if re.search(r"\d\S{0,3} or \S?\d|(?:\bnot|n't) \S?[\d,.]{1,40}\D*$", stated):
        return False
    if re.match(_BOUND, stated) and not any(re.search(_BOUND, reference.casefold()) for reference in references):
        return False
    return any(_equal(stated, _plain(reference).rpartition("=")[2], is_final) for reference in references)


def stated_numbers(answer: str, is_final: bool) -> tuple[Fraction, ...]:
    """The number that `number` would take for the answer's result, if it has one."""
    said = _quantities(stated := _statement(_plain(answer), is_final))
    return tuple(found.value for found in (said[:1] if is_final and _QUANTITY.match(stated) else said[-1:]))


def is_number(text: str) -> bool:
    """Whether the text is one number or one LaTeX expression, and nothing else."""
    plain = _plain(text).strip()
    return bool(_QUANTITY.fullmatch(plain) or (_is_maths(plain) and not re.search(r"(?<![\\a-z])[a-z]{3}", plain)))


def has_number(text: str) -> bool:
    """Whether there is a number anywhere in the text."""
    return bool(_quantities(plain := _plain(text))) or _is_maths(plain)


def _plain(text: str) -> str:
    text = re.sub(f"[{_SUPERSCRIPTS}]+", lambda found: "^" + found[0], text.casefold())
    text = re.sub("[¼-¾⅐-⅞]", lambda found: " " + found[0], text)
    if "\\boxed{" in text:
        text = _braced(text.rpartition("\\boxed")[2])
    text = re.sub(*_NOTATION[1], text)
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans("−–⁄’", "--/'"))
    for pattern, replacement in _NOTATION:
        text = re.sub(pattern, replacement, text)
    if re.search(r"\d", text):
        return text
    hundreds = r"\b(\d\d?) hundred(?: and)? (\d\d?)\b"
    return re.sub(hundreds, lambda found: str(100 * int(found[1]) + int(found[2])), spelled_to_digits(text))


def _braced(text: str) -> str:
    """What the braces that open the text hold."""
    depth = 0
    for i, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return text[1:i]
    return text[1:]


def _statement(text: str, is_final: bool) -> str:
    """The part of an answer that gives its result: one sentence, after any working, without asides or a day's date."""
    sentences = [part for part in re.split(r"\n|(?<=[.!?]) (?=[a-z])", text) if re.search(r"\d|\\[a-z]|π", part)]
    stated = sentences[0 if is_final else -1].rpartition("=")[2] if sentences else ""
    shorter = _DAY.sub(" ", stated if _is_maths(stated) else re.sub(r"\([^()]*\)", " ", stated))
    return (shorter if re.search(r"\d", shorter) else stated).strip()


def _equal(stated: str, reference: str, is_final: bool) -> bool:
    if _is_maths(stated) or _is_maths(reference):
        return _same_maths(stated, reference)
    said, wanted = _quantities(stated), _quantities(reference)
    is_list = _LIST_MARKS.fullmatch(_QUANTITY.sub(" ", stated))
    if len(wanted) == 1 and not is_list:
        opens_with_it = is_final and _QUANTITY.match(stated) and not re.search(r"\d ?[-+×*] ?\d|\b(?:is|are)\b", stated)
        said = said[:1] if opens_with_it else said[-1:]
    return bool(said) and all(
        any(a.equals(b) for b in two) for one, two in ((said, wanted), (wanted, said)) for a in one
    )


def _quantities(text: str) -> list[_Quantity]:
    found: list[_Quantity] = []
    for parts in _QUANTITY.finditer(text):
        if clock := parts["clock"]:
            hours, minutes, seconds = [*map(int, re.findall(r"\d+", clock)), 0][:3]
            hours = hours % 12 + 12 * ("p" in clock) if "m" in clock else hours
            found.append(_Quantity(Fraction(hours * 3600 + minutes * 60 + seconds), is_time=True))
            continue
        digits = parts["digits"][:_LONGEST_NUMBER]
        # A lone comma is a decimal mark, unless it sets off thousands.
        is_decimal = re.fullmatch(r"\d+,\d+", digits) and not re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits)
        value = Fraction(digits.replace(",", "." if is_decimal else "").rstrip(".")) / int(parts["under"] or 1)
        value = (value + int(parts["whole"] or 0)) * Fraction(10) ** int(parts["power"] or 0)
        negative = parts["minus"] == "-" or (parts["minus"] and not found)  # after a number, "minus" subtracts
        found.append(
            _Quantity(value * _MAGNITUDES.get(parts["magnitude"], 1) * (-1 if negative else 1), bool(parts["percent"]))
        )
    return found


def _repeats(value: Fraction) -> bool:
    """Whether its decimals never end."""
    return pow(10, value.denominator.bit_length(), value.denominator) != 0


def _is_maths(text: str) -> bool:
    return bool(_MATHS.search(_QUANTITY.sub("0", text)))


def _same_maths(stated: str, reference: str) -> bool:
    from math_verify import parse, verify

    def expression(text: str) -> list[object]:
        text = re.sub(r"(?:√|(?<!\\)sqrt) ?(?:\(([^()]*)\)|([\d.]+))", r"\\sqrt{\1\2}", text[:_LONGEST_NUMBER])
        text = re.sub(r"(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", re.sub(r"π|(?<![\\a-z])pi\b", r"\\pi ", text))
        text = re.sub(r"(?<![\\a-z{])[a-z]{2,}", " ", re.sub(r"\^([-+]?\d+)", r"^{\1}", text))  # words and units
        return parse(f"${text.replace('×', ' * ').strip(' .,:')}$", fallback_mode="no_fallback")

    wanted, said = expression(reference), expression(stated)
    # math-verify rounds to six decimals, which would make all tiny numbers equal.
    tiny = any(getattr(value, "is_Float", False) and abs(value) < 1e-3 for value in wanted + said)  # type: ignore[arg-type]
    return verify(wanted, said, float_rounding=_LONGEST_NUMBER if tiny else 6)
