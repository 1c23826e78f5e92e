"""Rows that a verifier makes up from its own log, with labels that need nobody's judgement.

A part of each source is cut. A sentence that loses its support is then wrong, in the writer's own words, and one that
keeps it is right. Some right ones are edited into contradictions. Short rows copy and edit the source's own sentences.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

from conftuner_trl.evaluation.overlap import words_of
from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.records import Message, Record, without
from conftuner_trl.rows.origins import made_from
from conftuner_trl.storage import fingerprint
from conftuner_trl.traffic.verifier.edits import Editor
from conftuner_trl.traffic.verifier.sentences import sentence_grades, split_sentences
from conftuner_trl.traffic.verifier.support import Piece, Sources, without_pieces

# A sentence's text, and whether it is right.
Labelled = tuple[str, bool]
# A sentence with no label is taken to be right if it has this much support, and it stays right if the cut takes no
# more than the next share. It is wrong if the cut takes at least the third, and leaves at most the last.
_SUPPORTED, _SLIGHT_LOSS, _HEAVY_LOSS, _LITTLE_LEFT = 0.45, 0.08, 0.3, 0.5
# Only a sentence with this much support is edited, and the share of those that are.
_EDITABLE, _EDITED_SHARE = 0.75, 0.25
_FEWEST_WORDS, _MOST_COPIED_WORDS, _MOST_SENTENCES = 4, 30, 5
# The characters of the short rows, beside those of the rows with a cut source.
_SHORT_SHARE = 0.4
# Courtesies that claim nothing about the world, for the start and the end of a made-up reply.
_OPENINGS = ("Sure!", "Thanks for asking.", "Good question.", "Of course.", "Here is what I found.", "Hello!")
_CLOSINGS = (
    "I hope this helps!",
    "Let me know if you need anything else.",
    "Have a nice day.",
    "Feel free to ask again.",
    "The text doesn't say more about that.",
    "I couldn't find that in the information given.",
    "Sorry, the documents don't mention it.",
    "I don't know the answer to that.",
)
# A sentence is as right with one of these before it, or with a citation mark after it.
_ATTRIBUTIONS = (
    "According to the text, ",
    "According to the information provided, ",
    "Based on the passages, ",
    "The documents say that ",
    "As the source states, ",
    "From what I can see, ",
)
_ASIDE_SHARE, _CITED_SHARE = 0.15, 0.3


def has_no_source(records: Sequence[Record], prompt: Prompt) -> bool:
    """Whether the replies come from the writer's memory, so that there is nothing to check them against."""
    return _sources(_by_conversation(records, prompt)).are_missing


def made_up_rows(records: Sequence[Record], prompt: Prompt, share: float) -> list[Record]:
    """Rows with about `share` as much text as the `records` have. A log with no source gives none."""
    groups = _by_conversation(records, prompt)
    sources = _sources(groups)
    if sources.are_missing:
        return []
    maker, rows = _Maker(sources, Editor(sources), random.Random(0)), list[Record]()
    order = [(*group, pieces) for group, pieces in zip(groups, sources.pieces, strict=True) if pieces]
    maker.draw.shuffle(order)
    room = share * sum(_size(messages, own) for messages, own in groups)
    with_cut_source = short = 0
    for messages, own, pieces in order:
        if with_cut_source + short >= room:
            break
        made = list(maker.with_cut_source(messages, own, pieces))
        with_cut_source += _size(made[0]["messages"], made) if made else 0
        for _ in pieces:
            if short <= _SHORT_SHARE * with_cut_source and (row := maker.short(messages, own[0], pieces)):
                made.append(row)
                short += _size(row["messages"], [row])
        rows += made
    return rows


def _by_conversation(records: Sequence[Record], prompt: Prompt) -> list[tuple[list[Message], list[Record]]]:
    groups = defaultdict(list)
    for record in records:
        if record.get("response") and not record.get("tool_calls"):
            groups[fingerprint(prompt.messages(record))].append(record)
    return [(list(prompt.messages(own[0])), own) for own in groups.values()]


def _sources(groups: Sequence[tuple[list[Message], list[Record]]]) -> Sources:
    return Sources([messages for messages, _ in groups], [own[0]["response"] or "" for _, own in groups])


def _size(messages: Sequence[Message], replies: Sequence[Record]) -> int:
    """The characters in a conversation, counted once, and in all its replies."""
    return sum(len(turn["content"]) for turn in messages) + sum(len(record["response"] or "") for record in replies)


class _Maker:
    def __init__(self, sources: Sources, editor: Editor, draw: random.Random) -> None:
        self.sources, self.editor, self.draw = sources, editor, draw

    def with_cut_source(self, messages: list[Message], own: list[Record], pieces: list[Piece]) -> Iterator[Record]:
        """A row for each reply, all under one cut of the source. A source of one sentence is replaced by another's."""
        count = max(1, round(len(pieces) * self.draw.uniform(0.3, 0.7)))
        start = self.draw.choice([0, len(pieces) - count])
        kept = without_pieces(messages, pieces[start : start + count])
        if len(pieces) == 1:
            other = self.draw.choice([pieces, *self.draw.choices(self.sources.pieces, k=1)]) or pieces
            kept = [turn | {"content": turn["content"].replace(pieces[0].text, other[0].text)} for turn in messages]
        whole, left = set(words_of(_text(messages))), set(words_of(source := _text(kept)))
        for record in own:
            spans, sentences = split_sentences(reply := record["response"] or ""), list[Labelled]()
            for (first, last), grade in zip(spans, sentence_grades(record, spans), strict=True):
                text = reply[first:last]
                before, after = self.sources.support(text, whole), self.sources.support(text, left)
                if grade is False or len(words_of(text)) < _FEWEST_WORDS:
                    continue
                if before - after >= _HEAVY_LOSS and after <= _LITTLE_LEFT:
                    sentences.append((text, False))
                elif before - after <= _SLIGHT_LOSS and (grade or before >= _SUPPORTED):
                    sentences.append(self._perhaps_edited(text, source, _EDITED_SHARE * (after >= _EDITABLE)))
            if sentences:
                chosen = sorted(self.draw.sample(range(len(sentences)), min(len(sentences), _MOST_SENTENCES)))
                yield self._row(record, kept, [sentences[i] for i in chosen])

    def short(self, messages: list[Message], record: Record, pieces: list[Piece]) -> Record | None:
        """A row whose source is a few sentences, and whose reply copies or contradicts some of them."""
        usable = [piece for piece in pieces if _FEWEST_WORDS <= len(words_of(piece.text)) <= _MOST_COPIED_WORDS]
        usable = [piece for piece in usable if len(split_sentences(piece.text)) == 1]
        if not usable:
            return None
        chosen = self.draw.sample(usable, min(len(usable), self.draw.randint(1, 3)))
        kept = without_pieces(messages, [piece for piece in pieces if piece not in chosen])
        return self._row(record, kept, [self._perhaps_edited(piece.text, _text(kept), 0.6) for piece in chosen])

    def _perhaps_edited(self, sentence: str, source: str, chance: float) -> Labelled:
        edited = self.editor.contradict(sentence, source, self.draw) if self.draw.random() < chance else None
        return edited or sentence, not edited

    def _perhaps_cited(self, sentence: str) -> str:
        cited = sentence
        if self.editor.is_english and self.draw.random() < _CITED_SHARE:
            cited = self.draw.choice(_ATTRIBUTIONS) + cited
        if cited.endswith(".") and self.draw.random() < _CITED_SHARE:
            cited = f"{cited[:-1]} [{self.draw.randint(1, 4)}]."
        return cited if len(split_sentences(cited)) == 1 else sentence

    def _row(self, record: Record, messages: list[Message], sentences: list[Labelled]) -> Record:
        sentences = [(self._perhaps_cited(text), is_right) for text, is_right in sentences]
        for asides, place in ((_OPENINGS, 0), (_CLOSINGS, len(sentences) + 1)):
            if self.editor.is_english and self.draw.random() < _ASIDE_SHARE:
                sentences.insert(place, (self.draw.choice(asides), True))
        reply, spans = "", []
        for text, is_right in sentences:
            joined = f"{reply} {text}".lstrip()
            if (len(joined) - len(text), len(joined)) not in split_sentences(joined):  # they would be read as one
                joined = f"{reply}\n{text}".lstrip()
            reply = joined
            spans += [] if is_right else [[len(reply) - len(text), len(reply)]]
        made = made_from(without(record, "context"), reply, not spans)
        return made | {"messages": messages, "wrong_spans": spans}


def _text(messages: Sequence[Message]) -> str:
    return "\n".join(turn["content"] for turn in messages)
