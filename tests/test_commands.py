import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import read_jsonl, rows, write_jsonl
from hatchling.builders.wheel import WheelBuilder

from conftuner_trl.cli import main
from conftuner_trl.threshold import find_threshold


def test_grade_then_score(tmp_path, capsys):
    log = [row | {"topic": "sums"} for row in rows(4)] + [{"question": "?", "response": None, "references": ["1"]}]
    graded = str(tmp_path / "graded.jsonl")
    assert main(["grade", write_jsonl(tmp_path / "log.jsonl", log), "--grader", "number", "--output", graded]) == 0
    assert [record["correct"] for record in read_jsonl(graded)] == [True, False, True, False, None]
    assert read_jsonl(graded)[0] == log[0] | {"id": 0, "answer": "1", "confidence": 0.9, "correct": True}
    again = str(tmp_path / "again.jsonl")
    assert main(["grade", graded, "--grader", "number", "--output", again]) == 0
    assert read_jsonl(again) == read_jsonl(graded)
    capsys.readouterr()
    assert main(["score", graded, "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert [metrics[key] for key in ("n", "unparsed", "ungraded", "accuracy", "ece")] == pytest.approx(
        [5, 1, 1, 0.5, 0.4]
    )


def test_score_counts_records_that_have_nothing(tmp_path, capsys):
    main(["score", write_jsonl(tmp_path / "a.jsonl", [{"confidence": None, "correct": None}] * 2), "--json"])
    assert json.loads(capsys.readouterr().out)["n"] == 2


def test_light_commands_import_no_torch(tmp_path):
    path = write_jsonl(tmp_path / "log.jsonl", rows(2))
    commands = [["grade", path, "--output", path], ["score", path], ["recipes", "quickstart"]]
    code = f"import sys, conftuner_trl.cli as c; assert not any(map(c.main, {commands})) and 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_the_thresholds_guarantee_holds_in_simulation():
    rng = np.random.default_rng(0)
    levels = np.arange(100) / 100
    # Errors hover just above the target over a long stretch, where trying many thresholds would find a lucky one.
    error = np.where(levels >= 0.9, 0.01, np.where(levels >= 0.3, 0.14, 0.7))
    found = broken = 0
    for _ in range(300):
        drawn = rng.integers(0, 100, 1000)
        right = rng.random(1000) > error[drawn]
        records = [{"confidence": levels[i], "correct": ok} for i, ok in zip(drawn, right, strict=True)]
        if (threshold := find_threshold(records, 0.1).threshold) is not None:
            found += 1
            broken += error[levels >= threshold].mean() > 0.1
    assert found > 150 and broken <= 0.05 * 300


def test_threshold_reports_its_coverage_or_why_there_is_none(tmp_path, capsys):
    def run(records, *options):
        main(["threshold", write_jsonl(tmp_path / "a.jsonl", records), "--max_error", "0.1", *options])
        return capsys.readouterr().out

    sure, unsure = {"confidence": 0.8, "correct": True}, {"confidence": 0.4, "correct": False}
    result = json.loads(run([sure] * 100 + [unsure] * 300, "--json"))
    assert (result["threshold"], result["coverage"]) == (0.8, 0.25)
    assert "too few" in run([sure] * 5) and "100.0% wrong" in run([unsure] * 500)


def test_a_built_wheel_works_outside_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parent.parent)).build(directory=str(tmp_path), versions=["standard"])
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    for command, expected in (("recipes quickstart", "train_data: quickstart"), ("configs fsdp", "fsdp_version: 2")):
        code = f"import conftuner_trl.cli as c; print(c.__file__); c.main({command.split()})"
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "site", capture_output=True, text=True)
        assert done.stdout.startswith(str(tmp_path)) and expected in done.stdout
    assert all((tmp_path / "site/conftuner_trl" / name).exists() for name in ("hub/card.md", "report/page.html"))
