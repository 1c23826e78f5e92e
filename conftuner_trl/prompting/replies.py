"""Take the answer and the stated confidence out of a model's reply."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from conftuner_trl.prompting.final_answer import corrected_answer
from conftuner_trl.prompting.json_replies import Structure, calls_in, json_object, json_values
from conftuner_trl.prompting.scales import SCALES
from conftuner_trl.prompting.thoughts import after_thinking, is_thinking

_MARKUP = r"[*_`]{0,4}"
# The cue may name its scale, as in "Confidence (0-100):".
_CUE = re.compile(
    rf"[*_`(\[]{{0,4}}(?<![^\W_])confidence(?: level| score)?(?: ?\((?:[01] ?(?:[-–]|to) ?(?P<top>\d{{1,3}}))?%?\))?"
    rf"{_MARKUP}[ \t]*[:=：]{_MARKUP}",
    re.I,
)
# Another cue, but only on the last line and after a labelled answer: elsewhere it may be what was asked for.
_PROBABILITY = re.compile(rf"^{_MARKUP}probability{_MARKUP}:{_MARKUP}(?=[^\n]{{1,12}}\s*\Z)", re.I | re.M)
_LOOP_CHARACTERS, _LOOP_REPEATS = 60, 3
# Maths that is set off on lines of its own.
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.S)
_NUMBER = r"\d{1,3}(?:[.,]\d+)?|\.\d+"
_VALUE = re.compile(
    rf"[\s*_`~$]*(?:\\\()?(?:(?:about|around|roughly|approximately) )?(?:(?P<word>low|medium|high)\b|"
    rf"(?>(?P<number>{_NUMBER})){_MARKUP}(?>[ \t]*(?:(?P<percent>\\?[%％]|per ?cent)|"
    rf"(?:/|out of)[ \t]*(?P<total>\d{{1,4}})))?+"
    rf"(?![^\W_]|[ \t]*(?:[-–]|to )[ \t]*\d))",
    re.I,
)
# What follows a number in a line of working. One with no unit may also count something, as in "20 candies".
_ARITHMETIC = re.compile(r"[ \t]*(?:[-+*x×÷=]|of)[ \t]*\$?\d")
_COUNTED = re.compile(r"[ \t]+(?!(?:as|based|because|but|given|since)\b)[^\W\d_]")
_LABEL = re.compile(
    rf"(?:(?<![^\W_])(?<!incorrect )(?<!wrong )(?<!long )answer{_MARKUP}[ \t]*[:：]|^A:|^{_MARKUP}guess{_MARKUP}:|"
    rf"^####(?= *[-$\d])|^[#*]{{1,4}} ?(?:final )?answer\**$){_MARKUP}",
    re.I | re.M,
)
# A sentence that ends in the word, as "Here is how to find the answer:" does, may only announce the working.
_ANNOUNCES = re.compile(r"\w (?:the|an?|my|your)(?! final| correct)(?: [\w-]+)? \Z")
_PHRASE_WORDS = 4
# What may stand around JSON: a code fence, or a chat template's tags for a call.
_WRAPPING = re.compile(r"(?:\s|```(?:json)?|</?\|?\w+\|?>|\[TOOL_CALLS\])*+", re.I)
_NEXT_QUESTION = re.compile(rf"^{_MARKUP}(?:(?:question|q)(?: ?[2-9])?|user|human){_MARKUP}:", re.I | re.M)


@dataclass(frozen=True)
class Reply:
    """The parts of a reply.

    Attributes:
        body: the reply up to its confidence line, thinking included: the text that the confidence is about.
        answer: what follows the last `Answer:`, or any later correction of it. Else the body after any thinking.
        confidence: from 0 to 1, if a valid one was stated.
        is_labelled: whether the answer had such a label.
    """

    body: str
    answer: str
    confidence: float | None
    is_labelled: bool = False


def parse_reply(response: str, scale: str = "percent") -> Reply:
    """Read the last answer and the last confidence. Thinking, and questions the model asks itself, don't count."""
    text = after_thinking(response)
    thought = response[: len(response) - len(text)]
    if is_thinking(response):
        return Reply(response.rstrip(), "", None)
    if stated := _from_json(text, scale):
        return Reply(response.rstrip(), *stated, is_labelled=True)
    if is_data(text):
        return Reply(response.rstrip(), text.strip(), None)
    text = _before_invented_question(text)

    labels = list(_LABEL.finditer(text.partition("\nReflection:")[0]))  # SaySelf's reflection quotes other answers
    cues = list(_CUE.finditer(text)) or list(_PROBABILITY.finditer(text, labels[-1].end() + 2) if labels else ())
    labels = [label for label in labels[-1:] if not _announces_working(label)]
    start = labels[-1].end() if labels else 0
    end = next((cue.start() for cue in cues if cue.start() >= start), len(text))
    answer = text[start:end].strip()
    if labels:
        line, _, afterwards = answer.partition("\n")
        if text.startswith("\n", start) and len(line.split()) > _PHRASE_WORDS:  # a heading, over a paragraph
            line = answer.partition("\n\n")[0]
        correction = corrected_answer(afterwards.partition("Reflection:")[0])
        answer = correction or (display[0] if (display := _DISPLAY.match(answer)) else line)
    elif cues and not answer:  # the confidence came first, and the answer has no label
        answer, end = text[cues[-1].end() :].partition("\n")[2], len(text)
    if tagged := re.search(r"<answer>([^<]+)</answer>", answer):
        answer = tagged[1]
    # The word may come up again, as in "Reason for my confidence: ...".
    values = (
        _read_value(found, scale, cue.groupdict().get("top"))
        for cue in reversed(cues)
        if (found := _VALUE.match(text, cue.end())) and not _is_working(found)
    )
    confidence = next(values, None)
    return Reply((thought + text[:end]).rstrip(), answer.strip(" \t\r\n*_`"), confidence, bool(labels))


def _announces_working(label: re.Match[str]) -> bool:
    text = label.string
    follows = _CUE.split(text[label.end() :], 1)[0].strip()
    return "\n" in follows and bool(_ANNOUNCES.search(text[max(0, label.start() - 40) : label.start()]))


def _before_invented_question(text: str) -> str:
    """The text up to a question that the model went on to ask itself, once it had answered.

    A question that opens the reply, or follows a line that ends in a colon, only repeats what was asked.
    """
    questions = list(_NEXT_QUESTION.finditer(text))
    if questions and text[: questions[0].start()].rstrip("*_ \t\r\n")[-1:] in ("", ":"):
        answered = _CUE.search(text) or _LABEL.search(text)
        questions = [found for found in questions if answered and found.start() > answered.start()]
    return text[: questions[0].start()] if questions else text


def is_cut_short(record: Mapping[str, Any]) -> bool:
    """Whether a token limit ended the reply before it had its say. One that was repeating itself had no more to say."""
    if record.get("reply_failure") == "cut_off":
        return True
    return record.get("hit_token_limit") is True and not is_looping(record.get("response") or "")


def has_ended(record: Mapping[str, Any]) -> bool:
    """Whether the model ended its reply itself, or had stated its confidence by the token limit."""
    return not (record.get("hit_token_limit") or record.get("reply_failure"))


def is_looping(text: str) -> bool:
    """Whether a reply ends by repeating itself."""
    return len(text) >= _LOOP_CHARACTERS and text.count(text[-_LOOP_CHARACTERS:]) >= _LOOP_REPEATS


def structure_of(response: str) -> Structure:
    """The reply's JSON or tool calls, apart from any in its thinking."""
    return Structure.of(response, len(response) - len(after_thinking(response)))


def is_data(response: str) -> bool:
    """Whether a program will parse the reply, so that no line may follow it: it is JSON alone, or a tool call."""
    text = after_thinking(response)
    if not (values := list(json_values(text))) or not _WRAPPING.fullmatch(text, values[-1].end):
        return False
    gaps = zip((0, *(value.end for value in values)), (value.start for value in values), strict=False)
    return all(_WRAPPING.fullmatch(text[start:end].strip(",")) for start, end in gaps) or bool(calls_in(values[-1]))


def _from_json(text: str, scale: str) -> tuple[str, float | None] | None:
    """The answer and the confidence of a reply that is one JSON object with an `answer`."""
    is_json = text.strip().removeprefix("```json").strip("`\n ").startswith("{")
    fields = {key.casefold(): value for key, value in (json_object(text) or {}).items()} if is_json else {}
    if "answer" not in fields:
        return None
    return str(fields["answer"]), _read_value(_VALUE.match(str(fields.get("confidence"))), scale)


def without_stated_confidence(response: str) -> str:
    """The reply without its `Confidence:` and the number after it. Any prose after the cue stays."""
    return re.sub(rf"{_CUE.pattern}[ \t]*[\d.,/%％]*", "", response, flags=re.I).strip()


def _is_working(found: re.Match[str]) -> bool:
    """Whether the number is a step of a sum, which a small model may write after the cue, and no confidence."""
    text, end = found.string, found.end()
    is_bare = bool(found["number"]) and not (found["percent"] or found["total"])
    is_money = found[0].count("$") == 1 and not text.startswith("$", end)
    return bool(_ARITHMETIC.match(text, end) or (is_bare and (is_money or _COUNTED.match(text, end))))


def _read_value(found: re.Match[str] | None, scale: str, named_top: str | None = None) -> float | None:
    if not found:
        return None
    words = SCALES["words"]
    if found["word"]:
        return words.values[words.spellings.index(found["word"].lower())] if scale == "words" else None
    number = float(found["number"].replace(",", "."))
    if found["percent"]:
        top = 100
    elif found["total"]:
        top = int(found["total"])
    elif not found["number"].isdigit() and number <= 1:
        top = 1
    elif named_top:
        top = int(named_top)
    elif scale in ("0-9", "1-10"):
        top = int(scale[2:])
    elif number == 1:
        return None  # 1% or certainty
    else:
        top = 100
    if not top or number > top:
        return None
    # Where a word was asked for, a number must not be scored as if there were more than three levels.
    return words.values[words.nearest(number / top)] if scale == "words" else number / top
