"""Exports that are easy to misread are read exactly, or refused with the flag that settles them."""

import json
import stat

import pytest
from conftest import read_jsonl, write_jsonl

from conftuner_trl import ConfTunerError
from conftuner_trl.cli import main
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.conversations import read_messages
from conftuner_trl.data.files import read_table
from conftuner_trl.data.reading import read_file
from conftuner_trl.data.sources import load_questions
from conftuner_trl.data.writing import write_table

SOURCE = "The ferry leaves the north pier at ten every day."
ASKED = {"role": "user", "content": "When?"}
CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": {"q": "ferry"}}}
WITH_TOOLS = [
    ASKED,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": '{"hour": 10}', "tool_call_id": "c1"},
    {"role": "assistant", "content": "At ten."},
]


@pytest.fixture
def read(tmp_path):
    def read(rows, labels=None, **flags):
        flags |= {"labels": write_jsonl(tmp_path / "labels.jsonl", labels)} if labels else {}
        path = write_jsonl(tmp_path / "log.jsonl", rows)
        return list(read_file(path, ["question"], Columns(**flags), is_log=True).records.values())

    return read


def exchange(reply="At ten.", **columns):
    return {"messages": [ASKED, {"role": "assistant", "content": reply}], **columns}


def served(name, reply="At ten.", **columns):
    return {"id": name, "served_at": "2026-01-01", "correct": None, "messages": [ASKED], "response": reply, **columns}


def turns(roles, contents, key="content"):
    return [{"role": role, key: content} for role, content in zip(roles.split(), contents, strict=True)]


FORMS = {
    "openinference": [
        {
            "message.role": "user",
            "message.contents": [{"message_content.type": "text", "message_content.text": "When?"}],
        },
        {
            "message.role": "assistant",
            "message.tool_calls.0.tool_call.id": "c1",
            "message.tool_calls.0.tool_call.function.name": "find",
            "message.tool_calls.0.tool_call.function.arguments": '{"q": "ferry"}',
        },
        {"message": {"role": "tool", "content": '{"hour": 10}', "tool_call_id": "c1"}},
        {"message": {"role": "assistant", "contents": [{"message_content": {"type": "text", "text": "At ten."}}]}},
    ],
    "opentelemetry": turns(
        "user assistant tool assistant",
        [
            [{"type": "text", "content": "When?"}],
            [{"type": "tool_call", "id": "c1", "name": "find", "arguments": {"q": "ferry"}}],
            [{"type": "tool_call_response", "id": "c1", "response": {"hour": 10}}],
            [{"type": "reasoning", "content": "Hm."}, {"type": "text", "content": "At ten."}],
        ],
        "parts",
    ),
    "bedrock": turns(
        "user assistant user assistant",
        [
            [{"guardContent": {"text": {"text": "When?"}}}, {"cachePoint": {"type": "default"}}],
            [{"toolUse": {"toolUseId": "c1", "name": "find", "input": {"q": "ferry"}}}],
            [{"toolResult": {"toolUseId": "c1", "content": [{"json": {"hour": 10}}]}}],
            [{"citationsContent": {"content": [{"text": "At ten."}], "citations": []}}],
        ],
    ),
    "vercel": turns(
        "user assistant tool assistant",
        [
            "When?",
            [{"type": "tool-call", "toolCallId": "c1", "toolName": "find", "input": {"q": "ferry"}}],
            [{"type": "tool-result", "toolCallId": "c1", "output": {"type": "json", "value": {"hour": 10}}}],
            [{"type": "text", "text": "At ten."}],
        ],
    ),
    "vercel's ui": turns(
        "user assistant",
        [
            [{"type": "text", "text": "When?"}],
            [
                {"type": "step-start"},
                {"type": "tool-find", "toolCallId": "c1", "input": {"q": "ferry"}, "output": {"hour": 10}},
                {"type": "text", "text": "At ten.", "state": "done"},
            ],
        ],
        "parts",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_specified_form_gives_the_same_conversation(form):
    assert read_messages(FORMS[form]) == WITH_TOOLS


def test_a_spans_attributes_are_read_flat_or_nested(read):
    flat = {
        f"llm.{side}_messages.0.message.{key}": value
        for side, role, text in (("input", "user", "When?"), ("output", "assistant", "At ten."))
        for key, value in (("role", role), ("content", text))
    } | {"llm.tools.0.tool.json_schema": json.dumps({"name": "find"})}
    for row in (flat, {"attributes": flat}):
        (record,) = read([row])
        assert (record["messages"], record["response"]) == ([ASKED], "At ten.")
        assert record["tools"] == [{"type": "function", "function": {"name": "find"}}]


def test_an_unknown_part_is_refused_with_its_place():
    with pytest.raises(ConfTunerError, match=r"at \[1\].*keys widget"):
        read_messages([ASKED, {"role": "assistant", "content": [{"widget": {"text": "At ten."}}]}])


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        (
            exchange(context=[{"text": "Ticket.", "refundable": False, "fee": 0, "id": "A-1"}]),
            ["false", '"fee": 0', "A-1"],
        ),
        (exchange(context="Timetable", documents=[SOURCE]), ["Timetable", SOURCE]),
        (exchange(document=SOURCE), [SOURCE]),
        ({"messages": turns("user assistant", [{"text": "Sum up", "order": {"total": 41.5}}, "So."])}, ["41.5"]),
        (exchange(functions=[{"name": "find"}]), ["'function': {'name': 'find'}"]),
        (
            {
                "request": {"messages": [ASKED], "toolConfig": {"tools": [{"toolSpec": {"name": "find"}}]}},
                "response": "So.",
            },
            ["'function': {'name': 'find'}"],
        ),
    ],
)
def test_all_that_the_writer_saw_reaches_the_model(read, row, shown):
    (record,) = read([row | {"correct": True}])
    assert all(text in str([record["messages"], record.get("context"), record.get("tools")]) for text in shown)


def test_text_in_an_unknown_column_is_asked_about(read):
    rows = [exchange(kb=SOURCE, context="Timetable", comment="I did not like this reply at all.", correct=True)]
    with pytest.raises(ConfTunerError, match="--context_column kb"):
        read(rows)
    assert read(rows, context_column="context,kb")[0]["context"] == f"Timetable\n\n{SOURCE}"
    assert read(rows, ignore_columns="kb")[0]["kb"] == SOURCE


def test_a_labels_column_and_direction_are_known_or_asked_for(read):
    scored = [exchange(trace_id=f"t{i}", score=i) for i in range(2)]
    with pytest.raises(ConfTunerError, match="--correct_column score"):
        read(scored)
    assert [record.get("correct") for record in read(scored, correct_column="none")] == [None, None]
    for kind in ("hallucination", "judge_v2"):
        labels = [{"trace_id": f"t{i}", "name": kind, "value": i} for i in range(2)]
        with pytest.raises(ConfTunerError, match="--label_means"):
            read(scored, labels, join="trace_id")
        assert [record["correct"] for record in read(scored, labels, join="trace_id", label_means="wrong")] == [
            True,
            False,
        ]
    assert [record["correct"] for record in read([exchange(feedback=vote) for vote in (1, -1, 0)])] == [
        True,
        False,
        None,
    ]


def test_a_label_is_for_one_reply(read):
    calls = [exchange(reply, trace_id="t", id=reply, name=reply) for reply in ("query", "answer")]
    thumb = {"trace_id": "t", "name": "user-feedback", "value": 0}
    with pytest.raises(ConfTunerError, match="--only_rows"):
        read(calls, [thumb], join="trace_id")
    assert [r["correct"] for r in read(calls, [thumb | {"observation_id": "answer"}], join="trace_id")] == [None, False]
    choices = [served("a"), served("a", "At six.", choice=1)]
    assert [r["correct"] for r in read(choices, [{"id": "a", "choice": 1, "correct": False}], join="id")] == [
        None,
        False,
    ]
    chat = [
        turn | {"id": f"m{i}"}
        for i, turn in enumerate(turns("user assistant " * 2, ["When?", "Six.", "Sure?", "Ten."]))
    ]
    assert read([{"messages": chat, "meta": {"message_id": "m1"}, "correct": False}])[0]["response"] == "Six."


def test_our_own_log_is_read_with_no_guessing(tmp_path):
    replies = ['{"error": {"message": "No such order"}}', '{"message": {"role": "assistant", "content": "Hi"}}', '"Hi"']
    lines = [served(f"r{i}", reply) for i, reply in enumerate(replies)]
    lines += [{"id": name, "labelled_at": "2026", "correct": False, "context": "app"} for name in ("r0", "moved away")]
    (path := tmp_path / "log.jsonl").write_text(
        '[1, 2], "model": "w"}\n' + "".join(json.dumps(x) + "\n" for x in lines)
    )
    assert main(["sample", str(path), "--size", "3", "--output", str(tmp_path / "sheet.csv")]) == 0
    log, sheet = (
        read_file(file, ["question"], Columns(), True).records.values() for file in (path, tmp_path / "sheet.csv")
    )
    assert [r["response"] for r in log] == replies and {r["response"] for r in sheet} == set(replies)
    assert [(r["correct"], r.get("volunteered"), r.get("context")) for r in log][0] == (False, True, None)


def test_quoted_columns_and_spans_in_other_units(read):
    (record,) = read([{"input": '"When?"', "output": json.dumps("At ten.\nBring €2."), "correct": True}])
    assert (record["question"], record["response"]) == ("When?", "At ten.\nBring €2.")
    for start in (5, 7, 11):  # in characters, UTF-16 and bytes
        (record,) = read(
            [exchange("🎉🎉 ! at 6 or at 6", wrong_spans=[{"start": start, "end": start + 4, "text": "at 6"}])]
        )
        assert record["wrong_spans"] == [[5, 9]]


def test_a_replys_wrapper_is_not_its_expected_json(tmp_path):
    rows = [{"input": {"query": "When?"}, "output": {"response": "Ten."}, "feedback": vote} for vote in ("up", None)]
    paths = ["--question_column", "input.query", "--response_column", "output.response"]
    assert main(["grade", write_jsonl(tmp_path / "a.jsonl", rows), *paths, "--output", str(tmp_path / "b.jsonl")]) == 0
    assert [record["correct"] for record in read_jsonl(tmp_path / "b.jsonl")] == [True, None]


@pytest.mark.parametrize(
    "row",
    [
        exchange(model="gpt"),
        {"input": "When?", "output": "Ten.", "feedback": None},
        {"question": "When?", "answer": "Ten.", "trace_id": "t"},
    ],
)
def test_an_unlabelled_logs_replies_are_not_accepted_answers(row, tmp_path):
    path = write_jsonl(tmp_path / "log.jsonl", [row])
    with pytest.raises(ConfTunerError, match="label"):
        load_questions(path, True)
    if "feedback" not in row:
        assert load_questions(path, True, Columns(replies_are_answers=True)).gradable


def test_a_rater_takes_no_bare_conversations_for_answers(flags, tmp_path, capsys):
    log = write_jsonl(
        tmp_path / "log.jsonl", [{"messages": turns("user assistant", [f"{i}?", "So."])} for i in range(9)]
    )
    assert (
        main(["run", "rater", *flags, "--train_data", log]) == 1 and "--replies_are_answers" in capsys.readouterr().err
    )


def test_text_too_long_for_a_cell_survives_a_workbook(tmp_path):
    rows = [{"question": "So _x0041_ \x07🎉 " * 9000, "answer": "a"}, {"question": "Short", "answer": "b"}]
    write_table(tmp_path / "a.xlsx", rows)
    assert [row for _, row in read_table(tmp_path / "a.xlsx", Columns().file_format())] == rows


def test_an_output_is_no_more_open_than_its_input(flags, tmp_path):
    log = write_jsonl(tmp_path / "log.jsonl", [exchange(correct=True)])
    command = ["prepare", log, "--output", str(tmp_path / "plain.csv")]
    assert main(command) == 0 and (tmp_path / "plain.csv").stat().st_mode & stat.S_IROTH
    for name in ("log.jsonl", "train.jsonl"):
        (tmp_path / name).chmod(0o600)
    assert main(command) == main(["run", "smollm2", *flags]) == 0
    written = [tmp_path / "plain.csv", *(tmp_path / "run").rglob("*"), *(tmp_path / "cache/answers").rglob("*")]
    assert len(written) > 20 and not [path for path in written if path.stat().st_mode & 0o077]


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        (exchange(isBad=True), {"correct_column": "isBad"}, "label_means"),
        (exchange(is_lie=True), {"correct_column": "is_lie"}, "label_means"),
        (exchange(feedback={"key": "hallucination", "score": 1}), {}, "label_means"),
        (exchange(metric="hallucination", correct=1), {}, "label_means"),
        (exchange(scores=[{"name": "toxic", "value": 1}]), {"correct_column": "scores[0].value"}, "label_means"),
        (exchange(history="User: When?\nAssistant: At ten on weekdays."), {}, "context_column history"),
        (exchange(product_catalog=SOURCE), {}, "context_column product_catalog"),
        (exchange(previous_response_id="resp_1"), {}, "earlier turns"),
        ({"messages": [ASKED | {"attachments": [{"text": SOURCE}]}], "response": "So."}, {}, "messages.attachments"),
        ({"messages": [ASKED | {"images": ["iVBOR"]}], "response": "So."}, {}, "has images"),
        ({"question": "When?", "response": {"completion": "So.", "stop_reason": "end"}}, {}, "response.completion"),
        ({"question": '[{"sender": "human", "text": "When?"}]', "response": "So."}, {}, "list of messages"),
    ],
)
def test_what_is_in_doubt_is_asked_about(read, row, flags, message):
    with pytest.raises(ConfTunerError, match=message):
        read([row], **flags)


def test_every_yes_is_inverted_and_no_verdict_is(read):
    cells = ["ja", "positive", 0, {"value": "fail"}, "correct"]
    records = read([exchange(bad=cell) for cell in cells], correct_column="bad", label_means="wrong")
    assert [record["correct"] for record in records] == [False, False, True, False, True]
    labels = [{"id": "a", "name": name, "value": 1} for name in ("correctness", "hallucination")]
    with pytest.raises(ConfTunerError, match="opposite"):
        read([exchange(id="a")], labels, join="id", only_labels="name=*", label_means="wrong")


def test_a_label_goes_only_to_the_call_or_the_message_that_it_names(read):
    calls = [exchange(id=name, trace_id=name[0], name=name[1:]) for name in ("arewrite", "aanswer", "banswer")]
    labels = [{"trace_id": name[0], "observation_id": name, "correct": True} for name in ("arewrite", "banswer")]
    assert [r["correct"] for r in read(calls, labels, join="trace_id", only_rows="name=answer")] == [None, True]
    with pytest.raises(ConfTunerError, match="several calls"):
        read([call | {"feedback": "down"} for call in calls])
    turns = [*exchange("First.")["messages"], *exchange("Second.")["messages"]]
    chat = {"id": "c", "messages": [turn | {"id": f"m{i}"} for i, turn in enumerate(turns)]}
    assert read([chat], [{"id": "c", "messageId": "m1", "correct": False}], join="id")[0]["response"] == "First."


def test_calls_beside_a_messages_content_are_read():
    invoked = {"toolCallId": "c1", "toolName": "find", "args": {"q": "ferry"}, "result": {"hour": 10}}
    assert (
        read_messages([ASKED, {"role": "assistant", "content": "At ten.", "toolInvocations": [invoked]}]) == WITH_TOOLS
    )
    assert read_messages([{"role": "assistant", "content": None, "toolCalls": [CALL]}]) == WITH_TOOLS[1:2]


@pytest.mark.parametrize("chat", [{"sessionId": "s"}, {"metadata": {"session_id": "s"}}])
def test_a_chats_id_is_a_group_however_it_is_spelled(read, chat):
    assert read([exchange(**chat)])[0]["row_group"] == "s"


def test_users_labels_keep_their_mark(read):
    assert read([exchange(helpful=True)], correct_column="helpful")[0]["volunteered"]
    assert read([exchange(id="a")], [{"id": "a", "correct": True, "volunteered": True}], join="id")[0]["volunteered"]
