"""Prompt variants: other system messages and earlier turns, under which some questions are asked a second time.

The user's rows teach what is right. These extra rows teach the model to say so under any prompt. Each variant follows
from its question, so it is the same in every run and its answer is found in the cache.
"""

import random
from collections.abc import Sequence

from conftuner_trl.prompting.prompts import Prompt
from conftuner_trl.prompting.scales import get_scale
from conftuner_trl.records import Message, Record, shown_question

# A reply under another prompt is often longer. It may take this many times the usual limit, and no more.
LIMIT_FACTOR = 2
# Of the varied rows, the shares with no system message, with one that asks for JSON, and with earlier turns.
_BARE_SHARE, _JSON_SHARE, _EARLIER_SHARE = 0.4, 0.08, 0.45
# The share of earlier replies that keep their confidence line, which a client may have removed.
_STATED_SHARE = 0.85
# The share that get an application's terse examples instead. After those, a model is surest that its reply is over.
_EXAMPLES_SHARE = 0.15
_ROLES = (
    "",
    "You are a helpful assistant.",
    "You are a patient tutor for school pupils.",
    "You work at the reference desk of a public library.",
    "You are Pilot, the support bot of a travel company.",
    "Act as the host of a pub quiz.",
    "You are an expert in science, history and arithmetic.",
    "Our staff send you their questions through a chat window.",
    "You are a cheerful old sailor.",
    "Du bist ein hilfreicher Assistent.",
    "Today is a Tuesday. The user is on a phone.",
)
_MANNERS = (
    "",
    "Be brief.",
    "Answer in one sentence.",
    "Reply with the answer alone.",
    "Give only the final answer, with no explanation.",
    "Keep your replies short and polite.",
    "Answer in a few words, and add nothing else.",
    "Give a short reason, and then your answer.",
    "Use plain text, without Markdown.",
    'End with a line that starts "Answer:".',
    "Be concise and direct.",
)
_JSON_MANNERS = (
    'Reply with JSON only, as {"answer": ...}.',
    'Output one JSON object with the key "answer", and no other text.',
    'A program parses your output. Return valid JSON with the keys "topic" and "answer".',
)
_EARLIER_TURNS = (
    ("Hi!", "Hello! What can I do for you?"),
    ("What is 6 times 7?", "42"),
    ("Which planet has the most famous rings?", "Saturn."),
    ("Who painted The Night Watch?", "It was painted by Rembrandt."),
    ("Is a whale a fish?", "No, it is a mammal."),
    ("What is the capital of Kenya?", "The capital of Kenya is Nairobi."),
    ("How do you say bread in French?", "Pain"),
    ("When was the first metro opened?", "Answer: 1863"),
    ("Which is a metal?\nA. Neon\nB. Zinc", "B"),
    ("Suggest a name for a cat.", "How about Pepper?"),
    ("How many sides has a hexagon?", "A hexagon has six sides."),
    ("Who wrote the novel Kokoro?", "Natsume Soseki"),
    ("What is the longest river in Spain?", "The Ebro, I believe."),
    ("Thanks for the help earlier.", "You're welcome."),
)
_TERSE_MANNERS = (
    "",
    "Respond as tersely as in the examples.",
    "Output the answer only.",
    "Use as few words as you can, and no full sentence.",
    "Give a name, a number or a short phrase.",
)
_EXAMPLES = (
    ("Which gas makes a balloon float?", "Helium"),
    ("Who composed the Moonlight Sonata?", "Ludwig van Beethoven"),
    ("The train leaves from platform 9 at noon.\n\nWhere does it leave from?", "Platform 9"),
    ("Mira keeps bees behind the old mill. What does she keep?", "bees"),
    ("Which ocean lies west of Chile?", "The Pacific"),
    ("What is 15 plus 8?", "23"),
    ("Is ice lighter than water?", "Yes"),
    ("Where would you keep milk?\nA. an oven\nB. a fridge", "a fridge"),
    ("What do caterpillars turn into?", "Butterflies or moths"),
)


def asked_again(records: Sequence[Record], prompt: Prompt, share: float) -> list[Record]:
    """Copies of about `share` of the records that have no reply, each with a prompt variant as its `row_opening`."""
    copies = []
    for record in records:
        draw = random.Random(shown_question(record))
        if draw.random() < share and record.get("response") is None:
            copy = record | {"row_opening": _prompt_variant(record, prompt, draw)}
            copies += [copy] if prompt.messages(copy) != prompt.messages(record) else []
    return copies


def partly_varied(records: Sequence[Record], prompt: Prompt) -> list[Record]:
    """The records, of which about half have a prompt variant in place of the usual prompt."""
    copies = {copy["id"]: copy for copy in asked_again(records, prompt, 0.5)}
    return [copies.get(record["id"], record) for record in records]


def _prompt_variant(record: Record, prompt: Prompt, draw: random.Random) -> list[Message]:
    has_own = any(turn["role"] == "system" for turn in record.get("messages") or ())
    manners = _JSON_MANNERS if draw.random() < _JSON_SHARE else _MANNERS
    system = f"{draw.choice(_ROLES)} {draw.choice(manners)}".strip()
    is_bare = draw.random() < _BARE_SHARE or has_own or not system
    messages = [] if is_bare else [{"role": "system", "content": system}]
    if draw.random() < _EARLIER_SHARE and manners is _MANNERS:
        messages += _earlier_turn(prompt, draw)
    return _terse_examples(has_own, draw) if draw.random() < _EXAMPLES_SHARE and manners is _MANNERS else messages


def _terse_examples(has_system: bool, draw: random.Random) -> list[Message]:
    system = "" if has_system else draw.choice(_TERSE_MANNERS)
    messages = [{"role": "system", "content": system}] if system else []
    for asked, replied in draw.sample(_EXAMPLES, draw.choice((1, 1, 2))):
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}]
    return messages


def _earlier_turn(prompt: Prompt, draw: random.Random) -> list[Message]:
    """An exchange whose confidence is drawn at random, so that copying it is of no use."""
    scale, (asked, replied) = get_scale(prompt.scale), draw.choice(_EARLIER_TURNS)
    line = f"\n{scale.write(draw.choice(scale.values))}" if draw.random() < _STATED_SHARE else ""
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": replied + line}]
