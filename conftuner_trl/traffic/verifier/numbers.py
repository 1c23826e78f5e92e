"""A text's numbers, each with its sign and any unit, in one spelling whatever the script."""

import re
import unicodedata

from conftuner_trl.evaluation.overlap import words_of

# A value, and its unit or "".
Number = tuple[str, str]
_SPELLED = dict(zip(words_of("two three four five six seven eight nine ten eleven twelve"), range(2, 13), strict=True))
# Each unit's spellings, less any plural. A pound is money or a weight, so the two count as one.
_UNITS = """$ usd dollar ドル|€ eur euro ユーロ|£ gbp pound lb|¥ jpy yen cny yuan 円 元|₹ inr rupee|chf franc|cent ¢
mm millimeter millimetre|cm centimeter centimetre|meter metre|km kilometer kilometre|mile|ft foot feet|inch inche
mg milligram|gram|kg kilo kilogram|ton tonne|oz ounce|ml milliliter millilitre|liter litre|gallon
% percent|°c celsius|°f fahrenheit|kb kilobyte|mb megabyte|gb gigabyte|tb terabyte
sec second 秒|min minute|hr hour 時間|day|week|month|year"""
_UNIT_OF = {name: names.split()[0] for names in re.split(r"[|\n]", _UNITS) for name in names.split()}
_NUMBER = re.compile(
    r"(?P<minus>(?<![^\s(\[=])(?<!\d\s)(?<!^)-|\bminus )?(?P<before>[$€£¥₹] ?)?"
    r"(?P<digits>\d+(?:[.,]\d+)*(?::[0-5]\d)?)"
    rf"(?:[ -]?(?:degrees? )?(?P<after>{'|'.join(map(re.escape, _UNIT_OF))})s?(?![a-z\d]))?",
    re.M,
)


def numbers_in(text: str) -> set[Number]:
    """The text's numbers, so that 1,000 is 1000, 12,50 is 12.5, 17:00 is 17, and €12 is 12 euros."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
    text = re.sub(r"[^\W\d_]+", lambda word: str(_SPELLED.get(word[0], word[0])), text)
    found = set()
    for number in _NUMBER.finditer(re.sub(r"\d", lambda digit: str(int(digit[0])), text)):
        digits = re.sub(r"(?<!\A0)[.,](?=\d{3}\b)", "", number["digits"])
        whole, _, fraction = re.sub("[,:]", ".", digits).partition(".")
        value = f"{whole.lstrip('0')}.{fraction.rstrip('0')}".rstrip(".") or "0"
        unit = _UNIT_OF.get((number["before"] or number["after"] or "").strip(), "")
        found.add(("-" * bool(number["minus"]) + value, unit))
    return found


def lacking(numbers: set[Number], known: set[Number]) -> set[Number]:
    """Those that are not `known`. A number with no unit agrees with the same value in any."""
    values = {value for value, _ in known}
    return {(v, unit) for v, unit in numbers if (not {(v, unit), (v, "")} & known if unit else v not in values)}
