"""Whether two replies to one question give the same answer. It uses no accepted answer."""

from collections.abc import Hashable

from conftuner_trl.grading.choice import choice, options_in
from conftuner_trl.grading.number import has_number, is_number, stated_numbers
from conftuner_trl.grading.words import ARTICLES, PUNCTUATION, words
from conftuner_trl.grading.yesno import read_yes_no
from conftuner_trl.prompting.final_answer import final_answer
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.records import Record

_FILLERS = {*ARTICLES, *PUNCTUATION, *words("is are was were it of in by than")}


def answer_given(record: Record) -> Hashable:
    """Equal for replies that pick the same option, yes or no, or number, or else have the same new words."""
    question, final = record.get("question") or "", final_answer(answer := record["answer"])
    options = record.get("choices") or options_in(question)
    if picked := [label for label in options if choice(final, [label], options)]:
        return "option", *picked
    if (verdict := read_yes_no(final)) is not None:
        return "yes or no", verdict
    asked = set(words(question))
    # A number that a sentence only repeats from the question is not its answer.
    is_worked = "=" in answer or any(has_number(word) for word in set(words(answer)) - asked)
    if is_number(final) or (has_number(question) and is_worked):
        is_whole = final == answer or not has_number(final) or "\\boxed" in answer
        is_final = is_whole and parse_reply(record["response"] or "").is_labelled
        if numbers := stated_numbers(answer if is_whole else final, is_final):
            return "number", *numbers
    said = tuple(word for word in words(final) if word not in _FILLERS)
    return frozenset(said) - asked or said
