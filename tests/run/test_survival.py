"""Runs that are killed, or that meet a full disk or a damaged file."""

import errno
import json
import multiprocessing
import os
import pkgutil
import resource
import signal

import pytest
import torch
from conftest import metrics, read_jsonl, weights

from conftuner_trl.cli import main
from conftuner_trl.models import cache
from conftuner_trl.teacher import study
from conftuner_trl.trainer import trainer

STEPS = ["--max_steps", "3", "--save_steps", "1", "--per_device_train_batch_size", "3"]


def killed(command, owner, function, call):
    """Run the command, and die on that call of the function."""
    owner, calls = pkgutil.resolve_name(owner), []
    original = getattr(owner, function)

    def counted(*args, **kwargs):
        calls.append(1)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(owner, function, counted)
    main(command)


def assert_same_result(one, other):
    torch.testing.assert_close(weights(one), weights(other), atol=1e-4, rtol=0)
    ours, theirs = (read_jsonl(folder / "_records/test/tuned.jsonl") for folder in (one, other))
    assert [(r["response"], r["correct"]) for r in ours] == [(r["response"], r["correct"]) for r in theirs]


def test_a_run_killed_at_each_stage_resumes_with_the_same_result(flags, tmp_path, monkeypatch, capsys):
    command = ["run", "smollm2", *flags, *STEPS, "--optim", "sgd", "--cache_dir"]
    stored, append = [], cache._Entries.append
    monkeypatch.setattr(cache._Entries, "append", lambda *entry: stored.append(1) or append(*entry))
    assert main([*command, str(tmp_path / "first"), "--output_dir", str(tmp_path / "whole")]) == 0
    everything = len(stored)

    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["conftuner_trl.run.stages", "conftuner_trl.trainer.trainer"])
    command += [str(tmp_path / "second"), "--overwrite_output_dir"]
    for stage, death in (
        ("started", ("conftuner_trl.models.cache:_Entries", "append", 4)),
        ("started", ("conftuner_trl.trainer.trainer:ConfTunerTrainer", "_save_optimizer_and_scheduler", 2)),
        ("trained", ("conftuner_trl.models.cache:_Entries", "append", 3)),
    ):
        process = processes.Process(target=killed, args=(command, *death))
        process.start()
        process.join(120)
        assert process.exitcode == -signal.SIGKILL
        assert json.loads((tmp_path / "run/run.json").read_text())["stage"] == stage

    capsys.readouterr()
    assert main(command) == 0 and "Resuming the run" in capsys.readouterr().out
    assert_same_result(tmp_path / "run", tmp_path / "whole")
    entries = [line for path in (tmp_path / "second").rglob("*.jsonl") for line in path.read_text().splitlines()]
    assert len(entries) == everything  # nothing was answered twice


def test_a_full_disk_and_a_damaged_checkpoint_lose_only_one_interval(flags, tmp_path, monkeypatch, capsys):
    command = ["run", "smollm2", *flags, *STEPS]
    assert main([*command, "--output_dir", str(tmp_path / "whole")]) == 0
    save, limits = trainer.ConfTunerTrainer._save_optimizer_and_scheduler, resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(self, folder):
        try:
            if self.state.global_step == 3:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            save(self, folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(study, "_save", None)  # the first run's passes are reused, so there is none to store
    with monkeypatch.context() as patch:
        patch.setattr(trainer.ConfTunerTrainer, "_save_optimizer_and_scheduler", fill_disk)
        assert main([*command, "--save_total_limit", "2"]) == 1 and "Could not write" in capsys.readouterr().err
    os.truncate(tmp_path / "run/checkpoint-2/optimizer.pt", 100)
    assert main(command) == 0 and "checkpoint-1." in capsys.readouterr().out
    assert_same_result(tmp_path / "run", tmp_path / "whole")


def test_a_finished_run_is_kept_and_says_what_changed(flags, tmp_path, capsys):
    command = ["run", "smollm2", *flags]
    assert main(command) == 0
    before, manifest = metrics(tmp_path / "run"), json.loads((tmp_path / "run/run.json").read_text())
    assert (manifest["format_version"], manifest["seed"], manifest["resolved_recipe"]["lora_r"]) == (2, 42, 20)
    assert manifest["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert main(command) == 0 and "finished" in capsys.readouterr().out
    assert main([*command, "--seed", "1"]) == 1 and "different seed" in capsys.readouterr().err
    with open(tmp_path / "test.jsonl", "a") as file:
        file.write('{"question": "New?", "answer": "1"}\n')
    assert main(command) == 1 and "different evaluation set" in capsys.readouterr().err
    with open(tmp_path / "grader.py", "a") as file:
        file.write(" or '8' in question or 'New' in question")
    assert main(command) == 1 and "training set" in capsys.readouterr().err
    assert metrics(tmp_path / "run") == before
    assert (
        main([*command, "--overwrite_output_dir"]) == 0
        and metrics(tmp_path / "run")["test"]["base"]["accuracy"] == 4 / 6
    )


def test_a_run_outlasts_the_failures_of_the_one_that_overwrites_it(flags, tmp_path, monkeypatch, capsys):
    command, run = ["run", "smollm2", *flags, *STEPS, "--p_true", "false", "--overwrite_output_dir"], tmp_path / "run"
    assert main(command) == 0
    before, old = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}, weights(run)
    (tmp_path / "never.py").write_text("def right(*_): return False")
    assert main([*command, "--grader", f"{tmp_path}/never.py:right"]) == 1

    def fill_disk(self, folder):
        if self.state.global_step == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(self, folder)

    save, command = trainer.ConfTunerTrainer._save_optimizer_and_scheduler, [*command, "--max_steps", "2"]
    with monkeypatch.context() as patch:
        patch.setattr(trainer.ConfTunerTrainer, "_save_optimizer_and_scheduler", fill_disk)
        assert main(command) == 1 and "No space left" in capsys.readouterr().err
    assert all(path.read_bytes() == content for path, content in before.items())
    assert main(["ask", str(run), "Why?"]) == 0

    assert main(command) == 0 and "checkpoint-1." in capsys.readouterr().out
    assert not torch.equal(weights(run), old) and repr(str(run)) in (run / "README.md").read_text()
    assert {path.name for path in run.iterdir() if path.is_dir()} == {"_records", "checkpoint-1", "checkpoint-2"}
    assert main([word for word in command if word != "--overwrite_output_dir"]) == 0
    assert "already holds this run" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["run.json", "metrics.json"])
def test_a_half_written_file_is_named(flags, name, tmp_path, capsys):
    assert main(["run", "smollm2", *flags]) == 0
    os.truncate(tmp_path / "run" / name, 20)
    assert main(["run", "smollm2", *flags]) == 1 and f"{name} is damaged" in capsys.readouterr().err
    assert weights(tmp_path / "run").any()
