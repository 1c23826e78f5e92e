"""Multiple choice, classes, JSON fields and logs, from the file to the verdict."""

import json
import random

import pytest
from conftest import read_jsonl, write_jsonl

from conftuner_trl import Prompt
from conftuner_trl.cli import main
from conftuner_trl.data.sources import load_questions
from conftuner_trl.grading.choice import find_class, find_option
from conftuner_trl.grading.fields import grade_fields
from conftuner_trl.grading.number import find_number, number_is_right

METALS = {"A": "Tin", "B": "Lead", "C": "White gold", "D": "Gold"}


def graded(tmp_path, rows, *options):
    source = tmp_path / "in.csv"
    source = (
        source.write_text(rows) and str(source) if isinstance(rows, str) else write_jsonl(tmp_path / "in.jsonl", rows)
    )
    assert main(["grade", source, "--output", str(tmp_path / "out.jsonl"), *options]) == 0
    return read_jsonl(tmp_path / "out.jsonl")


def verdicts(*arguments):
    return [record["correct"] for record in graded(*arguments)]


@pytest.mark.parametrize(
    ("answer", "picked"),
    [
        *((text, "B") for text in ("B", "b)", "(B) Lead", "**B.** It is dense", "lead", "I think it is B, not C")),
        *((text, "B") for text in ("A soft metal is (B).", "Not A. The answer is B", "Option B", "B\n\nA is light.")),
        *((text, "B") for text in ("The answer is B. Option A is wrong.", "B) Lead. Option C is an alloy.")),
        *((text, "B") for text in ("B (not option A)", "The answer is b")),
        ("A", "A"),
        ("A is right", "A"),
        ("It is white gold.", "C"),
        *((text, None) for text in ("A or B", "B, C", "Tin or lead", "A metal", "It is not lead", "")),
    ],
)
def test_choice(answer, picked):
    assert find_option(answer, METALS).plain == picked


@pytest.mark.parametrize(
    ("answer", "named"),
    [("Not spam.", "not_spam"), ("This is spam", "spam"), ("spam or phishing", None), ("It isn't phishing", None)],
)
def test_label(answer, named):
    classes = ["spam", "not_spam", "phishing"]
    assert find_class(answer, classes).plain == named


def test_json_is_graded_field_by_field():
    expected = {"city": "Bergen", "nights": 2, "code": "007", "pets": None}
    assert grade_fields('Sure:\n```json\n{"nights": "2.0", "code": "007", "city": "bergen"}\n```', expected)[0]
    assert grade_fields('{"city": "Bergen", "nights": 3, "code": "7", "pets": null, "pool": true}', expected) == (
        False,
        {"city": True, "nights": False, "code": False, "pets": True, "pool": False},
    )
    assert grade_fields('{"room": {"city": "Bergen"}, "nights": ', {"city": "Bergen"}) == (False, {"city": False})
    call = {"name": "book", "arguments": {"nights": 2}}
    assert grade_fields(f"<tool_call>{json.dumps(call)}</tool_call>", {"nights": 2})[0]
    assert not grade_fields(f"{json.dumps(call)}\n{json.dumps(call | {'name': 'cancel'})}", call)[0]
    assert grade_fields(json.dumps(call | {"name": "cancel"}), call) == (False, {"nights": True})


def test_an_index_names_an_option_and_the_model_sees_the_options(tmp_path, capsys):
    rows = [{"question": f"{i}?", "choices": ["1", "3", "5"], "answer": i, "response": "3"} for i in range(3)]
    assert verdicts(tmp_path, rows) == [False, True, False] and "3 by choice" in capsys.readouterr().out
    (record, *_) = load_questions(str(tmp_path / "in.jsonl"), True).records
    assert Prompt().messages(record)[-1]["content"] == "0?\nA. 1\nB. 3\nC. 5"
    assert verdicts(tmp_path, [row | {"answer": row["answer"] + 1} for row in rows]) == [False, True, False]
    assert main(["grade", write_jsonl(tmp_path / "one.jsonl", rows[1:2]), "--output", str(tmp_path / "o.jsonl")]) == 1
    assert "--answer_format with one of: text, index0, index1" in capsys.readouterr().err
    assert verdicts(tmp_path, rows[1:2], "--answer_format", "index0") == [True]


def test_options_in_columns_with_labels_or_in_the_question(tmp_path):
    assert verdicts(tmp_path, "question,A,B,C,key,response\nSoft?,Tin,Lead,,B,lead\nHard?,Tin,Iron,Wax,b,A") == [
        True,
        False,
    ]
    keyed = {"question": "Soft?", "choices": {"text": ["Tin", "Wax"], "label": ["1", "2"]}, "answerKey": "2"}
    inline = {"question": "Soft?\nA. Tin\nB. Wax", "references": ["B"], "response": "Wax"}
    assert verdicts(tmp_path, [keyed | {"response": "Wax"}]) == verdicts(tmp_path, [inline]) == [True]


def test_classes_instructions_and_feedback(tmp_path, capsys):
    assert verdicts(tmp_path, "text,label,prediction\nHi,not_spam,Not spam\nBuy,spam,not_spam") == [True, False]
    assert "2 by label" in capsys.readouterr().out
    (record,) = graded(
        tmp_path, [{"instruction": "Into German.", "input": "dog", "output": "Hund", "response": "hund"}]
    )
    assert (record["question"], record["correct"]) == ("Into German.\n\ndog", True)
    turns = [{"role": "user", "content": [{"type": "text", "text": "Open?"}]}, {"role": "assistant", "content": "No."}]
    assert verdicts(tmp_path, [{"messages": turns, "feedback": f} for f in ("thumbs_up", "down", None)]) == [
        True,
        False,
        None,
    ]


def test_a_logged_tool_call(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "ship", "arguments": '{"to": "Riga", "kg": 2}'}}
    turns = [{"role": "user", "content": "2 kg to Riga"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    right, wrong = graded(tmp_path, [{"messages": turns, "expected": {"kg": kg, "to": "Riga"}} for kg in (2, 3)])
    assert right["correct"] and wrong["fields"] == {"kg": {"correct": False}, "to": {"correct": True}}


def test_the_users_own_values_are_kept_and_an_empty_reply_is_ungraded(tmp_path):
    first, second = graded(tmp_path, "question,expected,answer,response,correct\nA?,Oslo,mine,Oslo,no\nB?,Riga,x,,")
    assert (first["input_answer"], first["answer"], first["input_correct"], first["correct"]) == (
        "mine",
        "Oslo",
        False,
        True,
    )
    assert second["correct"] is None
    assert verdicts(tmp_path, "question;references;response\nHalf?;2,5;Answer: 2.5\nHalf?;2,5;Answer: 5") == [
        True,
        False,
    ]


def test_a_chat_logs_last_turn_is_the_reply_and_a_stray_grade_is_named(tmp_path, capsys):
    def row(reply, **columns):
        return {"messages": [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": reply}], **columns}

    assert verdicts(tmp_path, [row("Bergen", answer="Oslo"), row("Oslo", answer="Oslo")]) == [False, True]
    assert verdicts(tmp_path, [row('{"city": "Oslo"}', feedback="up"), row("Bergen", feedback="down")]) == [True, False]
    assert main(["score", str(tmp_path / "out.jsonl")]) == 0
    file = write_jsonl(tmp_path / "odd.jsonl", [row("Oslo", feedback=value) for value in ("up", "neutral")])
    assert main(["run", "rater", "--train_data", file]) == 1 and "line 2, column 'feedback'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "value"), [("020,212,200", "20212200"), ("020,212.5", "20212.5"), ("0,125", "0.125"), ("1,250", "1250")]
)
def test_commas_group_digits_unless_one_is_a_decimal_mark(answer, value):
    assert number_is_right(find_number(answer, "", True).plain, [value])


@pytest.mark.parametrize("grader", ["match", "number", "auto"])
def test_any_jumble_of_digits_and_marks_gets_a_verdict(grader, tmp_path):
    rng = random.Random(0)
    pieces = [*"0019,,,../:-%e ½٣", "000", "020", "212", " million", " pm"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 9))) for _ in range(4000)]
    rows = [{"question": "How many?", "response": f"Answer: {text} apples", "references": ["1"]} for text in texts]
    assert set(verdicts(tmp_path, rows, "--grader", grader)) >= {True, False}
