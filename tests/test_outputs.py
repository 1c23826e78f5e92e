"""No command changes a byte of its inputs, or of any file that it didn't write."""

import os
import random
from pathlib import Path

import pytest
from conftest import metrics, rows
from matplotlib.figure import Figure

from conftuner_trl.cli import main
from conftuner_trl.data.writing import write_table
from conftuner_trl.hub.run_files import own_files
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.models.cache import cached
from conftuner_trl.outputs import as_private_as
from conftuner_trl.storage import scratch_beside, write_text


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


@pytest.mark.parametrize(
    "name", ["README.md", "tokenizer.json", "run.json", "metrics.json", "reliability.png", "checkpoint-7/a.bin"]
)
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
    # A run guards only the names that it lists, so it must write no other.
    written = {path.relative_to(run).as_posix() for path in contents(run)}
    assert written == {"run.json", *RunFolder(str(run)).read()["files"]} and "reliability.png" in written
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


def test_a_chart_that_the_user_saves_during_a_run_is_kept(flags, tmp_path, capsys):
    chart = tmp_path / "run/reliability.png"
    Figure().savefig(tmp_path / "mine.png")
    with open(tmp_path / "grader.py", "a") as file:
        file.write(f" if __import__('shutil').copy({str(tmp_path / 'mine.png')!r}, {str(chart)!r}) else None")
    assert main(["run", "smollm2", *flags]) == 1 and "reliability.png would be replaced" in capsys.readouterr().err
    assert chart.read_bytes() == (tmp_path / "mine.png").read_bytes()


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


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(
    ("mode", "source", "output", "expected"),
    [
        (0o755, "top/data/log.csv", "out.txt", 0o644),
        (0o711, "top/data/log.csv", "out.txt", 0o644),
        (0o750, "top/data/log.csv", "out.txt", 0o640),
        (0o700, "top/data/log.csv", "out.txt", 0o600),
        (0o744, "top/data/log.csv", "out.txt", 0o600),
        (0o700, "top/data", "out.txt", 0o600),
        (0o700, "link.csv", "out.txt", 0o600),
        (0o700, "top/data/log.csv", "top/out.txt", 0o644),
    ],
)
def test_a_closed_folder_above_an_input_closes_an_output_outside_it(
    mode, source, output, expected, tmp_path, usual_umask
):
    write_table(tmp_path / "top/data/log.csv", rows(2))
    (tmp_path / "link.csv").symlink_to("top/data/log.csv")
    (tmp_path / "top").chmod(mode)
    for _ in ("created", "replaced"):
        with as_private_as([tmp_path / source], [tmp_path / output]):
            write_text(tmp_path / output, "rows")
        assert (tmp_path / output).stat().st_mode & 0o777 == expected
        (tmp_path / output).chmod(0o644)


def test_private_results_are_not_appended_to_an_open_file_of_the_cache(tmp_path, usual_umask):
    write_table(tmp_path / "top/log.csv", rows(2))
    (tmp_path / "top").chmod(0o700)
    cached(tmp_path, "", ["open"], enumerate)
    with as_private_as([tmp_path / "top/log.csv"]):
        assert cached(tmp_path, "", ["open", "secret"], enumerate) == ["open", "secret"]
    modes = {"secret" in path.read_text(): path.stat().st_mode & 0o777 for path in tmp_path.glob("answers/*/*")}
    assert modes == {False: 0o644, True: 0o600}


def test_nothing_made_from_a_closed_folder_is_open_to_others(flags, tmp_path, usual_umask):
    (tmp_path / "closed").mkdir(0o700)
    test, run = (tmp_path / "test.jsonl").rename(tmp_path / "closed/test.jsonl"), tmp_path / "run"
    assert main(["run", "smollm2", *flags, "--eval_data", str(test), "--p_true", "false"]) == 0
    assert main(["predict", str(run), str(test), "--output", str(tmp_path / "rated.csv")]) == 0
    written = [tmp_path / "rated.csv", *contents(run), *contents(tmp_path / "cache/answers")]
    assert run / "report.html" in written and not [path for path in written if path.stat().st_mode & 0o077]
