"""However an audit sheet is filled in and saved, it gives no false promise."""

import json

import pandas as pd
import pytest
from conftest import write_jsonl

from conftuner_trl.cli import main


@pytest.fixture
def sheet(tmp_path, monkeypatch):
    """A sample of a whole log without ids, of whose replies three in ten are blank and wrong."""
    monkeypatch.chdir(tmp_path)
    rows = [{"question": f"{i}?", "response": "So." * (i % 10 > 2), "confidence": 0.9} for i in range(200)]
    assert main(["sample", write_jsonl(tmp_path / "log.jsonl", rows), "--size", "999", "--output", "drawn.csv"]) == 0
    drawn = pd.read_csv("drawn.csv")
    assert len(drawn) == 200
    return drawn.assign(correct=drawn["response"].notna())


def promise(sheet, capsys, is_joined=False):
    sheet.to_csv("audit.csv", index=False)
    capsys.readouterr()
    files = ["log.jsonl", "--labels", "audit.csv", "--join", "id"] if is_joined else ["audit.csv"]
    assert main(["threshold", *files, "--max_error", "0.2", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("is_joined", [False, True])
def test_sorting_doesnt_hide_the_rows_that_were_left_blank(sheet, is_joined, capsys):
    only_right = sheet.assign(correct=sheet["correct"].map({True: "WAHR"}), audit="WAHR").sort_values("correct")
    assert "count as wrong" in (found := promise(only_right, capsys, is_joined))["explanation"]
    assert found["threshold"] is None
    stopped_early = sheet.assign(correct=["yes"] * 50 + [None] * 150).sort_values("id")
    assert promise(stopped_early, capsys, is_joined)["accepted"] == 50


def test_a_row_that_is_pasted_twice_counts_once(sheet, capsys):
    assert promise(pd.concat([sheet[:20], sheet[:20]]), capsys)["n"] == 20


def test_no_promise_skips_a_label_that_cannot_be_read(sheet, capsys):
    sheet.assign(correct=sheet["correct"].map({True: "yes", False: "partly"})).to_csv("audit.csv", index=False)
    assert main(["threshold", "audit.csv", "--max_error", "0.2", "--skip_bad_rows"]) == 1
    assert "No promise" in capsys.readouterr().err


def test_a_sheet_that_was_cut_down_still_excludes_its_replies(sheet):
    sheet[["id", "question", "response", "correct"]][:150].to_csv("first.csv", index=False)
    assert main(["sample", "log.jsonl", "--size", "999", "--exclude", "first.csv", "--output", "second.csv"]) == 0
    assert set(pd.read_csv("second.csv")["id"]) == set(sheet["id"][150:])
