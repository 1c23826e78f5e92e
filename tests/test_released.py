"""What commits 4c2cdb6, 8d973a8, 7157060 and 1a750c6 wrote still opens. See fixtures/."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import metrics, read_jsonl, weights
from matplotlib.figure import Figure
from safetensors.torch import load_file, save_file

from conftuner_trl import ConfidentModel, ConfTunerConfig, ConfTunerError, ConfTunerTrainer, Prompt
from conftuner_trl.cli import main
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import read_table
from conftuner_trl.data.reading import read_records
from conftuner_trl.data.writing import write_table
from conftuner_trl.hub.checks import read_checks
from conftuner_trl.hub.drift_baseline import read_drift_baseline
from conftuner_trl.hub.run_files import own_files
from conftuner_trl.models.chat import Completion
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.traffic.serving.reply_log import ReplyLog

FIXTURE = Path(__file__).parent / "fixtures/format_v1"
FLAGS = (
    "--model_name_or_path model --train_data train.jsonl --eval_data test.jsonl --cache_dir cache --system_prompt Add. "
    "--examples [] --max_new_tokens 16 --max_steps 6 --save_steps 3 --logging_steps 1 --warmup_steps 0 --lora_r 8 "
    "--learning_rate 0.01 --per_device_train_batch_size 8 --lora_layer_share 0.5"
)
# What that release made of `--system_prompt Add.`, which a new run has to give in full.
IN_FULL = ["--varied_prompt_share", "0", "--system_prompt", Prompt("Add.", ()).opening()[0]["content"]]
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
    assert run(name, "new", "--cache_dir", "empty", *IN_FULL) == 0
    logs = (Path("new/checkpoint-6/trainer_state.json"), FIXTURE / f"{name}.trainer_state.json")
    for found, pinned in zip(*(json.loads(path.read_text())["log_history"] for path in logs), strict=True):
        terms = {"loss", "tokenized_brier", "format", "teacher", "answer_kl"}.intersection(pinned)
        assert {key: found[key] for key in terms} == pytest.approx({key: pinned[key] for key in terms}, 2e-3, 1e-4)
    assert stated(saved / "new") == stated(FIXTURE / name)


def test_the_answer_cache_is_read(saved, monkeypatch):
    from conftuner_trl.run.experiment import Experiment
    from conftuner_trl.run.recipe import parse_recipe

    monkeypatch.setattr(ModelSource, "load", lambda *_: pytest.fail("the model was loaded"))
    experiment = Experiment(parse_recipe(["smollm2", *FLAGS.split(), *IN_FULL]))
    answers = experiment.evaluator.starting_answers(experiment.train_sets[0], "")
    assert [r["response"] for r in answers] == [r["response"] for r in read_jsonl("plain/_records/train.jsonl")]


def test_stored_training_arguments_unpickle():
    args = torch.load(FIXTURE / "preserving/checkpoint-3/training_args.bin", weights_only=False)
    assert isinstance(args, ConfTunerConfig) and (args.preserve_answers, args.max_steps) == (True, 6)


def test_an_adapter_of_format_2_gives_the_same_ratings():
    folder = FIXTURE.with_name("format_v2")
    model = ConfidentModel(folder / "rater", base_model=str(FIXTURE / "model"))
    for case in json.loads((folder / "rated.json").read_text()):
        found, expected = model.rate(case["messages"]), case["rating"]
        assert found.pop("fields") == {k: pytest.approx(v, abs=1e-3) for k, v in expected.pop("fields").items()}
        assert found == pytest.approx(expected, abs=1e-3)


def test_what_8d973a8_stored_opens_and_its_log_is_labelled_and_calibrated_on(tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(FIXTURE.with_name("format_v2_released"), tmp_path / "v2")
    shutil.copytree(FIXTURE / "model", folder / "model")
    monkeypatch.chdir(folder)
    model, served = ConfidentModel("rater", base_model="model"), read_jsonl("served.jsonl")
    assert (model.threshold, model.column) == (0.3, "calibrated")
    for logged, row in zip(served, model.predict(served), strict=True):
        assert all(
            row[key] == pytest.approx(logged[key], abs=1e-3) for key in ("confidence", "calibrated", "abstained")
        )
    stored, found = (
        [check.mean_level for check in checks] for checks in (read_checks("rater"), model.checks(model.local))
    )
    assert len(stored) == 8 and found == pytest.approx(stored, abs=1e-3)
    log = ReplyLog(folder / "served.jsonl")
    assert all(log.label({"id": row["id"], "correct": i % 2 == 0}) for i, row in enumerate(served))
    assert main(["calibrate", "rater", "served.jsonl", "--base_model", "model", "--output", "new"]) == 0
    main(["monitor", "rater", "served.jsonl", "--base_model", "model"])
    assert "Users' thumbs" in capsys.readouterr().out
    flags = "--model_name_or_path model --train_data log.jsonl --output_dir rater --lora_r 8 --max_steps 30"
    assert main(["run", "rater", *flags.split(), "--learning_rate", "0.01"]) == 0
    assert "already holds this run" in capsys.readouterr().out


def test_a_writer_of_one_s_own_is_rated_and_its_failure_is_told_and_can_be_retried():
    class Flaky:
        replies = [Completion(None, "outage"), Completion(None, "outage"), Completion("Ghent"), "Ghent"]

        def chat(self, conversations, *_):
            return [self.replies.pop(0) for _ in conversations]

    model = ConfidentModel(FIXTURE.with_name("format_v2") / "rater", base_model=str(FIXTURE / "model"), writer=Flaky())
    assert model.ask("Where?").failure == "outage"
    (failed,) = model.predict([{"question": "Where?"}])
    (retried,) = model.predict([failed])
    assert (failed["reply_failure"], retried["reply_failure"], retried["response"]) == ("outage", None, "Ghent")
    assert failed["confidence"] is None and retried["confidence"] == model.ask("Where?", response="Ghent").confidence
    with pytest.raises(ConfTunerError, match="Flaky.chat must return"):
        model.ask("Where?")


V3_FLAGS = (
    "--model_name_or_path model --train_data log.jsonl --output_dir verifier --cache_dir scratch --lora_r 4 "
    "--lora_layer_share 1 --max_steps 6 --save_steps 3 --warmup_steps 0"
).split()


@pytest.fixture
def v3(tmp_path, monkeypatch):
    """What 7157060 stored, as the working folder."""
    folder = shutil.copytree(FIXTURE.with_name("format_v3"), tmp_path / "v3")
    shutil.copytree(FIXTURE / "model", folder / "model")
    monkeypatch.chdir(folder)
    return folder


def test_a_verifier_of_7157060_gives_its_ratings_and_its_log_and_sheet_open(v3, capsys):
    model, served = ConfidentModel("verifier", base_model="model"), read_records("served.jsonl", ["response"])
    assert model.threshold == 0.3 and model.rater.calibration.wording
    for logged, row in zip(served, model.rate_records(served), strict=True):
        assert row["calibrated"] == pytest.approx(logged["calibrated"], abs=1e-3)
        assert row["sentences"][-1]["calibrated"] == pytest.approx(logged["sentences"][-1]["calibrated"], abs=1e-3)
    assert [record["correct"] is not None for record in served] == [True, False, False] * 8
    write_table(
        "audit.csv", [row | {"correct": "yes"} for _, row in read_table(v3 / "audit.csv", Columns().file_format())]
    )
    labels = ["--labels", "audit.csv", "--join", "id", "--base_model", "model", "--json"]
    assert main(["monitor", "verifier", "served.jsonl", *labels]) == 3
    said = capsys.readouterr()
    assert json.loads(said.out)["accepted"] > 0 and "so they are rated" not in said.err
    assert main(["run", "verifier", *V3_FLAGS]) == 0 and "already holds this run" in capsys.readouterr().out


@pytest.mark.slow
def test_a_verifiers_checkpoint_of_7157060_resumes_to_the_same_adapter(v3, capsys):
    manifest = json.loads((v3 / "verifier/run.json").read_text())
    (v3 / "verifier/run.json").write_text(json.dumps(manifest | {"stage": "started"}))
    (v3 / "verifier/adapter_model.safetensors").unlink()
    assert main(["run", "verifier", *V3_FLAGS]) == 0 and "from verifier/checkpoint-3" in capsys.readouterr().out
    stored = FIXTURE.with_name("format_v3") / "verifier"
    torch.testing.assert_close(weights(v3 / "verifier"), weights(stored), atol=1e-3, rtol=0)


V4_SHARED = "--model_name_or_path model --cache_dir scratch --lora_r 2 --max_steps 6 --save_steps 3 --warmup_steps 0"
V4_FLAGS = {
    "general": "--train_data sums.jsonl maps.jsonl --eval_data test.jsonl --grader grader.py:odd --max_new_tokens 4 "
    "--load_in_4bit false --p_true false --lora_alpha 4 --per_device_train_batch_size 8",
    "verifier": "--train_data log.jsonl",
}
V4 = FIXTURE.with_name("format_v4")


@pytest.fixture
def v4(tmp_path, monkeypatch):
    """What 1a750c6 stored, as the working folder. Its general model was trained with `words_weight: 0.5`."""
    folder = shutil.copytree(V4, tmp_path / "v4")
    shutil.copytree(FIXTURE / "model", folder / "model")
    monkeypatch.chdir(folder)
    return folder


def run_v4(name, *more):
    return main(["run", name, *f"{V4_SHARED} {V4_FLAGS[name]} --output_dir {name}".split(), *more])


@pytest.mark.parametrize("name", V4_FLAGS)
def test_a_model_of_1a750c6_gives_its_ratings_and_its_run_is_finished(v4, name, capsys, monkeypatch):
    for used in ("entailment.judge", "rater.load_judge", "spec.load_judge"):
        monkeypatch.setattr(f"conftuner_trl.traffic.verifier.{used}", lambda *_: pytest.fail("the NLI model is used"))
    model = ConfidentModel(name)
    assert (model.threshold, model.column) == (0.3, "calibrated")
    for case in json.loads(Path("rated.json").read_text())[name]:
        (found,), expected = model.predict([case["row"]]), case["rated"]
        assert found.get("sentences", []) == [pytest.approx(s, abs=1e-3) for s in expected.pop("sentences", [])]
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-3)
    assert read_drift_baseline(v4 / name).traits == json.loads((v4 / name / "reference.json").read_text())["traits"]
    assert run_v4(name) == 0 and "already holds this run" in capsys.readouterr().out


@pytest.mark.parametrize("name", V4_FLAGS)
def test_a_run_of_1a750c6_is_evaluated_to_the_same_figures(v4, name):
    assert main(["evaluate", name, "--output_dir", "again"]) == 0
    for set_name, stored in metrics(V4 / name).items():
        for method in ("tuned", "calibrated"):
            found = metrics(v4 / "again")[set_name][method]
            assert all(found[key] == pytest.approx(stored[method][key], abs=1e-3) for key in ("n", "brier", "ece"))


def test_the_diagram_that_1a750c6_left_unlisted_is_the_runs_own_unless_it_was_changed(v4):
    manifest = json.loads(Path("general/run.json").read_text())
    assert "reliability.png" in set(own_files(v4 / "general", manifest)) - set(manifest["files"])
    Figure().savefig("general/reliability.png")
    assert "reliability.png" not in own_files(v4 / "general", manifest)


@pytest.mark.slow
def test_no_command_gives_calibrated_for_other_weights_until_they_are_calibrated(v4, capsys):
    opened, tensors = ConfidentModel("verifier"), load_file("model/model.safetensors")
    save_file({name: tensor * 1.1 for name, tensor in tensors.items()}, "model/model.safetensors")
    with pytest.raises(ConfTunerError, match="changed since it was opened"):
        opened.ask("What is 1 + 1?", response="It is 2.")
    ask = ["ask", "verifier", "What is 1 + 1?", "--response", "It is 2."]
    for more in ([], ["--threshold", "0.5"]):
        assert main([*ask, *more]) == 1 and "conftuner calibrate" in capsys.readouterr().err.splitlines()[-1]
    Path("verifier/threshold.json").unlink()
    assert main(ask) == 0 and "Calibrated" not in capsys.readouterr().out
    assert main(["predict", "verifier", "log.jsonl", "--output", "rated.jsonl"]) == 0
    assert {part["calibrated"] for row in read_jsonl("rated.jsonl") for part in (row, *row["sentences"])} == {None}
    assert main(["threshold", "rated.jsonl", "--max_error", "0.5", "--column", "calibrated", "--save", "verifier"]) == 1
    assert main(["evaluate", "verifier", "--output_dir", "again"]) == 0
    assert {"tuned", "calibrated"} & set(metrics(v4 / "again")["log"]) == {"tuned"}
    assert main(["export", "verifier", "--output", "merged", "--max_samples", "2"]) == 0
    assert ConfidentModel("merged").ask("What is 1 + 1?", response="It is 2.").calibrated is None
    assert main(["calibrate", "verifier", "log.jsonl", "--output", "new"]) == 0
    assert 0 < ConfidentModel("new").ask("What is 1 + 1?", response="It is 2.").calibrated < 1


@pytest.mark.slow
def test_a_general_checkpoint_of_1a750c6_resumes_on_its_stored_rows_without_words_weight(v4, capsys, monkeypatch):
    def asked(records):
        return [(r["question"], r.get("row_opening"), r["response"], r["correct"]) for r in records]

    run, stored = v4 / "general", read_jsonl(V4 / "general/_records/train.jsonl")
    manifest = json.loads((run / "run.json").read_text())
    assert manifest["recipe"]["words_weight"] == 0.5
    (run / "run.json").write_text(json.dumps(manifest | {"stage": "started"}))
    (run / "adapter_model.safetensors").unlink()
    steps, step = [], ConfTunerTrainer.training_step

    def counted(self, *arguments):
        steps.append(self.state.global_step)
        return step(self, *arguments)

    monkeypatch.setattr(ConfTunerTrainer, "training_step", counted)
    assert run_v4("general") == 0 and "from general/checkpoint-3" in capsys.readouterr().out
    assert steps == [3, 4, 5] and asked(read_jsonl(run / "_records/train.jsonl")) == asked(stored)
    assert json.loads((run / "run.json").read_text())["stage"] == "finished"
    assert weights(run).isfinite().all() and not torch.equal(weights(run), weights(V4 / "general/checkpoint-3"))
