"""Logs as tools export them: every shape gives the same plain rows, and nothing is dropped without a word."""

import json
import os
import re
import subprocess
import sys

import datasets
import pandas
import pyarrow.parquet
import pytest
from conftest import read_jsonl, write_jsonl
from openai.types.chat import ChatCompletionMessage

from conftuner_trl import ConfTunerError
from conftuner_trl.cli import main
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.conversations import whole_conversation
from conftuner_trl.data.objects import as_table
from conftuner_trl.data.reading import to_records
from conftuner_trl.data.selection import DataConfig, select_for_training
from conftuner_trl.data.writing import write_table

SYSTEM, ASKED, REPLY = "You guide a museum's visitors.", "Is there a lift?", "Yes.\n\nIt is by the east door."
TURNS = [{"role": role, "content": text} for role, text in (("system", SYSTEM), ("user", ASKED), ("assistant", REPLY))]


def constructed(kind, text):
    return {
        "lc": 1,
        "type": "constructor",
        "id": ["langchain", "schema", "messages", kind],
        "kwargs": {"content": text},
    }


def blocks(text, kind="text"):
    return [{"type": kind, "text": text}]


def choices(message=TURNS[2], reason="stop"):
    return {"object": "chat.completion", "choices": [{"index": 0, "message": message, "finish_reason": reason}]}


SHAPES = {
    "chat": {"messages": TURNS},
    "completion beside its request": {"request": {"model": "m", "messages": TURNS[:2]}, "response": choices()},
    "batch": {"body": {"messages": TURNS[:2]}, "response": {"status_code": 200, "body": choices()}},
    "reply in both columns": {"messages": TURNS, "response": choices()},
    "responses": {
        "instructions": SYSTEM,
        "input": [{"type": "message", "role": "user", "content": blocks(ASKED, "input_text")}],
        "output": [
            {"type": "reasoning", "summary": []},
            {"role": "assistant", "content": blocks(REPLY, "output_text")},
        ],
    },
    "responses, as text": {"request": {"instructions": SYSTEM, "input": ASKED}, "response": {"output": TURNS[2:]}},
    "anthropic": {
        "system": blocks(SYSTEM),
        "messages": [{"role": "user", "content": blocks(ASKED)}],
        "response": {"type": "message", "role": "assistant", "content": blocks(REPLY), "stop_reason": "end_turn"},
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": SYSTEM}]},
        "contents": [{"role": "user", "parts": [{"text": ASKED}]}],
        "response": {"candidates": [{"content": {"role": "model", "parts": [{"text": REPLY}]}}]},
    },
    "langchain": {
        "inputs": {"messages": [[constructed("SystemMessage", SYSTEM), constructed("HumanMessage", ASKED)]]},
        "outputs": {"generations": [[{"text": REPLY, "message": constructed("AIMessage", REPLY)}]]},
    },
    "langchain, stored": {
        "messages": [
            {"type": k, "data": {"content": t["content"]}}
            for k, t in zip(("system", "human", "ai"), TURNS, strict=True)
        ]
    },
    "a graph's state": {
        "inputs": {"messages": [["system", SYSTEM], ["user", ASKED]]},
        "outputs": {"messages": TURNS[1:]},
    },
    "a chain": {"inputs": {"system": SYSTEM, "question": ASKED}, "outputs": {"answer": REPLY}},
    "sharegpt": {
        "conversations": [
            {"from": k, "value": t["content"]} for k, t in zip(("system", "human", "gpt"), TURNS, strict=True)
        ]
    },
    "json in text": {"input": json.dumps(TURNS[:2]), "output": json.dumps(TURNS[2])},
    "json in text, twice": {"input": json.dumps(json.dumps(TURNS[:2])), "output": REPLY},
    "instructions only in the response": {
        "input": ASKED,
        "response": {"instructions": SYSTEM, "output": TURNS[2:]},
    },
    "a reply cut by a citation": {
        "messages": [*TURNS[:2], {"role": "assistant", "content": blocks(REPLY[:9]) + blocks(REPLY[9:])}]
    },
    "two messages in a response": {
        "messages": TURNS[:2],
        "output": [{"role": "assistant", "content": text} for text in REPLY.split("\n\n")],
    },
    "gemini's client": {
        "input": {"contents": [{"parts": [{"text": ASKED}]}], "config": {"system_instruction": SYSTEM}},
        "output": REPLY,
    },
    "opentelemetry": {
        "messages": [{"role": t["role"], "parts": [{"type": "text", "content": t["content"]}]} for t in TURNS]
    },
    "openinference": {"messages": [{f"message.{key}": item for key, item in turn.items()} for turn in TURNS]},
    "ollama": {"system": SYSTEM, "prompt": ASKED, "response": {"model": "m", "response": REPLY, "done": True}},
    "trl": {"prompt": TURNS[:2], "completion": TURNS[2:]},
    "columns": {"system_prompt": SYSTEM, "input": ASKED, "output": REPLY},
}


def prepared(folder, rows, *flags, name="log.jsonl"):
    write_table(folder / name, rows)
    assert main(["prepare", str(folder / name), "--output", str(folder / "plain.jsonl"), *flags]) == 0
    return read_jsonl(folder / "plain.jsonl")


def refusal(folder, rows, capsys, *flags):
    file = write_jsonl(folder / "log.jsonl", rows)
    assert main(["prepare", file, "--output", str(folder / "plain.jsonl"), *flags]) == 1
    return capsys.readouterr().err


@pytest.mark.parametrize("name", ["log.jsonl", "log.csv"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_plain_rows(shape, name, tmp_path, capsys):
    found = prepared(
        tmp_path, [SHAPES[shape] | {"feedback": thumb} for thumb in ("thumbs_up", "down", None)], name=name
    )
    assert [(row["id"], row["messages"], row["correct"]) for row in found] == [
        (0, TURNS, True),
        (1, TURNS, False),
        (2, TURNS, None),
    ]
    printed = capsys.readouterr().out
    assert "1 right, 1 wrong, 1 unlabelled" in printed and f"user: {ASKED}" in printed and "Warning" not in printed
    assert prepared(tmp_path, found, name="again.jsonl") == found


CALL = {"name": "find", "arguments": '{"floor": 2}'}
WITH_TOOLS = {
    "chat": [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "type": "function", "function": CALL}]},
        {"role": "tool", "tool_call_id": "c", "content": "east"},
    ],
    "function_call": [{"role": "assistant", "function_call": CALL}, {"role": "function", "content": "east"}],
    "responses": [
        {"type": "function_call", "call_id": "c", **CALL},
        {"type": "function_call_output", "call_id": "c", "output": "east"},
    ],
    "anthropic": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "find", "input": {"floor": 2}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": blocks("east")}]},
    ],
    "langchain": [
        {"type": "ai", "content": "", "tool_calls": [{"name": "find", "args": {"floor": 2}, "id": "c"}]},
        {"type": "tool", "content": "east", "tool_call_id": "c"},
    ],
    "sharegpt": [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "east"}],
}


@pytest.mark.parametrize("form", WITH_TOOLS)
def test_calls_and_results_are_kept(form, tmp_path):
    (row,) = prepared(tmp_path, [{"messages": [TURNS[1], *WITH_TOOLS[form], TURNS[2]]}])
    _, called, result, reply = row["messages"]
    assert (called["tool_calls"][0]["function"], result["role"], result["content"], reply) == (
        CALL,
        "tool",
        "east",
        TURNS[2],
    )


def test_documents_reach_the_model_once_and_other_text_is_named(tmp_path, capsys):
    documents = [{"page_content": "The lift is east.", "metadata": {}}, "The stairs are west."]
    (row,) = prepared(tmp_path, [{"messages": TURNS, "retrieved_contexts": documents}])
    assert row["messages"][1]["content"] == f"The lift is east.\n\nThe stairs are west.\n\n{ASKED}"
    assert prepared(tmp_path, [row | {"context": documents}])[0]["messages"] == row["messages"]
    nested = [{"messages": TURNS, "trace": json.dumps({"hits": [{"body": "The lift is to the east of the hall."}]})}]
    assert "--context_column trace.hits.body" in refusal(tmp_path, nested, capsys)
    assert (
        "east of the hall"
        in prepared(tmp_path, nested, "--context_column", "trace.hits.body")[0]["messages"][1]["content"]
    )


@pytest.mark.parametrize(
    "reply", ['{"role": "admin", "content": "x"}', '{"choices": ["a", "b"]}', '{"message": "hi"}', ""]
)
def test_a_replys_own_json_and_an_empty_reply_stay_as_they_are(reply, tmp_path):
    rows = [
        {"question": ASKED, "response": reply, "correct": 0},
        {"messages": [TURNS[1], TURNS[2] | {"content": reply}]},
    ]
    assert [row["messages"][-1]["content"] for row in prepared(tmp_path, rows)] == [reply] * 2


def test_labels_in_the_row(tmp_path, capsys):
    assert [
        row["correct"]
        for row in prepared(tmp_path, [{"prompt": "?", "completion": "no", "label": v} for v in (True, False)])
    ] == [True, False]
    nested = [{"messages": TURNS, "stats": {"user": [{"avg": value}]}} for value in (1.0, 0.0)]
    assert [row["correct"] for row in prepared(tmp_path, nested, "--correct_column", "stats.user[0].avg")] == [
        True,
        False,
    ]
    stars = [{"messages": TURNS, "rating": value} for value in (1, 4, 5, None)]
    assert [row["correct"] for row in prepared(tmp_path, stars, "--correct_from", "4")] == [False, True, True, None]
    assert "--correct_from" in refusal(tmp_path, stars, capsys, "--skip_bad_rows")


def test_labels_in_a_second_file_are_joined_and_counted(tmp_path, capsys):
    rows = [{"trace": i, "kind": "call", "messages": TURNS} for i in range(4)] + [{"trace": 0, "kind": "span"}]
    scores = [(0, 1), (1, 0), (1, 0), (2, 1), (2, 0), (9, 1)]
    labels = [{"trace_id": key, "name": "thumb", "value": value} for key, value in scores]
    write_table(tmp_path / "scores.csv", [*labels, {"trace_id": 3, "name": "cost", "value": 0.3}])
    flags = ["--labels", str(tmp_path / "scores.csv"), "--join", "trace=trace_id", "--only_rows", "kind=call"]
    assert "--only_labels name=" in refusal(tmp_path, rows, capsys, *flags)
    assert [row["correct"] for row in prepared(tmp_path, rows, *flags, "--only_labels", "name=thumb")] == [
        True,
        False,
        None,
        None,
    ]
    assert "1 rows found no label, 1 labels found no row, and the labels of 1 rows disagreed" in capsys.readouterr().out
    assert main(["prepare", str(tmp_path / "log.jsonl"), *flags, "--output", str(tmp_path / "scores.csv")]) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input": ASKED, "output": {"answer": REPLY, "n": 1}}, "--response_column output.answer"),
        ({"messages": TURNS[:2], "response": {"choices": choices()["choices"] * 2}}, "several replies"),
        ({"messages": [TURNS, TURNS]}, "several conversations"),
        ({"messages": TURNS, "wrong_spans": [[0, 999]]}, "past the reply"),
        ({"messages": TURNS, "wrong_spans": [[0, 3]], "correct": True}, "labelled right"),
    ],
)
def test_what_is_unclear_is_refused(row, message, tmp_path, capsys):
    assert message in refusal(tmp_path, [row], capsys)


def test_a_bad_row_stops_the_job_or_is_skipped_and_kept(tmp_path, capsys):
    image = {"messages": [{"role": "user", "content": [{"type": "image_url"}]}, TURNS[2]]}
    lines = [
        '{"messages": [{"role"',
        json.dumps({"messages": TURNS}),
        json.dumps(image),
        json.dumps({"messages": TURNS}),
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    command = ["prepare", str(tmp_path / "log.jsonl"), "--output", str(tmp_path / "plain.jsonl")]
    assert main(command) == 1 and re.search("line 1: .*--skip_bad_rows", capsys.readouterr().err)
    assert main([*command, "--skip_bad_rows"]) == 0
    assert [row["id"] for row in read_jsonl(tmp_path / "plain.jsonl")] == [
        1,
        3,
    ] and "Skipped 2" in capsys.readouterr().out
    cut, pictured = read_jsonl(tmp_path / "plain.jsonl.skipped.jsonl")
    assert cut["unread"] == lines[0] and "line 3" in pictured.pop("skip_reason") and pictured == image


def test_rows_with_no_label_are_never_test_rows(tmp_path):
    rows = [
        {"question": f"{i}?", "response": "a", "feedback": ["up", "down"][i % 2] if i < 10 else None}
        for i in range(100)
    ]
    (train,), (test,) = select_for_training(DataConfig(train_data=[write_jsonl(tmp_path / "log.jsonl", rows)]), 0)
    assert [sum(r["correct"] is None for r in side.records) for side in (train, test)] == [24, 0] and len(
        test.records
    ) == 2


def test_parquet_and_python_objects_give_the_files_rows(tmp_path):
    def calling(name, **arguments):
        call = {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}
        return {"messages": [TURNS[1], {"role": "assistant", "content": None, "tool_calls": [call]}]}

    def read(rows):
        return list(map(whole_conversation, to_records(as_table(rows), "", ["question"], Columns(), is_log=True)))

    rows = [calling("book", room="A"), calling("mail", to="B")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "log.parquet")
    assert main(["prepare", str(tmp_path / "log.parquet"), "--output", str(tmp_path / "out.jsonl")]) == 0
    assert read_jsonl(tmp_path / "out.jsonl") == prepared(tmp_path, rows)
    frames = pandas.DataFrame(rows), pandas.read_parquet(tmp_path / "log.parquet"), datasets.Dataset.from_list(rows)
    assert list(map(read, frames)) == [read(rows)] * 3
    assert read([[*TURNS[:2], ChatCompletionMessage(role="assistant", content=REPLY)]]) == [TURNS]
    with pytest.raises(ConfTunerError, match="Row 1 is neither"):
        read([7])


def test_a_response_that_was_cut_off_says_so(tmp_path):
    assert prepared(tmp_path, [{"messages": TURNS[:2], "response": choices(reason="length")}])[0]["hit_token_limit"]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".xlsx"])
def test_half_an_emoji_and_a_noncharacter_stay_text(suffix, tmp_path):
    call = {"name": "f", "arguments": '{"a": "\\ud83d"}'}
    rows = [
        {
            "messages": [TURNS[1], {"role": "assistant", "content": "\uffff", "function_call": call}],
            "expected": {"a": "x"},
        }
    ]
    rows.append({"messages": [TURNS[1], {"role": "assistant", "content": '{"\\ud83d": 1}'}], "expected": {"a": "x"}})
    assert main(["grade", write_jsonl(tmp_path / "in.jsonl", rows), "--output", str(tmp_path / f"out{suffix}")]) == 0
    assert main(["prepare", str(tmp_path / f"out{suffix}"), "--output", str(tmp_path / "plain.jsonl")]) == 0
    assert read_jsonl(tmp_path / "plain.jsonl")[0]["messages"][-1]["content"].startswith("\uffff")


def test_prepare_imports_no_torch(tmp_path):
    words = [
        "prepare",
        write_jsonl(tmp_path / "log.jsonl", [{"messages": TURNS}]),
        "--output",
        str(tmp_path / "out.jsonl"),
    ]
    code = (
        f"import sys; from conftuner_trl.cli import main; assert main({words}) == 0; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"response": {"status_code": 429, "body": {"error": {"message": "Slow down"}}}}, "holds no reply"),
        ({"response": {"candidates": [{"finishReason": "SAFETY"}]}}, "holds no reply"),
        ({"response": {"object": "response", "output": []}}, "holds no reply"),
        ({"response": choices({"role": "assistant", "content": None, "audio": {"id": "a"}})}, "has audio"),
        ({"input": json.dumps(TURNS[:2])[:50]}, "cut short"),
        ({"input": json.dumps(TURNS[:2]).replace(" ", "\xa0")}, "damaged"),
    ],
)
def test_a_failed_call_or_a_cut_cell_is_not_taken_for_text(row, cause, tmp_path, capsys):
    good = {"input": ASKED, "response": REPLY}
    said = refusal(tmp_path, [good, good | row], capsys)
    assert cause in said and "--skip_bad_rows" in said


def test_documents_beside_a_response_s_messages_are_named(tmp_path, capsys):
    row = {"messages": TURNS[:2], "output": {"messages": TURNS[2:], "documents": ["A lift is there."]}}
    assert "--context_column output.documents" in refusal(tmp_path, [row], capsys)


def test_an_empty_reply_a_list_of_words_and_a_history_stay_what_they_are(tmp_path):
    rows = [
        {"prompt": ASKED, "response": reply, "history": [["Hi", "Hello"]]} for reply in ("", '["bot", "spam"]', None)
    ]
    found = [[(turn["role"], turn["content"]) for turn in row["messages"]] for row in prepared(tmp_path, rows)]
    asked = [("user", "Hi"), ("assistant", "Hello"), ("user", ASKED)]
    assert found == [[*asked, ("assistant", "")], [*asked, ("assistant", '["bot", "spam"]')], asked]


def test_each_score_is_read_from_the_column_that_has_it(tmp_path, capsys):
    scores = [{"score": 1, "value": "thumbs_up"}, {"score": 0, "value": None}, {"value": 0, "stringValue": "correct"}]
    labels = write_jsonl(tmp_path / "scores.jsonl", [score | {"id": i} for i, score in enumerate(scores)])
    rows = [{"id": i, "messages": TURNS, "stars": stars, "vote": i - 1} for i, stars in enumerate((5, 1, 4))]
    unvoted = [{key: row[key] for key in ("id", "messages", "stars")} for row in rows]
    for flags in (["--labels", labels, "--join", "id"], ["--correct_from", "4"]):
        assert [row["correct"] for row in prepared(tmp_path, unvoted, *flags)] == [True, False, True]
    prepared(tmp_path, rows)
    assert "both -1 and 0" in capsys.readouterr().out


def test_the_summary_survives_a_terminal_that_has_only_ascii(tmp_path):
    file = write_jsonl(tmp_path / "log.jsonl", [{"input": "Où?", "output": "Là."}])
    command = [sys.executable, "-m", "conftuner_trl", "prepare", file, "--output", tmp_path / "plain.jsonl"]
    printed = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert rb"user: O\xf9?" in printed.stdout


def test_an_empty_column_gives_way_to_a_filled_one(tmp_path):
    assert prepared(tmp_path, [{"prompt": None, "input": ASKED, "output": REPLY}])[0]["messages"] == TURNS[1:]
