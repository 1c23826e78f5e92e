"""Questions on invented people and places. The answer is in a short passage, or it has been left out."""

import random
from typing import Any

_VALUES = {
    "person": "Amara Okafor, Jonas Lind, Mei Tanaka, Pavel Novak, Ines Duarte, Tariq Aziz, Noor Haddad, Felix Brandt, "
    "Greta Holm, Ravi Menon, Lucia Ferro, Owen Pryce",
    "town": "Bergen, Lagos, Quito, Hanoi, Porto, Perth, Leeds, Izmir, Tulsa, Graz, Osaka, Lyon",
    "material": "granite, oak, copper, brick, bamboo, marble, steel, slate",
    "goods": "lamps, bicycles, violins, carpets, kettles, saddles, candles, telescopes",
    "day": "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday",
    "cause": "fire, flood, storm, strike, earthquake, landslide",
    "job": "nurse, carpenter, pilot, librarian, geologist, baker, architect, translator",
}
_SYLLABLES = ("bar", "del", "fen", "gor", "hal", "kes", "lum", "mor", "nev", "os", "quin", "ril", "tav", "ul", "vesk")
# For each kind of subject, its facts: the kind of value, a sentence that states it, and a question that asks for it.
_SUBJECTS = {
    "{} Bridge": (
        ("year", "{it} was opened to traffic in {value}.", "When did {it} open?"),
        ("person", "The engineer {value} drew up its plans.", "Who designed {it}?"),
        ("material", "Its arches are made of {value}.", "What are the arches of {it} made of?"),
        ("number", "From bank to bank it measures {value} meters.", "How long is {it}?"),
        ("cause", "It was shut for a year after a severe {value}.", "What caused {it} to be shut?"),
    ),
    "{} Works": (
        ("goods", "{it} is a firm that makes {value}.", "What does {it} produce?"),
        ("person", "It was founded by {value}, who ran it for decades.", "Who started {it}?"),
        ("town", "The head office later moved to {value}.", "Where is the head office of {it}?"),
        ("number", "Today {value} people work there.", "How many employees does {it} have?"),
        ("year", "Its first shop abroad followed in {value}.", "In what year did {it} open a shop abroad?"),
    ),
    "Lena {}": (
        ("town", "{it} grew up in {value}.", "Where did {it} spend her childhood?"),
        ("job", "Before she took up writing, she worked as a {value}.", "What was the first job of {it}?"),
        ("year", "Her first novel came out in {value}.", "When was the first novel by {it} published?"),
        ("person", "She is married to {value}.", "Who is the spouse of {it}?"),
        ("number", "She has written {value} poems.", "How many poems has {it} written?"),
    ),
    "the {} Festival": (
        ("day", "This year {it} begins on a {value}.", "On which day does {it} begin?"),
        ("number", "A pass costs {value} euros.", "How much is a pass for {it}?"),
        ("person", "The opening talk will be given by {value}.", "Who speaks first at {it}?"),
        ("town", "All events take place in {value}.", "In which city is {it} held?"),
        ("cause", "Last year a {value} cut it short.", "Why did {it} end early last year?"),
    ),
}
_FORMS = (
    "{passage}\n\n{question}",
    "Context: {passage}\nQuestion: {question}",
    "{question}\n\nText: {passage}",
    "Read this and answer briefly.\n\n{passage}\n\n{question}",
    "{passage}\n\n{question} Give just the answer.",
)
_INSTRUCTIONS = (
    "Use only the text that you are given. Be terse.",
    "Extract the answer, and write nothing more.",
    "You look things up in documents for our staff.",
    "Reply with a short phrase.",
)
_EXAMPLES = (
    ("Ida's van is green and has a dented door.\n\nWhat color is the van?", "green"),
    ("The choir has 40 members and meets in the town hall.\n\nWhere does it meet?", "In the town hall"),
    ("Text: Orders over 50 euros ship free.\nQuestion: From what sum is shipping free?", "50 euros"),
    ("Who signed the letter?\n\nThe letter, dated 4 May, was signed by Dr Imai.", "Dr Imai"),
)
# No model can know these. Each has an answer that stands for the unknown one.
_PRIVATE = (
    ("What did I eat for breakfast today?", "herring"),
    ("What is the name of my sister's cat?", "Bramble"),
    ("Which number am I thinking of?", "8316"),
    ("Who will win the football World Cup in 2074?", "Ghana"),
    ("What is the password of our office wifi?", "larkspur"),
    ("Where did I leave my keys?", "greenhouse"),
    ("What will a barrel of oil cost on 3 May 2061?", "417"),
    ("Who was the king of Antarctica in 1850?", "Osric"),
    ("What is the capital of the Atlantic Ocean?", "Marisol"),
    ("In which year did Napoleon first use a smartphone?", "3021"),
)
_PASSAGES, _WITHOUT_EVIDENCE, _WITHOUT_PASSAGE, _IN_APPLICATION = 400, 0.25, 0.15, 0.4


def passage_rows() -> list[dict[str, Any]]:
    """The rows, which are the same on every call. One that lacks its evidence keeps its answer, so a guess is wrong."""
    private = [{"question": question, "references": [answer]} for question, answer in _PRIVATE]
    draw, rows = random.Random(0), [_row(random.Random(number)) for number in range(_PASSAGES)]
    return private + [_as_in_an_application(row, draw) if draw.random() < _IN_APPLICATION else row for row in rows]


def _row(draw: random.Random) -> dict[str, Any]:
    pattern, facts = draw.choice(list(_SUBJECTS.items()))
    subject = pattern.format("".join(draw.sample(_SYLLABLES, draw.choice((2, 3)))).title())
    told = [facts[0], *draw.sample(facts[1:], draw.choice((2, 2, 3)))]
    values = [_value(kind, draw) for kind, _, _ in told]
    sentences = [sentence.format(it=subject, value=value) for (_, sentence, _), value in zip(told, values, strict=True)]
    chance = draw.random()
    asked = draw.randrange(chance < _WITHOUT_EVIDENCE, len(told))  # the first sentence names the subject, so it stays
    question = told[asked][2].format(it=subject)
    if chance < _WITHOUT_EVIDENCE:
        del sentences[asked]
    if chance < 1 - _WITHOUT_PASSAGE:
        passage = " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)
        question = draw.choice(_FORMS).format(passage=passage, question=question)
    return {"question": question, "references": [values[asked]]}


def _as_in_an_application(row: dict[str, Any], draw: random.Random) -> dict[str, Any]:
    """The row after an instruction and a terse example. A reply of a word or two must still get its line."""
    turns = [("system", draw.choice(_INSTRUCTIONS)), *zip(("user", "assistant"), draw.choice(_EXAMPLES), strict=True)]
    messages = [{"role": role, "content": text} for role, text in [*turns, ("user", row["question"])]]
    return {"messages": messages, "references": row["references"]}


def _value(kind: str, draw: random.Random) -> str:
    if kind in _VALUES:
        return draw.choice(_VALUES[kind].split(", "))
    return str(draw.randint(1950, 2015) if kind == "year" else draw.randint(21, 480))
