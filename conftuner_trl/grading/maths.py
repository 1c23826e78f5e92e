"""Recognise maths that is more than a plain number, and compare it with `math-verify`."""

import re
import unicodedata

_LONGEST = 400
_FUNCTIONS = r"sqrt|pi|sin|cos|tan|log|ln|exp"
_LATEX = r"\\(?:begin|end|text|mathrm|mbox)\{[^{}]*\}|\\[a-zA-Z]+"
_SIGNS_OF_MATHS = re.compile(
    r"\\[a-z{]|[√π^∞]|\bsqrt\b|\dpi\b|"
    r"^[(\[].*,.*[)\]]$|"  # a point, a vector or an interval
    r"[\w)] ?[+*=<>≤≥] ?[-(]?\w|"
    r"\d[a-z]{1,2} ?[-/] ?\(?[\da-z]|\d ?[-/] ?\d*[a-z]\b|\b[a-z] ?[-/] ?(?:\d|[a-z]\b)|"  # beside a variable
    r"^-?\d+[xyzi]$|^-[a-z]$|[\d)]\(.*\)|^\d+:\d$|^\d+:\d+:\d$"
)
# A run of symbols, numbers and variables between the words of a sentence.
_TERM = rf"(?:{_LATEX}|\b(?:{_FUNCTIONS})\b|(?<![a-zA-Z'])[a-zA-Z](?![a-zA-Z'])|(?<=\d)[a-z]{{2}}\b|[^a-zA-Z\s'])"
_RUN = re.compile(rf"{_TERM}(?: *{_TERM})*")


def without_delimiters(text: str) -> str:
    """The text without Markdown's emphasis, and without what sets maths off in LaTeX."""
    text = re.sub(r"(?<=\b[xyz])[²³]|(?<=\d[xyz])[²³]", lambda power: f"^{unicodedata.digit(power[0])}", text)
    return re.sub(r"\*\*|(?<!\\)\\[()\[\]]|\\?\$|\\left\b|\\right\b", "", text).replace("−", "-").strip(" \n.,:;")


def without_text_commands(text: str) -> str:
    """The text with what each `\\text{}` holds in its place."""
    return re.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", text)


def is_maths(text: str) -> bool:
    """Whether the text is one expression, such as `3x+2`, `[1, 6)` or `\\sqrt{8}`, and has no words."""
    text = without_delimiters(text)
    has_words = re.search(r"[^\W\d_]{3}|[A-Z]{2}|\bis\b", re.sub(rf"{_LATEX}|{_FUNCTIONS}", " ", text))
    return bool(_SIGNS_OF_MATHS.search(without_text_commands(text))) and not has_words


def expressions(text: str) -> list[str]:
    """The expressions and numbers in a sentence."""
    if is_maths(text):
        return [without_delimiters(text)]
    runs = (run.strip(" .,:;!?") for run in _RUN.findall(without_delimiters(text)))
    return [run for run in runs if re.search(r"\d", run) or is_maths(run)]


def same_maths(stated: str, reference: str) -> bool:
    """Whether two expressions are equal. Working before an `=`, or a name such as `x =`, doesn't count."""
    from math_verify import parse, verify

    def parsed(text: str) -> list[object]:
        text = re.sub(r"(?:√|(?<!\\)sqrt) ?(?:\(([^()]*)\)|([\d.]+))", r"\\sqrt{\1\2}", text[:_LONGEST])
        text = re.sub(r"(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", re.sub(r"π|(?<![\\a-z])pi\b", r"\\pi ", text))
        text = re.sub(r"\^([-+]?\d+)", r"^{\1}", text).replace("×", " * ").replace("∞", r"\infty ")
        return parse(f"${text}$", fallback_mode="no_fallback")

    stated, reference = (re.sub(r"^[a-zA-Z] ?=(?=[^=]*$)", "", without_delimiters(t)) for t in (stated, reference))
    stated = stated if "=" in reference else stated.rpartition("=")[2]
    if "".join(stated.split()) == "".join(reference.split()):
        return True
    wanted, said = parsed(reference), parsed(stated)
    # math-verify rounds to six decimals, which would make all tiny numbers equal.
    tiny = any(getattr(value, "is_Float", False) and abs(value) < 1e-3 for value in wanted + said)  # type: ignore[arg-type]
    return verify(wanted, said, float_rounding=_LONGEST if tiny else 6)
