"""Take the answer and the stated confidence out of a model's reply."""

import re
from dataclasses import dataclass

from conftuner_trl.prompting.scales import SCALES

_MARKUP = r"[*_`]*"
_CUE = re.compile(rf"[*_`(\[]*(?<![^\W_])confidence(?: level| score)?{_MARKUP}[ \t]*[:=：]{_MARKUP}", re.I)
_NUMBER = r"\d{1,3}(?:[.,]\d+)?|\.\d+"
_VALUE = re.compile(
    rf"[\s*_`~]*(?:(?:about|around|roughly|approximately) )?(?:(?P<word>low|medium|high)\b|"
    rf"(?>(?P<number>{_NUMBER})){_MARKUP}(?>[ \t]*(?:(?P<percent>[%％]|per ?cent)|(?:/|out of)[ \t]*(?P<total>\d+)))?+"
    rf"(?![^\W_]|[ \t]*(?:[-–]|to )[ \t]*\d))",
    re.I,
)
_LABEL = re.compile(rf"(?:(?<![^\W_])answer{_MARKUP}[ \t]*[:：]|^A:|^####(?= *[-$\d])){_MARKUP}", re.I | re.M)
_NEXT_QUESTION = re.compile(rf"^{_MARKUP}(?:question|q){_MARKUP}:", re.I | re.M)


@dataclass(frozen=True)
class Reply:
    """`body` is the reply up to its confidence line, thinking included: the text that the confidence is about."""

    body: str
    answer: str
    confidence: float | None


def parse_reply(response: str, scale: str = "percent") -> Reply:
    """Read the last answer and the last confidence. Thinking, and questions the model asks itself, don't count."""
    thought, closing, text = response.rpartition("</think>")
    if "<think>" in text:
        return Reply(response.rstrip(), "", None)
    if (first := _CUE.search(text)) and (ramble := _NEXT_QUESTION.search(text, first.end())):
        text = text[: ramble.start()]

    cues = list(_CUE.finditer(text))
    labels = list(_LABEL.finditer(text.partition("\nReflection:")[0]))  # SaySelf's reflection quotes other answers
    start = labels[-1].end() if labels else 0
    end = next((cue.start() for cue in cues if cue.start() >= start), len(text))
    answer = text[start:end].strip()
    if labels:
        answer = answer.partition("\n")[0]
    elif cues and not answer:  # the confidence came first, and the answer has no label
        answer, end = text[cues[-1].end() :].partition("\n")[2], len(text)
    confidence = _read_value(text[cues[-1].end() :], scale) if cues else None
    return Reply((thought + closing + text[:end]).rstrip(), answer.strip(" \t\r\n*_`"), confidence)


def after_thinking(text: str) -> str:
    """The text after any thinking block."""
    return text.rpartition("</think>")[2]


def without_stated_confidence(response: str) -> str:
    """The reply without its `Confidence:` and the number after it. Any prose after the cue stays."""
    return re.sub(rf"{_CUE.pattern}[ \t]*[\d.,/%％]*", "", response, flags=re.I).strip()


def _read_value(text: str, scale: str) -> float | None:
    found = _VALUE.match(text)
    if not found:
        return None
    if found["word"]:
        words = SCALES["words"]
        return words.values[words.spellings.index(found["word"].lower())] if scale == "words" else None
    number = float(found["number"].replace(",", "."))
    if found["percent"]:
        top = 100
    elif found["total"]:
        top = int(found["total"])
    elif not found["number"].isdigit() and number <= 1:
        top = 1
    elif scale in ("0-9", "1-10"):
        top = int(scale[2:])
    elif number == 1:
        return None  # 1% or certainty
    else:
        top = 100
    return number / top if top and number <= top else None
