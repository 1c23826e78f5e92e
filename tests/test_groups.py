"""Rows that are not independent evidence stay together."""

import random

import pytest

from conftuner_trl.data.splits import overlap, split_by_question
from conftuner_trl.evaluation.comparison import compare
from conftuner_trl.groups import group_numbers

PROMPT = [{"role": "system", "content": "Keep to the rules of the house. " * 20}]
EXAMPLE = [{"role": "user", "content": "Example?"}, {"role": "assistant", "content": "Like so."}]


def turns_of(chat, count=4, window=99, opening=PROMPT + EXAMPLE):
    rows, history = [], []
    for turn in range(count):
        history.append({"role": "user", "content": "And then?" if turn else f"Tell me of {chat}."})
        rows.append({"messages": [*opening, *history[-window:]], "response": f"Part {turn} of {chat}."})
        history.append({"role": "assistant", "content": rows[-1]["response"]})
    return rows


def document(number):
    return f"Report {number} says " + " ".join(random.Random(number).choices("rain sun wind snow".split(), k=80))


def test_the_turns_of_a_chat_are_a_group_whatever_the_prompt_shares():
    rows = [row for chat in range(10) for row in turns_of(chat)]
    assert group_numbers(rows) == [i // 4 for i in range(40)] == group_numbers(rows[::-1])
    train, test = ({row["response"].split()[-1] for row in side} for side in split_by_question(rows, 0.3, 0))
    assert (len(train), len(test)) == (7, 3)


def test_a_greeting_joins_no_chats():
    hello = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    rows = [{"messages": hello[:1], "response": "Hello."}] + [turns_of(chat, opening=hello)[0] for chat in range(5)]
    assert group_numbers(rows) == list(range(6))


@pytest.mark.parametrize(
    "row",
    [
        lambda text, asked: {"context": text, "question": asked},
        lambda text, asked: {"messages": [*PROMPT, {"role": "user", "content": f"{asked} {text}"}]},
        lambda text, asked: {"messages": [{"role": "system", "content": text}, {"role": "user", "content": asked}]},
    ],
)
def test_rows_that_share_a_long_document_are_a_group(row):
    assert group_numbers([row(document(i // 3), f"Why {i}?") for i in range(24)]) == [i // 3 for i in range(24)]


def test_another_system_prompt_makes_another_question_and_a_named_group_wins():
    rows = [
        {"messages": [{"role": "system", "content": f"Note {i}"}, {"role": "user", "content": "Sum up."}]}
        for i in range(4)
    ]
    assert group_numbers(rows) == [0, 1, 2, 3] and not any(overlap(rows[:2], rows[2:]))
    assert group_numbers([row | {"row_group": name} for row, name in zip(rows, "abab", strict=True)]) == [0, 1, 0, 1]


def test_intervals_count_a_chat_once():
    rng, chats = random.Random(0), [turns_of(chat, 10, opening=[]) for chat in range(20)]
    rated = [
        [row | drawn for row in rows]
        for rows in chats
        for drawn in [{"confidence": rng.random(), "correct": rng.random() < 0.5}]
    ]
    every, first = [row for rows in rated for row in rows], [rows[0] for rows in rated]
    assert len(set(group_numbers(every))) == 20
    gaps = [compare(rows, [row | {"confidence": 0.5} for row in rows])["auroc"] for rows in (every, first)]
    assert vars(gaps[0]) == pytest.approx(vars(gaps[1]))
