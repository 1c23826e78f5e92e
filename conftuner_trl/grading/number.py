"""Find the number, or the expression, that a reply gives as its result."""

import re
from collections.abc import Sequence

from conftuner_trl.grading.candidates import Candidates, boxed, declines, sentences
from conftuner_trl.grading.maths import expressions, is_maths, same_maths
from conftuner_trl.grading.quantities import QUANTITY, is_number, plain, quantities, same_numbers
from conftuner_trl.prompting.final_answer import final_answer

_HEDGED = re.compile(r"\d\S{0,3} or \S?\d|(?:\bnot|n't) \S?\d[\d,.]{0,40}\D*$")
_BOUND = re.compile(r"(?:more|less|fewer|greater) than |between ")
_LIST_MARKS = re.compile(r"(?:[\s,;.]|\b(?:and|or)\b)*")
# Numbers that a root, a power or a constant makes into something else.
_BEYOND_NUMBERS = re.compile(r"\\(?:sqrt|pi|[dt]?frac|log|sin|cos|tan)|[√π^]|\bsqrt\b|\dpi\b")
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
    text = final if is_stated else answer
    parts = [text] if is_maths(text) else sentences(text)
    parts = [part for part in parts if _results(part, wants_maths)]
    is_final = is_labelled or is_stated
    if not parts or (not is_final and declines(sentences(text)[-1])):
        return Candidates()
    conclusion = parts[0 if is_final else -1]
    if _HEDGED.search(plain(conclusion.rpartition("=")[2])):
        return Candidates()

    found = _results(conclusion, wants_maths)
    emphasised = [r for part in re.findall(r"\*\*(.+?)\*\*", conclusion) for r in _results(part, wants_maths)]
    if len(found) == 1 or (is_final and plain(conclusion).strip().startswith(plain(found[0]))):
        return Candidates.only(found[0])
    if len(emphasised) == 1:
        return Candidates.only(emphasised[0])
    asked = _results(question.replace("=", ","), wants_maths)
    new = [result for result in found if not any(same_numbers(result, other) for other in asked)]
    worked_out = _results(f"={answer.rpartition('=')[2]}", wants_maths)[:1] if "=" in answer else []
    if len(new) == 1 and all(same_numbers(new[0], result) for result in worked_out):
        return Candidates.only(new[0])
    written = {f" {result}.": result for result in found[-_MOST_CANDIDATES:]}
    return Candidates({**written, " unknown": None}, "So my final answer is")


def _results(sentence: str, wants_maths: bool) -> list[str]:
    """The distinct results that a sentence states, without the working before an `=`.

    A bare list of numbers is one result, and so is a bound such as "more than 5".
    """
    if wants_maths:
        return list(dict.fromkeys(expressions(sentence)))
    stated = plain(sentence.rpartition("=")[2]).strip()
    if _BEYOND_NUMBERS.search(QUANTITY.sub("0", stated)):
        return list(dict.fromkeys(expressions(stated)))
    found = [number[0] for number in QUANTITY.finditer(stated)]
    is_whole = _BOUND.match(stated) or (len(found) > 1 and _LIST_MARKS.fullmatch(QUANTITY.sub(" ", stated)))
    return [stated] if found and is_whole else list(dict.fromkeys(found))


def is_expression(reference: str) -> bool:
    """Whether an accepted answer is maths that only `math-verify` can compare."""
    return is_maths(reference) and not is_number(re.sub(r"^[a-zA-Z] ?=", "", reference))


def has_number(text: str) -> bool:
    """Whether there is a number or an expression to compare in the text."""
    return bool(quantities(plain(text))) or is_maths(text)


def number_is_right(result: str, references: Sequence[str]) -> bool:
    """Whether a result of `find_number` equals one of the references."""
    return any(
        same_maths(result, reference)
        if is_expression(reference) or is_expression(result)
        else same_numbers(result.rpartition("=")[2], reference.rpartition("=")[2])
        and (not _BOUND.match(result) or bool(_BOUND.search(reference.casefold())))
        for reference in references
    )
