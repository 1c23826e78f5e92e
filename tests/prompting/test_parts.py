"""The parts of a reply: its fields and its tool calls, with their places."""

import json

import pytest
from conftest import TEMPLATES

from conftuner_trl import OwnPrompt
from conftuner_trl.adapters.variants import variant_of
from conftuner_trl.grading.fields import grade_fields
from conftuner_trl.grading.match import match
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.prompting.prompts import Conversation


def parts(tokenizer, kind, reply):
    spec = variant_of(True, kind)(OwnPrompt(), parts=kind)
    row = spec.encode({"question": "?", "response": reply}, spec.levels(ChatEncoder(tokenizer)))
    return [(part.name, tokenizer.decode(row.answer_ids[part.start : part.stop]).strip()) for part in row.parts]


def test_a_fields_place_comes_from_parsing(tokenizer):
    reply = 'Like {"id": 0}. So: {"id":1,"to":{"id":2},"all":[{"id":3}]}'
    assert dict(parts(tokenizer, "fields", reply)) == {
        "id": "1", "to": '{"id":2}', "all": '[{"id":3}]', "to.id": "2", "all[0]": '{"id":3}', "all[0].id": "3",
    }  # fmt: skip
    calls = '{"name":"a","arguments":{"name":4}}\n{"name":"b","arguments":{"to":5}}'
    assert parts(tokenizer, "fields", calls) == [("name", "4"), ("[1].to", "5")]


def call(room):
    return {"name": "book", "arguments": {"room": room}}


@pytest.mark.parametrize(
    ("reply", "expected", "is_right"),
    [
        ('Of the form {"a": "..."}:\n{"a": 1} [2]', {"a": 1}, True),
        ('{"a": 1} No, rather {"a": 2}', {"a": 1}, False),
        ('[{"a": 1}, {"a": 2}]', {"a": 1}, False),
        ('[{"a": 1}, {"a": 2}]', [{"a": 1}, {"a": 2}], True),
        ('<think>{"a": 2}</think>{"a": "</think>"}', {"a": "</think>"}, True),
        ('{"name": "x", "parameters": {}, "b": 1}', {"name": "x", "parameters": {}, "b": 2}, False),
        ('{"code": 42}', {"code": "042"}, False),
        ('{"a": "e\u0301"}', {"a": "é"}, True),
        (f"[TOOL_CALLS]{json.dumps([call(1), call(2)])}", call(1), False),
        (json.dumps(call(2)) + json.dumps(call(1)), [call(1), call(2)], True),
        (json.dumps(call(1)), [call(1), call(1)], False),
        (json.dumps(call(1)), {"type": "function", "function": {"name": "book", "arguments": '{"room": 1}'}}, True),
        ('{"name": "now", "arguments": ""}', {"name": "now", "arguments": {}}, True),
    ],
)
def test_structured_replies(reply, expected, is_right):
    assert grade_fields(reply, expected)[0] is is_right


def test_nested_fields_are_graded_by_their_paths():
    found = grade_fields(
        '{"to": {"city": "Ghent", "zip": 1}, "tags": ["a"]}', {"to": {"city": "Ghent", "zip": 2}, "tags": ["a", "b"]}
    )
    assert found[1] == {"to": False, "tags": False, "to.city": True, "to.zip": False, "tags[0]": True, "tags[1]": False}


@pytest.mark.parametrize(
    ("answer", "reference", "is_right"),
    [
        ("spam", "not spam", False),
        ("It is not spam.", "not spam", True),
        ("toxic", "non-toxic", False),
        ("New York", "York", False),
        ("It lies in West Virginia.", "Virginia", False),
        ("York", "New York", False),
        ("She got a new haircut.", "haircut", True),
        ("Barack Obama", "Obama", True),
    ],
)
def test_a_word_that_makes_it_another_thing(answer, reference, is_right):
    assert match(answer, [reference]) is is_right


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "llama3_1"])
@pytest.mark.parametrize("count", [1, 2])
def test_tools_calls_and_results_reach_the_model_under_any_template(tokenizer, template, count, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", (TEMPLATES / f"{template}.jinja").read_text())
    calls = [{"type": "function", "function": call(f"room{i}")} for i in range(count)]
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    turns += ({"role": "tool", "content": f"result{i}"} for i in range(count))
    tools = [{"type": "function", "function": {"name": "unused_tool"}}]
    seen = tokenizer.decode(ChatEncoder(tokenizer, as_given=True).prompt(Conversation(turns, tools)))
    assert all(word in seen for i in range(count) for word in (f"room{i}", f"result{i}", "unused_tool"))


def test_a_tokens_bytes_may_be_part_of_a_character(tokenizer):
    assert b"".join(map(ChatEncoder(tokenizer).token_bytes, tokenizer.encode("a 好"))) == "a 好".encode()
