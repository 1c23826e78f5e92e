"""Find the option, or the class, that a reply picks."""

import re
from collections.abc import Collection, Mapping

from conftuner_trl.grading.candidates import Candidates, boxed, declines, sentences
from conftuner_trl.grading.match import is_denied
from conftuner_trl.grading.maths import without_text_commands
from conftuner_trl.grading.quantities import is_number
from conftuner_trl.grading.words import ARTICLES, PUNCTUATION, words
from conftuner_trl.prompting.final_answer import final_answer

LETTERS = "ABCDEFGHIJ"
_OPTION = re.compile(r"(?:^|(?<=\s))\(?([A-J])[.):]\s+(.+?)(?=\s+\(?[A-J][.):]\s|$)", re.M)
_MARKUP = " \n.:()[]{}*_`'\"$"
_JOINS = {"or", "and"}


def options_in(question: str) -> dict[str, str]:
    """The lettered options that a question lists, if it lists any."""
    options = dict(_OPTION.findall(question))
    return options if {"A", "B"} <= set(options) else {}


def find_option(answer: str, options: Mapping[str, str]) -> Candidates:
    """The label of the option that the reply picks. `options` holds each option's text by its label.

    The parts of the reply are tried from the most to the least decisive: its box, its "the answer is", its first
    sentence, and all of it. The first part that names one option settles it.
    """
    final = final_answer(answer)
    listed = rf"(?m)^[ \t*_#(\[-]*({'|'.join(map(re.escape, options))})[.):\]]"
    is_walk = len(set(re.findall(listed, final))) > 1  # through the options, so it opens with no answer
    if "=" in final and not is_walk and all(map(is_number, options.values())):
        final = final.rpartition("=")[2]  # the working holds other options' numbers
    opening = [] if is_walk else sentences(final)[:1]
    for part in filter(None, [boxed(answer), *opening, final, answer]):
        named = _named_options(without_text_commands(part), options)
        if len(named) == 1:
            return Candidates.only(named.pop())
        if named and _is_only_a_list(part, options):
            return Candidates()
    if not answer.strip() or declines(answer):
        return Candidates()
    written = {f" {label}. {text}".rstrip(" ."): label for label, text in options.items()}
    return Candidates({**written, " none of them": None}, "So the option that I chose is")


def find_class(answer: str, classes: Collection[str]) -> Candidates:
    """The class that the reply names. A reply that names none has given no answer."""
    texts = {name: name for name in classes}
    for part in (final_answer(answer), answer):
        named = _whole_text(part, texts) or _named_by_text(part, texts)
        if len(named) == 1:
            return Candidates.only(named.pop())
    if not named or _is_only_a_list(answer, texts):
        return Candidates()
    return Candidates({f" {name}.": name for name in sorted(named)}, "So the class that I chose is")


def _named_options(text: str, options: Mapping[str, str]) -> set[str]:
    """The labels of the options that the text names and doesn't deny. Copies of an option count as its first."""
    bare = text.strip(_MARKUP)
    named = (
        {bare}.intersection(options)
        or _whole_text(text, options)
        or {label for label in options if label.casefold() == bare.casefold()}
        or _labels(text, options)
        or _named_by_text(text, options)
    )
    first_copy = {text or label: label for label, text in reversed(list(options.items()))}
    return {first_copy[options[label] or label] for label in named}


def _labels(text: str, options: Mapping[str, str]) -> set[str]:
    """The labels that the text sets off as labels, as in "B. wind", "(B)", "option B" and "it is B, not C".

    So the C of "vitamin C" is none, and nor is the 1 of "1 day".
    """
    label = "|".join(map(re.escape, options))
    # Before a word, "A" may be an article and "1" a count.
    alone = rf"(?![AI\d] [A-Z])(?:{label})(?![\w'-]|\.\w| (?!(?:or|and|is|because|as|since)\b)[a-z])"
    set_off = rf"^[ \t*_#(\[-]*(?:(?i:{label})(?=[.):\]][\s*]|[.):\]]$)|{alone})"
    lead = r"(?:\b(?i:is|be|choose|pick|select|with)|:|['’]s\b)[\s*_(\[\"']+"
    set_off += rf"|(?<!not )\b(?i:option|choice|letter|answer)[\s*_(:]+(?:{label})\b|{lead}{alone}"
    set_off += rf"|(?<!not )(?:\((?:{label})\)|\*\*{alone})"
    with_text = (rf"{re.escape(key)}(?=[.):]+[\s*]*(?i:{re.escape(own[:20])}))" for key, own in options.items() if own)
    set_off += "".join(rf"|(?<!not )(?<![\w.]){pattern}" for pattern in with_text)
    more = rf"(?:[)*]*(?:, ?| ?/ ?|,? or |,? and )[(*]*{alone})*"
    found = re.findall(rf"(?:{set_off}){more}(?![)*]* is (?:not|wrong|incorrect))", text, re.M)
    return {key for key in options for part in found if re.search(rf"(?<!\w){re.escape(key)}(?!\w)", part, re.I)}


def _whole_text(answer: str, texts: Mapping[str, str]) -> set[str]:
    """The keys whose text is the whole answer. Spaces never count, and letter case only where it tells them apart."""
    bare = {key: "".join(text.strip(_MARKUP).split()) for key, text in texts.items() if text}
    said = "".join(answer.strip(_MARKUP).split())
    exact = {key for key, text in bare.items() if text == said}
    return exact or {key for key, text in bare.items() if text.casefold() == said.casefold()}


def _named_by_text(answer: str, texts: Mapping[str, str]) -> set[str]:
    """The keys whose text the answer holds and doesn't deny. A longer text hides a shorter one inside it."""
    said, named, wanted_by_key = _content(answer), set(), {key: _content(text) for key, text in texts.items()}
    for wanted in sorted(wanted_by_key.values(), key=len, reverse=True):
        for start in range(len(said) - len(wanted) + 1 if wanted else 0):
            places = range(start, start + len(wanted))
            if said[start : places.stop] == wanted:
                if not is_denied(said, places, wanted):
                    alike = {other for other, content in wanted_by_key.items() if content == wanted}
                    exact = {k for k in alike if re.search(rf"(?<!\w){re.escape(texts[k])}(?!\w)", answer)}
                    named |= exact or alike
                said[start : places.stop] = ["<taken>"] * len(wanted)
    return named


def _is_only_a_list(text: str, options: Mapping[str, str]) -> bool:
    """Whether the text offers several options, and says nothing that could choose among them."""
    return set(_content(text)) <= _JOINS | {"either", "both"} | set(words(" ".join([*options, *options.values()])))


def _content(text: str) -> list[str]:
    """The words without articles. An "a" before a pause is a name, as in "vitamin A"."""
    found = words(re.sub(r"(?<=\w )A\b(?! [a-z])|(?<=[a-z] )A\b", "a0", text))
    return [word for word in found if word not in PUNCTUATION | ARTICLES]
