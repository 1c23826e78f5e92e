"""Files as people save them, and the files that we write."""

import csv
import datetime
import json

import openpyxl
import pytest

from conftuner_trl import ConfTunerError
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.reading import read_records
from conftuner_trl.data.selection import DataConfig, select_for_training
from conftuner_trl.data.workbooks import read_sheets
from conftuner_trl.data.writing import write_table


def pairs(path, **options):
    return [
        (r["question"], *r["references"]) for r in read_records(path, ["question", "references"], Columns(**options))
    ]


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book, book.active


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "question,answer\nWhere?,\"['Rome, Italy' 'Rome']\"", [("Where?", "Rome, Italy", "Rome")]),
        ("a.tsv", 'question\tanswer\n"Tall\ta\nWide?\tb\nA 12"\tc\n', [('"Tall', "a"), ("Wide?", "b"), ('A 12"', "c")]),
        ("a.tsv", 'question\tanswer\n"Emma" is by?\tAusten\n', [('"Emma" is by?', "Austen")]),
        ("a.txt", 'question\tanswer\n"Two\nlines, ""so""?"\tyes\n', [('Two\nlines, "so"?', "yes")]),
        ("a.jsonl", '{"question": "Cut \\ud83d", "answer": "\\ud83d\\ude00"}', [("Cut \ufffd", "😀")]),
        ("a.jsonl", f'{{"question": "Big?", "answer": {"7" * 5000}}}', [("Big?", "7" * 5000)]),
    ],
    ids=range(6),
)
def test_text_files(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert pairs(tmp_path / name) == expected


@pytest.mark.parametrize(("name", "encoding"), [("a.csv", "cp1252"), ("a.txt", "utf-16")])
def test_another_encoding_is_named_by_its_key(tmp_path, name, encoding):
    (tmp_path / name).write_text("question\tanswer\r\nCafé?\t€5\r\n", encoding=encoding, newline="")
    with pytest.raises(ConfTunerError, match="--encoding"):
        pairs(tmp_path / name)
    assert pairs(tmp_path / name, encoding=encoding) == [("Café?", "€5")]


@pytest.mark.parametrize(
    ("row", "message"),
    [('"answer": ' + "[" * 600 + "]" * 600, "line 1: JSON nested"), (f'"response": "{"x" * 1_000_001}"', "limit")],
    ids=["deep", "long"],
)
def test_limits(tmp_path, row, message):
    (tmp_path / "a.jsonl").write_text(f'{{"question": "?", {row}}}')
    with pytest.raises(ConfTunerError, match=message):
        read_records(tmp_path / "a.jsonl", [])


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    answers = [datetime.date(1969, 7, 20), datetime.time(14, 30), 1 / 3, "a_x000D_\nb"]
    book, sheet = workbook([["question", "answer", "context", "rank"], *([f"{i}?", a] for i, a in enumerate(answers))])
    sheet["B4"].number_format, sheet["C2"], sheet["D2"], sheet["G3"], sheet["G9"] = (
        "# ?/?",
        "Shared.",
        "#N/A",
        "note",
        "note",
    )
    sheet.merge_cells("C2:C4")
    book.save(tmp_path / "a.xlsx")
    assert [answer for _, answer in pairs(tmp_path / "a.xlsx")] == ["1969-07-20", "14:30", "1/3", "a\nb"]
    assert [r["context"] for r in read_records(tmp_path / "a.xlsx", [])] == ["Shared."] * 3 + [""]
    for value, message in (
        ("=1+1", "B2 is a formula with no stored value"),
        ("#N/A", "B2 holds the spreadsheet error"),
    ):
        sheet["B2"] = value
        book.save(tmp_path / "a.xlsx")
        with pytest.raises(ConfTunerError, match=message):
            pairs(tmp_path / "a.xlsx")


def test_an_example_sheet_is_not_the_data(tmp_path):
    book, _ = workbook([["question", "answer"], *([f"{i}?", "a"] for i in range(50))])
    other = book.create_sheet("Other")
    other.append(["question", "answer", "context"])
    other.append(["Like this?", "b", "c"])
    book.save(tmp_path / "a.xlsx")
    assert len(pairs(tmp_path / "a.xlsx")) == 50
    for _ in range(9):
        other.append(["And this?", "b", "c"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ConfTunerError, match="--sheet"):
        pairs(tmp_path / "a.xlsx")
    assert len(pairs(tmp_path / "a.xlsx", sheet="Other")) == 10


def test_grades_in_other_words_and_a_confidence_rounded_past_one(tmp_path):
    (tmp_path / "a.csv").write_text(
        "correct,confidence\nWAHR,1.0000001\nFALSCH,0.5\nup,0\nThumbs down,0\npass,0\nfail,0"
    )
    records = read_records(tmp_path / "a.csv", ["correct", "confidence"])
    assert [r["correct"] for r in records] == [True, False] * 3 and records[0]["confidence"] == 1


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".json", ".jsonl"])
def test_written_text_stays_text_and_reads_back(tmp_path, suffix):
    texts = ["=1+1", "@me", "-8", "'=x", "+a", 'two\n"lines"', "007", "_x000D_", "bell\x07!", "é"]
    path = tmp_path / f"a{suffix}"
    write_table(path, [{"question": text, "references": [text, "b"], "=top": 1} for text in texts])
    assert pairs(path) == [(text, text, "b") for text in texts]
    if suffix == ".xlsx":
        assert all(cell.data_type != "f" for row in openpyxl.load_workbook(path).active for cell in row)
    elif suffix == ".csv":
        with path.open(encoding="utf-8-sig") as file:
            assert [cell for row in csv.reader(file) for cell in row if cell[0] in "=+-@"] == ["-8"]
    elif suffix == ".json":
        assert len(json.loads(path.read_text())) == len(texts)


@pytest.mark.parametrize("value", ["a note", None])
def test_a_far_cell_is_not_walked_to(tmp_path, value):
    book, sheet = workbook([["question", "answer"], ["Who?", "me"]])
    sheet["XFD1048576"] = value
    sheet["XFD1048576"].number_format = "0.00"
    sheet.merged_cells.add("D5:Z1000000")
    book.save(tmp_path / "a.xlsx")
    assert len(read_sheets(tmp_path / "a.xlsx")["Sheet"]) == 2 + bool(value)
    assert pairs(tmp_path / "a.xlsx") == [("Who?", "me")]


def test_two_sheets_of_a_workbook_are_two_sets(tmp_path):
    book = openpyxl.Workbook()
    for name in ("rivers", "peaks"):
        sheet = book.create_sheet(name)
        for row in [["question", "answer"], *([f"Which of the {name} is number {i}?", name] for i in range(5))]:
            sheet.append(row)
    book.save(tmp_path / "quiz.xlsx")
    entries = [{"path": str(tmp_path / "quiz.xlsx"), "sheet": name} for name in ("rivers", "peaks")]
    train, held_out = select_for_training(DataConfig(train_data=entries), 0)
    assert [[r["references"] for r in q.records] for q in train] == [[["rivers"]] * 4, [["peaks"]] * 4]
    assert [questions.name for questions in held_out] == ["quiz-rivers", "quiz-peaks"]


DAY = datetime.datetime(1989, 11, 9)


@pytest.mark.parametrize(
    ("question", "others", "expected"),
    [
        ("The landing?", [DAY, DAY], "1969-07-20"),
        ("How many seats?", ["Oslo", 7], "25404"),
        ("The landing?", [DAY, "Oslo"], None),
        ("On what date was the landing?", ["Oslo", 7], None),
    ],
)
def test_a_date_that_lost_its_format(tmp_path, question, others, expected):
    book, sheet = workbook([["question", "answer"], [question, 25404], *(["And this?", other] for other in others)])
    book.save(tmp_path / "a.xlsx")
    if expected:
        assert pairs(tmp_path / "a.xlsx")[0] == (question, expected)
    else:
        with pytest.raises(ConfTunerError, match="cell B2 holds 25404, which may be the date 1969-07-20"):
            pairs(tmp_path / "a.xlsx")
    sheet["B2"].number_format = "0"
    book.save(tmp_path / "a.xlsx")
    assert pairs(tmp_path / "a.xlsx")[0] == (question, "25404")
