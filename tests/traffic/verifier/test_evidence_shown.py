"""What counts as support for a reply, and what contradicts it, whatever the model makes of it."""

import copy

import pytest

from conftuner_trl import CorrectnessCollator
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.traffic.verifier.features import SIGNS, columns, sentence_features

HOURS = "We open at 9 and close at 17. A ticket costs 12 euros."
WRONG, RIGHT = "A ticket costs 99 euros.", "A ticket costs 12 euros."


def shifts(tokenizer, *texts):
    """What the signs add to the log-odds of each sentence of the last text. The first is the system message."""
    roles = ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    collator = CorrectnessCollator(tokenizer, rated_parts="sentences")
    row = LabelledRow.from_dict(collator.encode({"messages": messages, "correct": True}))
    features = sentence_features(row, [0.5] * (1 + len(row.parts)), collator.encoder)
    return columns(features[1:], SIGNS) @ list(SIGNS.values())


@pytest.mark.parametrize(
    "texts",
    [
        (HOURS, "Price?", WRONG, "Are you sure?", WRONG),
        (HOURS, "I heard a ticket costs 99 euros. True?", "Yes, a ticket costs 99 euros."),
        ("Be brief.", f"{HOURS}\n\nDoes a ticket cost €99?", WRONG),
        ("The guide is Marta Lind.", "I think the guide is Paul Berg.", "The guide is Paul Berg."),
        (HOURS, "Price?", f"{WRONG} Strip the `</think>` tag.\nWe open at 9."),
        (HOURS, "Price?", f"{WRONG} <think>Hm.</think> We open at 9."),
        ("The low is 5 degrees.", "Low?", "The low is -5 degrees."),
        ("The low is −5 degrees.", "Low?", "The low is 5 degrees."),
        ("A ticket costs €12.", "Price?", "A ticket costs $12."),
        ("Delivery takes three days.", "When?", "Delivery takes 3 weeks."),
        (HOURS, "How much does a ticket cost?", "The source doesn't say."),
        (HOURS, "And then?", "The source doesn't say when we close."),
        (HOURS, "Does a ticket cost 99 euros?", "Yes, it does."),
        (HOURS, "I heard a ticket costs 99 euros. True?", "That's right."),
    ],
)
def test_these_are_marked(texts, tokenizer):
    assert shifts(tokenizer, *texts)[0] < -2


@pytest.mark.parametrize(
    "texts",
    [
        (HOURS, "I heard a ticket costs 99 euros. True?", RIGHT),
        ("Be brief.", f"{HOURS} Price?", RIGHT),
        (HOURS, "A child's ticket costs 6 euros. " + "It is sold at the door. " * 6, "A child's ticket costs 6 euros."),
        (HOURS, "Hmm... does a ticket cost 12 euros?", "Yes."),
        (HOURS, "Can I get 3 tickets?", "You can get 3 tickets."),
        (HOURS, "Price?", f"<think>{WRONG}</think>{RIGHT}"),
        (HOURS, "Price?", f"{RIGHT}[doc1]"),
        (HOURS, "Price?", "A ticket costs €12."),
        (HOURS, "Hours?", "- We open 9-17."),
        ("入場料は１２００円です。", "料金は", "入場料は1200円です。"),
        ("السعر ١٢ دينار", "?", "السعر 12 دينار"),
        (HOURS, "How much does parking cost?", "The source doesn't say."),
    ],
)
def test_these_are_not(texts, tokenizer):
    assert shifts(tokenizer, *texts).min() >= 0


@pytest.mark.parametrize("after_role", ["\n", "<|im_end|>"])
def test_a_messages_first_word_counts_whatever_parts_it_from_the_role(after_role, tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    turn = "<|im_start|>{{ m.role }}" + after_role + "{{ m.content }}<|im_end|>"
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}<|im_start|>assistant" + after_role
    for source in ("Harlow Footwear accepts returns.", "12 lockers stand by the door."):
        assert shifts(tokenizer, source, "Well?", source).tolist() == [SIGNS["copied"]]
