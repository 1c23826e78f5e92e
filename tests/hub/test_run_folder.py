"""Replacing a run: the old one stays whole until the new one has finished."""

import json
import shutil
from pathlib import Path

import pytest

from conftuner_trl import ConfTunerError
from conftuner_trl.hub.run_folder import RunFolder

FILES = ("adapter_model.safetensors", "conftuner.json", "_records/train.jsonl")


def begin(path, seed):
    recipe = {"seed": seed}
    manifest = {"recipe": recipe, "resolved_recipe": recipe, "fingerprints": {}, "launch": {}, "tasks": {}}
    return RunFolder(str(path)).open(manifest, overwrite=True)


def finish(folder, text, *more):
    for name in (*FILES, *more):
        (folder.path / name).parent.mkdir(exist_ok=True)
        (folder.path / name).write_text(text)
    folder.reach("finished")
    return folder


def texts(path):
    files = (file for file in path.rglob("*") if file.is_file() and file.name != "run.json")
    return {file.relative_to(path).as_posix(): file.read_text() for file in files}


@pytest.fixture
def old(tmp_path):
    finish(begin(tmp_path / "run", 1)[0], "old", "threshold.json", "checkpoint-9/optimizer.pt")
    (tmp_path / "run/notes.txt").write_text("mine")
    return tmp_path / "run"


@pytest.mark.parametrize("seed", [1, 2])
def test_an_unfinished_replacement_changes_nothing_and_is_resumed_or_started_anew(old, seed):
    before = texts(old)
    new, stage = begin(old, seed)
    (new.path / "adapter_model.safetensors").write_text("half")
    new.reach("trained")
    assert stage == "new" and new.put_in_place().path == new.path != old
    assert begin(old, seed)[1] == "trained"
    assert begin(old, 3)[1] == "new" and texts(old) == before
    assert json.loads((old / "run.json").read_text())["stage"] == "finished"


@pytest.mark.parametrize("steps", range(10))
def test_a_replacement_that_is_stopped_at_any_step_of_moving_in_is_completed(old, steps, monkeypatch):
    new, left = finish(begin(old, 2)[0], "new"), iter(range(steps))

    def stopping(function):
        def step(path, *args, **kwargs):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return function(path, *args, **kwargs)

        return step

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "unlink", stopping(Path.unlink))
        patch.setattr(shutil, "move", stopping(shutil.move))
        new.put_in_place()
    found = texts(old)
    assert "conftuner.json" not in found or len({found[name] for name in FILES}) == 1
    folder, stage = begin(old, 2)
    assert (folder.path, stage) == (old, "finished")
    assert texts(old) == dict.fromkeys(FILES, "new") | {"notes.txt": "mine"}


@pytest.mark.parametrize("name", ["reliability.png", "conftuner.json", "notes.txt"])
def test_a_file_that_the_user_writes_meanwhile_is_kept_and_so_are_both_runs(old, name):
    new = finish(begin(old, 2)[0], "new", name)
    (old / name).write_text("mine")
    before = texts(old)
    with pytest.raises(ConfTunerError, match=f"{name} would be replaced"):
        new.put_in_place()
    assert texts(old) == before
    (old / name).unlink()
    assert begin(old, 2)[1] == "finished" and texts(old)[name] == "new"
