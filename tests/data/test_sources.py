import datetime
import json

import datasets
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from conftest import write_jsonl

from conftuner_trl import ConfTunerError
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.reading import read_records
from conftuner_trl.data.sources import load_questions, name_apart
from conftuner_trl.data.splits import overlap, split_by_question
from conftuner_trl.data.tasks import TASKS

PAIRS = [("Bond's number, in full?", "007"), ("Sodium?", "NA"), ("Python's null?", "None"), ("6 × 7?", "42")]
CSV = "question,answer\n\"Bond's number, in full?\",007\nSodium?,NA\nPython's null?,None\n6 × 7?,42\n"
OBJECTS = [{"Question": question, "ANSWER": 42.0 if answer == "42" else answer} for question, answer in PAIRS]


def pairs(path):
    return [(record["question"], *record["references"]) for record in load_questions(str(path), True).records]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.csv", CSV.replace(" ", "\xa0")),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", "My quiz, March\n\n" + CSV.replace("Sodium", ",\n\nSodium")),
        ("a.csv", "sep=;\n Questions ;Answer;\n" + "".join(f"{q};{a};\n" for q, a in PAIRS)),
        ("a.tsv", "question\tanswer\n" + "".join(f"{q}\t{a}\n" for q, a in PAIRS)),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, OBJECTS))),
        ("a.json", json.dumps(OBJECTS, indent=2)),
        ("a.json", json.dumps({"data": OBJECTS})),
    ],
)
def test_text_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert pairs(tmp_path / name) == PAIRS


def test_workbooks_and_parquet(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in [["My quiz"], [], ["Question", "Answer"], [PAIRS[0][0], 7], *PAIRS[1:3], [PAIRS[3][0], 42]]:
        sheet.append(row)
    sheet["B4"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert pairs(tmp_path / "a.xlsx") == PAIRS
    sheet["B7"] = datetime.datetime(2024, 1, 2)
    sheet["B7"].number_format = "d-mmm"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ConfTunerError, match="row 7.*date"):
        pairs(tmp_path / "a.xlsx")
    table = pyarrow.Table.from_pylist([{"question": question, "answers": [answer]} for question, answer in PAIRS])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert pairs(tmp_path / "a.parquet") == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"question,answer\nWho, then?,me\n", "row 2: more cells"),
        ("a.csv", b'question,answer\n"Who?,me\nWhy?,so\n', "row 2.*quote"),
        ("a.csv", b"question,answer\nWho?,me\nWhy?,\n", "row 3: the accepted answer is empty"),
        ("a.csv", b"question,answer\nCaf\xe9?,yes\n", "line 2: not UTF-8"),
        ("a.csv", b"question,Answer,answer\nWho?,me,you\n", "mean the same"),
        ("a.csv", b"frage,antwort\nWer?,ich\n", "frage, antwort.*--question_column"),
        ("a.csv", b"question,answer\nWho?,me\nEnd of export\n", "row 3: one cell"),
        ("a.csv", b"", "no rows"),
        ("a.jsonl", b'{"question": "a", "answer": "b"}\n{"question": "c', "line 2: not valid JSON"),
        ("a.xlsx", b"question,answer", "not an xlsx"),
        ("a.parquet", b"question,answer", "not a whole Parquet"),
        ("a.xls", b"", "Save it as"),
    ],
)
def test_bad_files_name_the_place_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfTunerError, match=f"{name}.*{message}"):
        pairs(tmp_path / name)


def test_named_columns_separator_and_pass_through(tmp_path):
    (tmp_path / "a.csv").write_text("Frage,Gute Antworten,Context,topic\nWer?,ich; du,Wir.,x\n")
    columns = Columns(question_column="frage", answer_column="Gute Antworten", answer_separator=";")
    assert load_questions(str(tmp_path / "a.csv"), True, columns).records == [
        {"id": 0, "question": "Wer?", "references": ["ich", "du"], "context": "Wir.", "topic": "x"}
    ]


def test_an_empty_reply_cell_is_not_a_wrong_answer(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("question,answer,response\nWho?,me,\nWhy?,so,\n")
    assert not load_questions(str(path), True).answered
    path.write_text("question,answer,response\nWho?,me,you\nWhy?,so,\n")
    assert [record["response"] for record in load_questions(str(path), True).records] == ["you", None]


def test_chat_messages(tmp_path):
    turns = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "me"}]
    assert pairs(write_jsonl(tmp_path / "a.jsonl", [{"messages": turns}])) == [("Who?", "me")]


@pytest.mark.parametrize(
    "confidences", [("0.85", "1", ""), ("85%", "100 %", ""), ("85", "100", "NA"), ("0,85", "1", "")]
)
def test_logged_confidences_and_grades(tmp_path, confidences):
    lines = [f"{confidence};{grade}\n" for confidence, grade in zip(confidences, ("TRUE", "0", "yes"), strict=True)]
    (tmp_path / "a.csv").write_text("Confidence;Correct\n" + "".join(lines))
    records = read_records(tmp_path / "a.csv", ["confidence", "correct"])
    assert [(r["confidence"], r["correct"]) for r in records] == [(0.85, True), (1, False), (None, True)]


@pytest.mark.parametrize("confidences", [(0.5, 85), (7, 9), (250, 50), (-0.1, 0.5), ("high", 0.5)])
def test_unclear_confidences_are_refused(tmp_path, confidences):
    path = write_jsonl(tmp_path / "a.jsonl", [{"confidence": value, "correct": True} for value in confidences])
    with pytest.raises(ConfTunerError, match=r"line \d.*confidence"):
        read_records(path, ["confidence", "correct"])


HUB_ROWS = {
    "hotpotqa": ({"answer": "Oslo", "context": {"title": ["a"], "sentences": [["b"]]}}, ["Oslo"]),
    "triviaqa": ({"answer": {"value": "Oslo", "aliases": ["Oslo", "Christiania"]}}, ["Oslo", "Christiania"]),
    "strategyqa": ({"answer": False}, ["no"]),
    "gsm8k": ({"answer": "2 * 600 = 1200\n#### 1,200"}, ["1,200"]),
    "truthfulqa": ({"best_answer": "a", "correct_answers": ["a", "b"], "incorrect_answers": ["c"]}, ["a", "b"]),
}


@pytest.mark.parametrize("name", HUB_ROWS)
def test_each_task_reads_the_hubs_columns_from_the_hub_or_a_file(name, tmp_path, monkeypatch):
    row, references = HUB_ROWS[name]
    row, calls = row | {"question": "Where?"}, []

    def load_dataset(*args, split):
        calls.append((*args, split))
        return datasets.Dataset.from_list([row])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    for source in (name, f"{name}:{write_jsonl(tmp_path / 'a.jsonl', [row])}"):
        questions = load_questions(source, False)
        assert questions.task == TASKS[name]
        assert questions.records[0]["references"] == references and "context" not in questions.records[0]
    row = {"question": "Where?", "answer": "Oslo"}
    assert load_questions("someone/quiz:easy@dev", False).name == "quiz"
    assert calls == [(TASKS[name].dataset, TASKS[name].config, TASKS[name].eval_split), ("someone/quiz", "easy", "dev")]


def test_file_names_get_their_folder_only_where_they_clash(tmp_path):
    sets = [load_questions(write_jsonl(tmp_path / f"{n}.jsonl", OBJECTS), False) for n in ("a/test", "b/test", "b/dev")]
    name_apart(sets)
    assert [questions.name for questions in sets] == ["a/test", "b/test", "dev"]


def test_two_configs_of_a_hub_dataset_are_named_apart(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, split: datasets.Dataset.from_list(OBJECTS[:3]))
    sets = [load_questions(f"someone/quiz:{config}@dev", False) for config in ("easy", "hard")]
    name_apart(sets)
    assert [questions.name for questions in sets] == ["someone/quiz/easy@dev", "someone/quiz/hard@dev"]


def test_splitting_keeps_every_spelling_of_a_question_on_one_side():
    records = [{"question": form.format(i)} for i in range(50) for form in ("What is {}?", " what  is {}")]
    train, held_out = split_by_question(records, 0.2, seed=1)
    assert (len(train), len(held_out)) == (80, 20) and not any(overlap(train, held_out))
    assert split_by_question(records, 0.2, seed=1)[1] == held_out != split_by_question(records, 0.2, seed=2)[1]
    assert overlap([{"question": "What is 2+2?"}], [{"question": "What is 2-2?"}]) == [False]


def test_the_built_in_questions_do_not_overlap():
    train, held_out = (load_questions("quickstart", training).records for training in (True, False))
    assert len(train) > len(held_out) > 100 and not any(overlap(train, held_out))
