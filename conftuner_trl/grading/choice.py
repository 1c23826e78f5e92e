"""The `choice` and `label` graders, for a reply that must pick one of several options or classes."""

import re
from collections.abc import Collection, Mapping, Sequence

from conftuner_trl.grading.match import is_denied
from conftuner_trl.grading.words import ARTICLES, PUNCTUATION, fold, words

LETTERS = "ABCDEFGHIJ"
_OPTION = re.compile(r"(?:^|(?<=\s))\(?([A-J])[.):]\s+(.+?)(?=\s+\(?[A-J][.):]\s|$)", re.M)
_DENIED = r"(?<!not )(?<!n't )(?<!not \()(?<!not option )"


def options_in(question: str) -> dict[str, str]:
    """The lettered options that a question lists, if it lists any."""
    options = dict(_OPTION.findall(question))
    return options if {"A", "B"} <= set(options) else {}


def choice(answer: str, references: Sequence[str], options: Mapping[str, str]) -> bool:
    """Whether the answer picks a right option, and no other, by its label or its text.

    `options` holds each option's text by its label. If it is empty, any capital from A to J is a label.
    """
    options = options or dict.fromkeys(LETTERS, "")
    right = {key for reference in references for key in _picked(reference, options)}
    picked = _picked(answer, options)
    return len(picked) == 1 and picked <= right


def label(answer: str, references: Sequence[str], classes: Collection[str]) -> bool:
    """Whether the answer names a right class, and no other of the `classes`."""
    named = _named(answer, {name: name for name in {*classes, *references}})
    return bool(named) and named <= set(references)


def _picked(answer: str, options: Mapping[str, str]) -> set[str]:
    """The labels of the options that the answer picks, going by the plainest evidence that it has."""
    bare = answer.strip(" \n.:()[]*_`'\"$").casefold()
    if whole := {key for key in options if key.casefold() == bare}:
        return whole
    if whole := {key for key, text in options.items() if text and text.strip(" .").casefold() == bare}:
        return whole
    keys = "|".join(map(re.escape, options))
    labels = rf"(?:{keys})\b[)*]*(?:(?:, ?| ?/ ?|,? or |,? and )[(*]*(?:{keys})\b(?! [a-z]{{3}})[)*]*)*"
    # "A" and "I" are also words, so before another word they don't count.
    not_a_word = r"(?!(?:A|I) (?!(?:or|and|is|because)\b)[a-z]|I')"
    stated = re.findall(
        rf"(?i:answer)(?: is| would be)?[ :*(]+(?i:option )?{not_a_word}({labels}|(?i:{keys})\b(?! \w))", answer
    )
    opening = re.findall(rf"\A[\s*(]*(?i:option )?({labels}(?=[.):,]|\s-|\s\(|\s*$|\n)|(?i:{keys})(?=[.)] ))", answer)
    elsewhere = re.findall(
        rf"{_DENIED}(?<![\w°'-]){not_a_word}({labels})(?![\w'-]| is (?:not|wrong|incorrect))", answer
    )
    if mentions := stated[-1:] or opening or elsewhere:
        return {key for key in options for text in mentions if re.search(rf"(?i)\b{re.escape(key)}\b", text)}
    return _named(answer, options)


def _named(answer: str, texts: Mapping[str, str]) -> set[str]:
    """The keys whose text the answer holds and doesn't deny. A longer text hides a shorter one inside it."""
    if exact := {key for key, text in texts.items() if text and fold(text).strip() == fold(answer).strip(" .\n\"'")}:
        return exact
    said, named = _content(answer), set()
    for key, wanted in sorted(((key, _content(text)) for key, text in texts.items()), key=lambda pair: -len(pair[1])):
        for start in range(len(said) - len(wanted) + 1 if wanted else 0):
            places = range(start, start + len(wanted))
            if said[start : places.stop] == wanted:
                if not is_denied(said, places, wanted):
                    named.add(key)
                said[start : places.stop] = ["<taken>"] * len(wanted)
    return named


def _content(text: str) -> list[str]:
    return [word for word in words(text) if word not in PUNCTUATION | ARTICLES]
