"""What a file accepts as right: the option that it names, and never a placeholder."""

import json

import datasets
import pytest

from conftuner_trl import ConfTunerError
from conftuner_trl.data.entries import Entry
from conftuner_trl.data.selection import DataConfig, select_for_training
from conftuner_trl.data.sources import load_questions


def asked(rows):
    return [{"question": f"Question {number}?"} | row for number, row in enumerate(rows)]


@pytest.fixture
def load(tmp_path):
    def load(rows, labelled=True, **keys):
        (tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, asked(rows))))
        return load_questions({"path": str(tmp_path / "quiz.jsonl"), **keys}, False, labelled=labelled).records

    return load


@pytest.mark.parametrize(
    "options",
    [
        {"choices": ["red", "", "blue", "grey"]},
        {"choices": ["red", None, "blue", "grey"]},
        {"choices": {"label": list("ABCD"), "text": ["red", " ", "blue", "grey"]}},
        {"A": "red", "B": "", "C": "blue", "D": "grey"},
    ],
)
def test_an_index_counts_a_blank_option(load, options):
    first, _ = load([options | {"answer": 2}, options | {"answer": 0}])
    assert first["references"] == ["C"] and first["choices"] == {"A": "red", "C": "blue", "D": "grey"}
    with pytest.raises(ConfTunerError, match="line 1.*a blank one"):
        load([options | {"answer": 1}, options | {"answer": 0}])


@pytest.mark.parametrize(
    ("options", "answer", "right"),
    [
        (["Co", "CO", "co"], "CO", ["B"]),
        (["Co", "CO", "tin"], "TIN", ["C"]),
        (["up", "down", "up"], "up", ["A", "C"]),
        (["up", "down", "up"], "C", ["A", "C"]),
        (["up", "down", "up"], 0, ["A", "C"]),
        (["up", "down", "Up"], "C", ["C"]),
        ([f"class {number}" for number in range(30)], "class 27", ["AB"]),
    ],
)
def test_an_answer_names_the_option_that_was_meant(load, options, answer, right):
    (record,) = load([{"choices": options, "answer": answer}])
    assert record["references"] == right and list(record["choices"].values()) == options


@pytest.mark.parametrize(
    ("options", "answer", "message"),
    [
        (["Co", "CO"], "co", "letter case"),
        (["the", "a"], "a", "several ways"),
        ({"label": ["A", "B"], "text": ["x", "y", "z"]}, "A", "3 options have the labels"),
        ({"label": ["A", "B", "C"], "text": ["x", "y"]}, "A", "2 options have the labels"),
        ({"label": ["A", "A"], "text": ["x", "y"]}, "A", "a label of its own"),
    ],
)
def test_unclear_options_are_refused(load, options, answer, message):
    with pytest.raises(ConfTunerError, match=f"quiz.jsonl.*{message}"):
        load([{"choices": options, "answer": answer}])


def test_one_bad_cell_does_not_lose_every_rows_options(load):
    with pytest.raises(ConfTunerError, match="line 2, column 'choices'"):
        load([{"choices": ["x", "y"], "answer": "A"}, {"choices": "x or y", "answer": "A"}])


@pytest.mark.parametrize(
    "row",
    [
        {"label": -1},
        {"answer": "-1"},
        {"label": -1, "choices": ["x", "y"]},
        {"answer": {"value": "<unk>", "aliases": []}},
        {"answerKey": "", "choices": ["x", "y"]},
        {"answer": None},
    ],
)
def test_hidden_answers_are_refused_unless_none_are_needed(load, row):
    with pytest.raises(ConfTunerError, match="quiz.jsonl has no accepted answers"):
        load([row] * 4)
    assert [record["references"] for record in load([row] * 4, labelled=False)] == [[]] * 4


@pytest.mark.parametrize(("column", "answers"), [("answer", [-1]), ("answer", [-1, 0, 1, 2]), ("label", [-1, 0, 1])])
def test_minus_one_can_be_an_answer(load, column, answers):
    assert [r["references"] for r in load([{column: answer} for answer in answers])] == [[str(a)] for a in answers]


def test_minus_one_among_class_numbers_is_no_answer(load):
    rows = [{"label": label} for label in (0, -1, 1, 2)]
    with pytest.raises(ConfTunerError, match="line 2.*hidden"):
        load(rows)
    assert [record["references"] for record in load(rows, skip_bad_rows=True)] == [["0"], ["1"], ["2"]]


@pytest.fixture
def hub(monkeypatch):
    """A dataset with a hidden test split, which has only a script unless a revision is asked for."""
    features = datasets.Features(question=datasets.Value("string"), target=datasets.ClassLabel(names=["no", "yes"]))
    splits = {"train": [0, 0], "test": [-1, -1], "validation": [1, 0]}

    def names(*_, revision=None):
        if revision != "refs/convert/parquet":
            raise RuntimeError("Dataset scripts are no longer supported, but found quiz.py")
        return list(splits)

    def load_dataset(*_, split, revision=None):
        names(revision=revision)
        return datasets.Dataset.from_list(asked({"target": label} for label in splits[split]), features)

    monkeypatch.setattr(datasets, "get_dataset_split_names", names)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return splits


def test_a_hub_split_with_answers_is_chosen_or_named(hub):
    entry = {"path": "someone/quiz", "revision": "refs/convert/parquet"}
    assert [record["references"] for record in load_questions(entry, False).records] == [["1"], ["0"]]
    with pytest.raises(ConfTunerError, match="'test' of someone/quiz are hidden.*split: validation"):
        load_questions(entry | {"split": "test"}, False)
    del hub["validation"]
    with pytest.raises(ConfTunerError, match="hidden.*split: train"):
        load_questions(entry, False)


@pytest.mark.parametrize("training", [True, False])
def test_a_dataset_that_is_only_a_script_names_the_way_out(hub, training):
    with pytest.raises(ConfTunerError, match="someone/quiz.*revision: refs/convert/parquet"):
        load_questions("someone/quiz", training)


def test_an_entrys_numbers_are_read_however_yaml_gives_them():
    entry = Entry.of({"path": "a.xlsx", "weight": "1e3", "max_samples": "2e2", "correct_from": "4e0", "sheet": 2024})
    assert (entry.weight, entry.max_samples, entry.flags) == (1000, 200, {"correct_from": 4, "sheet": "2024"})
    for key, value in (("weight", "heavy"), ("weight", "nan"), ("max_samples", "1e-1"), ("correct_from", "four")):
        with pytest.raises(ConfTunerError, match=f"{key} of a.xlsx"):
            Entry.of({"path": "a.xlsx", key: value})


def test_an_entry_too_small_to_split_is_named(tmp_path):
    (tmp_path / "one.csv").write_text("question,answer\nWho?,me\n")
    with pytest.raises(ConfTunerError, match="one.csv holds a single question"):
        select_for_training(DataConfig(train_data=["quickstart", str(tmp_path / "one.csv")]), 0)
