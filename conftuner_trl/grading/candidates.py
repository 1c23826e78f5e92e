"""What a rule finds in a reply: the one answer that it plainly gives, or several that it might be giving."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from conftuner_trl.records import Record

_DECLINES = re.compile(
    r"\b(?:(?:do not|don't|doesn't|does not|nobody|no one) knows?|"
    r"no (?:idea|information)|no way (?:to|of) (?:tell|know)|"
    r"(?:cannot|can't|unable to|impossible to|not possible to) (?:be )?(?:say|tell|answer|determine|know)|"
    r"(?:not enough|insufficient) information|not sure|none of the (?:above|options|choices))|^\W*unknown\W*$",
    re.I,
)
_UNABLE = re.compile(r"\b(?:unable|not able|cannot|can't|do not have|don't have)\b")


@dataclass(frozen=True)
class Candidates:
    """The answers that a reply may be giving. With none, it plainly gives no answer.

    Attributes:
        answers: each answer, by the text with which a model would name it after the `lead_in`. None is no answer.
        lead_in: what to add to the reply, so that its writer goes on to say which it gave. Empty if that is plain.
    """

    answers: Mapping[str, str | None] = field(default_factory=dict)
    lead_in: str = ""

    @classmethod
    def only(cls, answer: str) -> "Candidates":
        """The candidates of a reply that plainly gives this one answer."""
        return cls({answer: answer})

    @property
    def plain(self) -> str | None:
        """The answer, if the reply plainly gives one."""
        return None if self.lead_in else next(iter(self.answers.values()), None)


# Gives, for each record, the text among its candidates' with which a model goes on after the reply and the lead-in.
Clarifier = Callable[[Sequence[Record], Sequence[Candidates]], list[str]]


def declines(text: str) -> bool:
    """Whether the text says that it has no answer to give, or speaks only of its writer and what that can't do."""
    text = text.replace("’", "'")
    is_about_itself = all(re.match(r"(?:I|My|As an AI|Sorry)\b", sentence) for sentence in sentences(text))
    return bool(_DECLINES.search(text) or (is_about_itself and _UNABLE.search(text)))


def sentences(text: str) -> list[str]:
    """The text's lines and sentences. A full stop after a single letter or an item's number ends none."""
    parts = re.split(r"\n|(?<=[^\s(*]\S[.!?])\s+(?=[^a-z\s])|(?<=\s\d[.!?])\s+(?=[A-Z])", text)
    return [part.strip() for part in parts if part.strip()]


def boxed(text: str) -> str | None:
    """What the text's last `\\boxed{}` holds. Boxes that are joined by "and" or a comma hold one list."""
    held: list[str] = []
    for rest in reversed(text.split("\\boxed{")[1:]):
        depths = accumulate({"{": 1, "}": -1}.get(character, 0) for character in rest)
        end = next((i for i, depth in enumerate(depths) if depth < 0), len(rest))
        if held and not re.fullmatch(r"(?:and|,)(?:and)?(?:\w=)?", re.sub(r"[\s$\\()]", "", rest[end + 1 :])):
            break
        held.append(rest[:end])
    return ", ".join(reversed(held)) if held else None
