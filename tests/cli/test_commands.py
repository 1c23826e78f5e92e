import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from conftest import read_jsonl, rows, write_jsonl
from hatchling.builders.wheel import WheelBuilder

from conftuner_trl.bundled import bundled
from conftuner_trl.cli import main

JOBS = {
    "Train a model": ["run", "recipes", "configs", "evaluate"],
    "Use and ship it": ["ask", "predict", "calibrate", "export", "push"],
    "Check a file of replies": ["grade", "score", "report"],
    "Rate live traffic": ["prepare", "serve", "sample", "threshold", "monitor"],
    "Reproduce the paper": ["self-correct", "cascade", "tables"],
}


def test_grade_then_score(tmp_path, capsys):
    log = [row | {"topic": "sums"} for row in rows(4)] + [{"question": "?", "response": None, "references": ["1"]}]
    graded = str(tmp_path / "graded.jsonl")
    assert main(["grade", write_jsonl(tmp_path / "log.jsonl", log), "--grader", "number", "--output", graded]) == 0
    assert [record["correct"] for record in read_jsonl(graded)] == [True, False, True, False, None]
    assert read_jsonl(graded)[0] == log[0] | {
        "id": 0,
        "answer": "1",
        "graded_answer": "1",
        "confidence": 0.9,
        "correct": True,
    }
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


def test_score_reads_a_confidence_from_each_reply_unless_the_file_has_a_column_of_them(tmp_path, capsys):
    replies = {"Answer: Oslo\nConfidence: 90%": True, "Answer: Rome\nProbability: 0.3": False, "Bern": True}
    graded = [{"response": text, "correct": correct} for text, correct in replies.items()]
    for more, brier, unparsed in (({}, 0.05, 1), ({"confidence": 0.5}, 0.25, 0)):
        assert main(["score", write_jsonl(tmp_path / "a.jsonl", [row | more for row in graded]), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        assert (round(found["brier"], 6), found["unparsed"]) == (brier, unparsed)
    assert main(["score", write_jsonl(tmp_path / "b.jsonl", graded[2:])]) == 1
    assert "confidence" in capsys.readouterr().err


def test_parse_reply_imports_no_torch():
    reply = "conftuner_trl.parse_reply('Answer: Oslo\\nConfidence: 80%')"
    code = f"import sys, conftuner_trl; r = {reply}; print(r.answer, r.confidence, 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "Oslo 0.8 False\n"


def test_light_commands_import_no_torch(tmp_path):
    path = write_jsonl(tmp_path / "log.jsonl", rows(2))
    commands = [["grade", path, "--output", f"{path}.csv"], ["score", f"{path}.csv"], ["recipes", "quickstart"]]
    code = f"import sys, conftuner_trl.cli as c; assert not any(map(c.main, {commands})) and 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_a_built_wheel_works_outside_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parents[2])).build(directory=str(tmp_path), versions=["standard"])
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    for command, expected in (("recipes quickstart", "train_data: quickstart"), ("configs fsdp", "fsdp_version: 2")):
        code = f"import conftuner_trl.cli as c; print(c.__file__); c.main({command.split()})"
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "site", capture_output=True, text=True)
        assert done.stdout.startswith(str(tmp_path)) and expected in done.stdout
    assert all(
        (tmp_path / "site/conftuner_trl" / name).exists()
        for name in ("hub/templates/card.md", "evaluation/templates/report.html", "recipes/run.py")
    )


def printed_by(words, capsys):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == 0
    return capsys.readouterr().out


def test_version(capsys):
    assert printed_by(["--version"], capsys) == f"conftuner-trl {version('conftuner-trl')}\n"


def test_help_groups_the_commands_by_job(capsys):
    sections = dict(re.findall(r"(?m)^([A-Z].*):\n((?:  .*\n)+)", printed_by(["--help"], capsys)))
    assert {job: re.findall(r"(?m)^  (\S+) +\S", lines) for job, lines in sections.items()} == JOBS


@pytest.mark.parametrize("command", [command for commands in JOBS.values() for command in commands])
def test_every_command_has_its_own_help(command, capsys):
    assert printed_by([command, "--help"], capsys).startswith(f"usage: conftuner {command} ")


@pytest.mark.parametrize(("command", "folder"), [("recipes", "recipes"), ("configs", "accelerate_configs")])
def test_each_bundled_file_is_listed_with_its_purpose(command, folder, capsys):
    assert main([command]) == 0
    purposes = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(purposes) == list(bundled(folder)) and len(set(purposes.values())) == len(purposes)
    for name, path in bundled(folder).items():
        assert path.read_text().startswith(f"# {purposes[name]}\n")
        assert not purposes[name].startswith(("accelerate launch", "Hardware", "Licence"))
