"""Whether two replies to one question give the same answer. It uses no accepted answer."""

from collections.abc import Sequence

from conftuner_trl.grading.choice import find_option
from conftuner_trl.grading.match import match
from conftuner_trl.grading.number import find_number, is_expression, number_is_right
from conftuner_trl.grading.quantities import is_number
from conftuner_trl.grading.rules import options_of
from conftuner_trl.grading.words import ARTICLES, PUNCTUATION, words
from conftuner_trl.grading.yesno import read_yes_no
from conftuner_trl.prompting.final_answer import final_answer
from conftuner_trl.prompting.replies import parse_reply
from conftuner_trl.records import Record

# A longer answer is a sentence, of which `match` would accept a part that lacks the answer.
_PHRASE_WORDS = 4
_FILLERS = {*ARTICLES, *PUNCTUATION, *words("is are was were it of in by than")}


def by_answer(replies: Sequence[Record]) -> list[list[Record]]:
    """The replies to one question, in groups that agree. A reply joins the first group that it all agrees with."""
    groups: list[list[Record]] = []
    for reply in replies:
        group = next((group for group in groups if all(agree(reply, other) for other in group)), None)
        if group is None:
            groups.append(group := [])
        group.append(reply)
    return groups


def agree(one: Record, other: Record) -> bool:
    """Whether a grader would accept one reply, with the other's answer as the reference."""
    question, finals = one.get("question") or "", [final_answer(reply["answer"]) for reply in (one, other)]
    if finals[0] == finals[1]:
        return True
    if options := options_of(one):
        first, second = (find_option(reply["answer"], options).plain for reply in (one, other))
        return first is not None and first == second
    if any(verdicts := list(map(read_yes_no, finals))):
        return verdicts[0] == verdicts[1]
    if any(map(_is_a_sum, (one, other))):
        wants_maths = any(is_expression(final) and "=" not in final for final in finals)
        first, second = (_result(reply, wants_maths) for reply in (one, other))
        return first is not None and second is not None and number_is_right(first, [second])
    shorter, longer = sorted(finals, key=len)
    new_words = set(words(shorter)) - set(words(question)) - _FILLERS
    if not new_words:  # it picks among the question's own words, so only their order tells
        return words(longer)[: len(words(shorter))] == words(shorter)
    return match(longer, [shorter], question) and (
        len(words(shorter)) <= _PHRASE_WORDS or new_words <= {*words(longer)}
    )


def _is_a_sum(reply: Record) -> bool:
    """Whether the reply is a bare number or expression, or shows working."""
    final = final_answer(reply["answer"]).strip(" .")
    return (
        is_number(final) or is_expression(final) or any(sign in (reply["response"] or "") for sign in ("=", "\\boxed"))
    )


def _result(reply: Record, wants_maths: bool) -> str | None:
    is_labelled = parse_reply(reply["response"] or "").is_labelled
    return find_number(reply["answer"], reply.get("question") or "", is_labelled, wants_maths).plain
