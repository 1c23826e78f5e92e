"""No command changes a byte of its inputs, or of any file that it didn't write."""

import os
import random
from pathlib import Path

import pytest
from conftest import metrics, rows

from conftuner_trl.artifacts.run_files import own_files
from conftuner_trl.artifacts.run_folder import RunFolder
from conftuner_trl.cli import main
from conftuner_trl.data.writing import write_table
from conftuner_trl.storage import scratch_beside


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def unchanged(before):
    return all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize("seed", range(3))
def test_no_file_command_changes_a_users_file(seed, tmp_path, monkeypatch):
    rng, folder = random.Random(seed), tmp_path / "mine"
    names = [f"log{suffix}" for suffix in (".csv", ".xlsx", ".jsonl", ".tsv", ".json")]
    for name in names:
        write_table(folder / name, [row | {"confidence": 0.5, "correct": True} for row in rows(3)])
    (folder / "notes.html").write_text("mine")
    (folder / "link.csv").symlink_to(folder / "log.csv")
    (folder / "twin.csv").hardlink_to(folder / "log.csv")
    monkeypatch.chdir(folder)
    before, statuses = contents(folder), set()
    for _ in range(25):
        source = rng.choice([path.name for path in sorted(folder.iterdir())])
        output = rng.choice(
            [
                source,
                f"../mine/{source}",
                f"missing/../{source}",
                "missing/../notes.html",
                *names,
                "link.csv",
                "twin.csv",
                "notes.html",
                ".",
                *["new.csv"] * 5,
            ]
        )
        command = rng.choice(["grade", "grade", "prepare", "report"])
        given = contents(folder)[folder / source]
        statuses.add(main([command, source, "--output", output]))
        assert main(["score", source]) == main(["threshold", source, "--max_error", "1e-20"])
        assert unchanged(before) and Path(source).read_bytes() == given
    assert statuses == {0, 1}


def test_a_command_replaces_its_own_output_until_it_is_edited(tmp_path, capsys):
    write_table(tmp_path / "log.csv", rows(2))
    command = ["grade", str(tmp_path / "log.csv"), "--output", str(tmp_path / "out.csv")]
    assert main(command) == main(command) == 0 and "question," in (tmp_path / "out.csv").read_text()
    with open(tmp_path / "out.csv", "a") as file:
        file.write("my note")
    assert main(command) == 1 and "Choose another output" in capsys.readouterr().err


def test_a_replaced_output_keeps_its_mode_and_its_link_and_leaves_nothing_behind(tmp_path):
    folder = tmp_path / "mine"
    write_table(folder / "log.csv", rows(2))
    (folder / "link.csv").symlink_to("out.csv")
    command = ["grade", str(folder / "log.csv"), "--output", str(folder / "link.csv")]
    assert main(command) == 0
    (folder / "out.csv").chmod(0o600)
    killed = scratch_beside(folder / "out.csv")
    killed.with_name(killed.name.replace(f"-{os.getpid()}.", f"-{2**22 + 1}.")).write_text("half")
    assert (
        main(command) == 0
        and (folder / "link.csv").is_symlink()
        and (folder / "out.csv").stat().st_mode & 0o777 == 0o600
    )
    assert sorted(path.name for path in folder.iterdir()) == ["link.csv", "log.csv", "out.csv"]


def test_a_second_run_in_one_folder_is_refused(flags, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    with RunFolder(str(tmp_path / "run")).locked():
        assert main(["run", "smollm2", *flags]) == 1 and "Another run is writing" in capsys.readouterr().err
    (tmp_path / "run/README.md").write_text("mine")
    assert main(["run", "smollm2", *flags, "--output_dir", f"{tmp_path}/missing/../run"]) == 1
    assert list(contents(tmp_path / "run").values()) == [b"mine"]


@pytest.mark.parametrize("name", ["README.md", "tokenizer.json", "run.json", "metrics.json", "checkpoint-7/a.bin"])
def test_a_run_refuses_a_folder_where_it_would_replace_a_users_file(flags, name, tmp_path, capsys):
    (tmp_path / "run" / name).parent.mkdir(parents=True)
    (tmp_path / "run" / name).write_text('{"mine": 1}')
    before = contents(tmp_path / "run")
    assert main(["run", "smollm2", *flags, "--overwrite_output_dir"]) == 1
    assert name in capsys.readouterr().err and contents(tmp_path / "run") == before


def test_no_model_command_changes_a_users_file(flags, model_dir, tmp_path, capsys):
    command, run = ["run", "smollm2", *flags, "--p_true", "false", "--overwrite_output_dir"], tmp_path / "run"
    inputs = contents(tmp_path) | contents(Path(model_dir))
    assert main([*command, "--output_dir", model_dir]) == 1 and "holds the base model" in capsys.readouterr().err
    assert main(command) == 0
    mine = [run / name for name in ("adapter_notes.txt", "checkpoint-ideas.md", "_records/mine.csv", "_records/test/x")]
    inputs |= {path: b"mine" for path in mine if path.write_bytes(b"mine")}
    assert main([*command, "--seed", "1"]) == 0 and metrics(run)
    finished = contents(run)
    assert main([*command, "--train_data", str(run / "_records/train.jsonl")]) == 1
    assert "is an input" in capsys.readouterr().err
    for job in (["evaluate"], ["self-correct"], ["cascade", "--strong_model", model_dir]):
        for output in (run, tmp_path / "out", tmp_path):
            main([job[0], str(run), *job[1:], "--output_dir", str(output)])
    for job in ("tables", "export"):
        assert main([job, str(run), "--output", str(run / "metrics.json")]) == 1
    first = (tmp_path / "out/self_correction.json").read_text()
    assert main(["self-correct", str(run), "--threshold", "0", "--output_dir", str(tmp_path / "out")]) == 0
    assert (tmp_path / "out/earlier-1/self_correction.json").read_text() == first
    assert unchanged(inputs | finished)
    (run / "README.md").write_text("My card")
    assert main(command) == 1 and (run / "README.md").read_text() == "My card"


def test_an_edit_that_is_made_while_a_command_runs_is_kept(tmp_path):
    write_table(tmp_path / "log.csv", rows(2))
    (tmp_path / "edit.py").write_text(f"def edit(*_): open({str(tmp_path / 'out.csv')!r}, 'w').write('mine')")
    command = ["grade", str(tmp_path / "log.csv"), "--output", str(tmp_path / "out.csv")]
    assert main([*command, "--grader", f"{tmp_path}/edit.py:edit"]) == main(command) == 1
    assert (tmp_path / "out.csv").read_text() == "mine"


def test_an_unfinished_run_does_not_take_a_users_files_for_its_own(tmp_path):
    for name in ("report.html", "checkpoint-9/notes.txt", "checkpoint-9/optimizer.pt", "tokenizer.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    assert own_files(tmp_path, {"stage": "started"}) == ["checkpoint-9/optimizer.pt"]
    assert own_files(tmp_path, {"stage": "trained", "files": {}}) == []
