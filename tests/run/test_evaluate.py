"""`conftuner evaluate`: a tuned model on other questions, or on another scale."""

import json
import shutil

import pytest
from conftest import make_flags, metrics, read_jsonl

from conftuner_trl.cli import main
from conftuner_trl.hub import confident_model as ask
from conftuner_trl.models.p_true import p_true_conversation
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.saved_recipe import load_saved


@pytest.fixture(scope="module")
def run(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert main(["run", "smollm2", *make_flags(model_dir, folder), "--cache_dir", str(folder / "cache")]) == 0
    return folder / "run"


def test_evaluate_repeats_the_runs_figures_and_guards_it(run, tmp_path, capsys):
    assert main(["evaluate", str(run), "--output_dir", str(tmp_path / "out")]) == 0
    assert metrics(tmp_path / "out") == metrics(run)
    assert main(["evaluate", str(run), "--output_dir", str(run), "--overwrite_output_dir"]) == 1 and metrics(run)
    assert main(["evaluate", str(run), "--eval_data", str(run.parent / "train.jsonl")]) == 1
    assert "in both the training and the evaluation data" in capsys.readouterr().err


def test_a_general_models_word_comes_from_its_number_unless_a_system_message_is_given(run, tmp_path):
    general = shutil.copytree(run, tmp_path / "general", ignore=shutil.ignore_patterns("run.json"))
    saved = json.loads((general / "conftuner.json").read_text())
    saved["prompt"] |= {"instruction": None, "examples": []}
    (general / "conftuner.json").write_text(json.dumps(saved))

    def system_prompt(*flags):
        return load_saved(str(general), ["--eval_data", "quickstart", *flags], "job").run.system_prompt

    assert system_prompt("--confidence_scale", "words") == "none"
    assert system_prompt("--confidence_scale", "words", "--system_prompt", "Answer.") == "Answer."
    assert system_prompt("--confidence_scale", "0-9") == "Answer the question."


def test_an_adapter_carries_its_reply_limit_and_its_bases_revision(run, tmp_path):
    assert ask.ConfidentModel(run).max_new_tokens == 4
    copy = shutil.copytree(run, tmp_path / "copy")
    saved = json.loads((copy / "conftuner.json").read_text())
    saved["base_model"]["model_revision"] = "abc123"
    (copy / "conftuner.json").write_text(json.dumps(saved))
    assert load_saved(str(copy), [], "job").model.model_revision == "abc123"
    assert load_saved(str(copy), ["--model_name_or_path", "other"], "job").model.model_revision != "abc123"
    (copy / "run.json").unlink()
    (work,) = Experiment(load_saved(str(copy), ["--eval_data", str(run.parent / "test.jsonl")], "job")).eval_sets
    assert work.first_limit == 4


def test_confidence_in_words(run, scripted, tmp_path):
    data = scripted([f"Answer: yes\nConfidence: {word}" for word in ("high", "medium", "low", "High")])
    assert main(["evaluate", str(run), *data, "--confidence_scale", "words"]) == 0
    assert [r["confidence"] for r in read_jsonl(tmp_path / "out/_records/new/tuned.jsonl")] == [
        5 / 6,
        1 / 2,
        1 / 6,
        5 / 6,
    ]


def test_a_number_in_the_place_of_a_word_is_read_as_the_nearest_word(run, scripted, tmp_path, capsys):
    data = scripted([f"Answer: yes\nConfidence: {stated}" for stated in ("90%", "40%", "30%", "high")])
    assert main(["evaluate", str(run), *data, "--confidence_scale", "words"]) == 0
    records = read_jsonl(tmp_path / "out/_records/new/tuned.jsonl")
    assert [record["confidence"] for record in records] == [5 / 6, 1 / 2, 1 / 6, 5 / 6]
    assert "tuned model: 3 of 4 replies gave a number" in capsys.readouterr().out


def test_p_true_sees_the_whole_conversation():
    turns = [("system", "Note."), ("user", "First?"), ("assistant", "One."), ("user", "Second?")]
    record = {"messages": [{"role": r, "content": text} for r, text in turns], "question": "Second?", "answer": "Two."}
    shown = "System: Note.\nUser: First?\nAssistant: One.\nQuestion: Second?\nAnswer: Two.\nTrue or False?"
    assert p_true_conversation(record)[-1]["content"] == shown
