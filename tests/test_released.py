"""What commit 4c2cdb6 wrote, and what programs imported from it, still works. See fixtures/write_format_v1.py."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import metrics, read_jsonl, weights

from conftuner_trl import ConfidentModel, ConfTunerConfig
from conftuner_trl.cli import main
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.old_paths import MOVED

FIXTURE = Path(__file__).parent / "fixtures/format_v1"
FLAGS = (
    "--model_name_or_path model --train_data train.jsonl --eval_data test.jsonl --cache_dir cache --system_prompt Add. "
    "--examples [] --max_new_tokens 16 --max_steps 6 --save_steps 3 --logging_steps 1 --warmup_steps 0 --lora_r 8 "
    "--learning_rate 0.01 --per_device_train_batch_size 8 --lora_layer_share 0.5"
)
RUNS = {"plain": [], "preserving": ["--preserve_answers"]}
each_run = pytest.mark.parametrize("name", RUNS)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A copy of the fixture as the working folder, with the adapters pointing to its base model."""
    folder = shutil.copytree(FIXTURE, tmp_path / "v1")
    for file in folder.glob("*/conftuner.json"):
        metadata = json.loads(file.read_text())
        metadata["base_model"]["model_name_or_path"] = str(folder / "model")
        file.write_text(json.dumps(metadata))
    monkeypatch.chdir(folder)
    return folder


def run(name, output_dir, *more):
    return main(["run", "smollm2", *FLAGS.split(), *RUNS[name], "--output_dir", output_dir, *more])


def stated(folder):
    return [(r["response"], r["confidence"], r["correct"]) for r in read_jsonl(folder / "_records/test/tuned.jsonl")]


@each_run
def test_a_finished_run_opens_and_gives_the_same_confidences(saved, name, capsys):
    assert run(name, name) == 0 and "already holds this run" in capsys.readouterr().out
    model, expected = ConfidentModel(name), json.loads(Path("asked.json").read_text())[name]
    for row, answer in zip(read_jsonl("test.jsonl"), expected, strict=True):
        assert vars(model.ask(row["question"])).items() >= answer.items()
    assert main(["tables", name, "--output", "tables"]) == 0
    assert json.loads(Path("tables.json").read_text())["costs"][0]["training_samples_each"] == 1
    assert main(["evaluate", name, "--output_dir", "again"]) == 0 and stated(saved / "again") == stated(FIXTURE / name)
    assert metrics(saved / "again")["test"]["tuned"] == metrics(FIXTURE / name)["test"]["tuned"]


@pytest.mark.slow
@each_run
def test_a_checkpoint_resumes_to_the_same_adapter(saved, name, capsys):
    manifest = json.loads((saved / name / "run.json").read_text())
    (saved / name / "run.json").write_text(json.dumps(manifest | {"stage": "started"}))
    (saved / name / "adapter_model.safetensors").unlink()
    assert run(name, name) == 0 and f"Resuming training from {name}/checkpoint-3" in capsys.readouterr().out
    torch.testing.assert_close(weights(saved / name), weights(FIXTURE / name), atol=1e-4, rtol=0)
    assert stated(saved / name) == stated(FIXTURE / name)


@pytest.mark.slow
@each_run
def test_a_new_run_has_the_same_losses(saved, name):
    assert run(name, "new", "--cache_dir", "empty") == 0
    logs = (Path("new/checkpoint-6/trainer_state.json"), FIXTURE / f"{name}.trainer_state.json")
    for found, pinned in zip(*(json.loads(path.read_text())["log_history"] for path in logs), strict=True):
        terms = {"loss", "tokenized_brier", "format", "teacher", "answer_kl"}.intersection(pinned)
        assert {key: found[key] for key in terms} == pytest.approx({key: pinned[key] for key in terms}, 2e-3, 1e-4)
    assert stated(saved / "new") == stated(FIXTURE / name)


def test_the_answer_cache_is_read(saved, monkeypatch):
    from conftuner_trl.experiment.experiment import Experiment
    from conftuner_trl.experiment.recipe import load_recipe

    monkeypatch.setattr(ModelSource, "load", lambda self: pytest.fail("the model was loaded"))
    experiment = Experiment(load_recipe("smollm2", FLAGS.split()))
    answers = experiment.evaluator.starting_answers(experiment.train[0], "")
    assert [r["response"] for r in answers] == [r["response"] for r in read_jsonl("plain/_records/train.jsonl")]


def test_stored_training_arguments_unpickle():
    args = torch.load(FIXTURE / "preserving/checkpoint-3/training_args.bin", weights_only=False)
    assert type(args) is ConfTunerConfig and args.preserve_answers


def test_old_import_paths():
    for old, homes in MOVED.items():
        module = importlib.import_module(f"conftuner_trl.{old}")
        home = importlib.import_module(f"conftuner_trl.{homes[0]}")
        own = [k for k, v in vars(home).items() if getattr(v, "__module__", "") == home.__name__ and k[0] != "_"]
        assert [getattr(module, name) for name in own] == [getattr(home, name) for name in own]
    from conftuner_trl.adapter_file import read_adapter_file

    from conftuner_trl.metrics import metrics_table, score

    assert read_adapter_file(str(FIXTURE / "plain"))["format_version"] == 1
    assert "| a " in metrics_table({"a": score([{"confidence": 1, "correct": True}])})


def test_an_adapter_of_format_2_gives_the_same_ratings():
    folder = FIXTURE.with_name("format_v2")
    model = ConfidentModel(folder / "rater", base_model=str(FIXTURE / "model"))
    for case in json.loads((folder / "rated.json").read_text()):
        found, expected = model.rate(case["messages"]), case["rating"]
        assert found.pop("fields") == {k: pytest.approx(v, abs=1e-3) for k, v in expected.pop("fields").items()}
        assert found == pytest.approx(expected, abs=1e-3)
