"""Find the number, or the expression, that a reply gives as its result."""

import re
from collections.abc import Sequence

from conftuner_trl.grading.candidates import Candidates, boxed, declines, sentences
from conftuner_trl.grading.maths import expressions, is_maths, same_maths
from conftuner_trl.grading.quantities import QUANTITY, is_number, plain, quantities, same_numbers
from conftuner_trl.prompting.final_answer import final_answer

_HEDGED = re.compile(r"\d\S{0,3} or \S?\d")
# Numbers that are no result: a step's, a denied one, a stated confidence, and the "one" of "this one".
_NO_RESULT = re.compile(
    r"\bstep \d+|(?:\bnot|n't) \S?\d[\d,.]{0,40}(?<![,.])|\b\d{1,3}% (?:sure|certain|confident)|"
    r"\b(?:this|that|each|no) one\b|\bone(?= (?:way|more|of)\b)",
    re.I,
)
# What a reply adds once it has given its result.
_AFTERWORD = re.compile(r"^[ *#_(]*(?:check|verification|note|explanation|here's why)[*_]*:", re.I | re.M)
_CONCLUDES = re.compile(r"\W*(?:so|thus|therefore|hence)\b", re.I)
_BOUND = re.compile(r"(?:more|less|fewer|greater) than |between ")
_LIST_MARKS = re.compile(r"(?:[\s,;.]|\b(?:and|or)\b)*")
# Numbers that a root, a power or a constant makes into something else.
_BEYOND_NUMBERS = re.compile(r"\\(?:sqrt|pi|[dt]?frac|log|sin|cos|tan)|\\\{|[√π^]|\bsqrt\b|\dpi\b|^-?0[xyzi]$")
_MOST_CANDIDATES = 8


def find_number(answer: str, question: str, is_labelled: bool, wants_maths: bool = False) -> Candidates:
    """The result in the reply's box, or else in its conclusion.

    Args:
        answer: the reply, or what follows its `Answer:`.
        question: what was asked. A conclusion often repeats its numbers, which are then not the result.
        is_labelled: whether the answer followed `Answer:`, and so starts with its result.
        wants_maths: whether the result is an expression, and not a plain number.
    """
    final = boxed(answer) or final_answer(answer)
    is_stated = final != answer and bool(_results(final, wants_maths))
    is_final = is_labelled or is_stated
    text = _NO_RESULT.sub("", final if is_stated else answer)
    if _results(before := _AFTERWORD.split(text)[0], wants_maths):
        text = before
    if wants_maths:  # an expression that is set off may run over several lines
        text = re.sub(r"(?s)\\\[.{0,400}?\\\]", lambda display: display[0].replace("\n", " "), text)
    parts = [part for part in ([text] if is_maths(text) else sentences(text)) if _results(part, wants_maths)]
    if not parts or (not is_final and declines(sentences(text)[-1])):
        return Candidates()
    opens_with_it = is_final and plain(parts[0]).strip().startswith(plain(_results(parts[0], wants_maths)[0]))
    conclusion = parts[0 if opens_with_it else -1]
    if _HEDGED.search(plain(conclusion.rpartition("=")[2])):
        return Candidates()

    asked = _results(question.replace("=", ","), wants_maths)
    found = _results(conclusion, wants_maths)
    new = [result for result in found if not _is_among(result, asked)]
    worked_out = _results(f"={text.rpartition('=')[2]}", wants_maths)[:1] if "=" in text else []
    rivals = []
    if not opens_with_it and not _CONCLUDES.match(conclusion):
        if is_final or is_number(parts[0].strip("*.")):  # it may have answered first, and explained afterwards
            rivals = _results(parts[0], wants_maths)
        elif not new and not any(_is_among(result, worked_out) for result in found):  # it may only retell the question
            rivals = [r for part in parts[-2:-1] for r in _results(part, wants_maths) if not _is_among(r, asked)]
    if rivals := [result for result in rivals if not _is_among(result, found)]:
        return _unclear([*rivals, *found])

    emphasised = [r for part in re.findall(r"\*\*(.+?)\*\*", conclusion) for r in _results(part, wants_maths)]
    if len(found) == 1 or opens_with_it:
        return Candidates.only(found[0])
    if len(emphasised) == 1:
        return Candidates.only(emphasised[0])
    if len(new) == 1 and (not worked_out or _is_among(new[0], worked_out)):
        return Candidates.only(new[0])
    return _unclear(found)


def _unclear(results: list[str]) -> Candidates:
    written = {f" {result}.": result for result in results[-_MOST_CANDIDATES:]}
    return Candidates({**written, " unknown": None}, "So my final answer is")


def _is_among(result: str, others: list[str]) -> bool:
    return any(result == other or same_numbers(result, other) for other in others)


def _results(sentence: str, wants_maths: bool) -> list[str]:
    """The distinct results that a sentence states, without the working before an `=`.

    A bare list of numbers is one result, and so is a bound such as "more than 5".
    """
    if wants_maths:
        return list(dict.fromkeys(expressions(sentence)))
    # Working may also follow its result, in brackets.
    stated = re.sub(
        r"(?<=[\w.] )\([\d .,$]+[-+×*/÷][-+×*/÷\d .,$]+\)\.?$", "", plain(sentence.rpartition("=")[2])
    ).strip()
    if _BEYOND_NUMBERS.search(QUANTITY.sub("0", stated)):
        return list(dict.fromkeys(expressions(stated)))
    found = [number[0] for number in QUANTITY.finditer(stated)]
    is_whole = _BOUND.match(stated) or (len(found) > 1 and _LIST_MARKS.fullmatch(QUANTITY.sub(" ", stated)))
    return [stated] if found and is_whole else list(dict.fromkeys(found))


def is_expression(reference: str) -> bool:
    """Whether an accepted answer is maths that only `math-verify` can compare."""
    return is_maths(reference) and not is_number(re.sub(r"^[a-zA-Z] ?=", "", reference))


def is_numeric(reference: str) -> bool:
    """Whether an accepted answer is a number, a list of numbers or maths."""
    return is_maths(reference) or is_number(reference) or all(map(is_number, reference.split(",")))


def has_number(text: str) -> bool:
    """Whether there is a number or an expression to compare in the text."""
    return bool(quantities(plain(text))) or is_maths(text)


def number_is_right(result: str, references: Sequence[str]) -> bool:
    """Whether a result of `find_number` equals one of the references."""
    if any(result.replace(" ", "") == reference.replace(" ", "") for reference in references):
        return True  # "2,3" may be a list or a decimal
    return any(
        same_maths(result, reference)
        if is_expression(reference) or is_expression(result)
        else same_numbers(result.rpartition("=")[2], reference.rpartition("=")[2])
        and (not _BOUND.match(result) or bool(_BOUND.search(reference.casefold())))
        for reference in references
    )
