"""Plain data is read with the reader of logs removed."""

import shutil
import subprocess
import sys
from pathlib import Path

import conftuner_trl

PROGRAM = """
import json
from pathlib import Path

import pyarrow.parquet

from conftuner_trl import ConfTunerError
from conftuner_trl.data.objects import as_replies
from conftuner_trl.data.sources import load_questions
from conftuner_trl.data.summary import summarise
from conftuner_trl.data.writing import write_table


def read(name, row, task=""):
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), name)
    else:
        write_table(name, [row])
    questions = load_questions(task + name, True)
    assert "Read 1 rows" in summarise(questions.reading)
    return questions.records[0]


call = {"id": "c", "type": "function", "function": {"name": "find", "arguments": '{"q": "Norway"}'}}
messages = [
    {"role": "developer", "content": "Be as brief as you can."},
    {"role": "user", "content": [{"type": "text", "text": "Where?"}]},
    {"role": "assistant", "content": None, "tool_calls": [call]},
    {"role": "tool", "content": "Its capital is Oslo.", "tool_call_id": "c"},
    {"role": "assistant", "content": "Oslo"},
]
tools = [{"type": "function", "function": {"name": "find"}}]
for name in ("a.csv", "a.xlsx", "a.jsonl", "a.parquet"):
    quiz = {"question": "Where?", "choices": ["Bergen", "Oslo"], "answer": "Oslo", "context": "It is in Oslo."}
    assert read("quiz-" + name, quiz | {"why": "It has been the capital since 1814."})["references"] == ["B"]
    graded = {"system": "Be brief.", "question": "Where?", "response": "Oslo", "correct": True, "topic": "cities"}
    assert read("graded-" + name, graded)["correct"] is True
    record = read("chat-" + name.replace("parquet", "json"), {"messages": messages, "tools": tools, "correct": 0})
    assert (record["response"], record["correct"], record["tools"]) == ("Oslo", False, tools)
    assert record["messages"][2]["tool_calls"][0]["function"]["arguments"] == {"q": "Norway"}

trivia = {"question": "Where?", "answer": {"value": "Oslo", "aliases": ["Christiania"]}, "pages": {"title": ["Oslo"]}}
assert read("trivia.parquet", trivia, "triviaqa:")["references"] == ["Oslo", "Christiania"]
hotpot = {"question": "Where?", "answer": "Oslo", "type": "bridge", "context": {"title": ["a"], "sentences": [["b"]]}}
assert read("hotpot.jsonl", hotpot, "hotpotqa:")["references"] == ["Oslo"]
fields = {"question": "Where?", "expected": {"city": "Oslo"}, "response": json.dumps({"city": "Oslo"})}
assert read("fields.jsonl", fields)["response"] == fields["response"]
ours = {"question": "Where?", "references": ["Oslo"], "response": "It is in Oslo", "answer": "It is in Oslo"}
assert read("ours.jsonl", ours | {"correct": True, "confidence": 0.9, "response_ids": [1, 2]})["confidence"] == 0.9
rows = [{"messages": messages, "correct": True}, {"prompt": messages[:2], "completion": messages[4:], "label": True}]
assert [as_replies([row])[0]["response"] for row in rows] == ["Oslo", "Oslo"]

try:
    read("sharegpt.jsonl", {"conversations": [{"from": "human", "value": "Where?"}, {"from": "gpt", "value": "Oslo"}]})
except ConfTunerError as error:
    print(error)
"""


def test_plain_data_needs_no_reader_of_logs(tmp_path):
    package = Path(conftuner_trl.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("traffic", "__pycache__"))
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "sharegpt.jsonl" in done.stdout and "needs conftuner_trl/traffic/, which is missing" in done.stdout
