"""Uploads, with the real client, to a stand-in for the Hub."""

import os
import re
import shutil
from pathlib import Path

import pytest
from conftest import metrics, read_jsonl, rows
from huggingface_hub import ModelCard, constants
from peft import LoraConfig
from servers import Hub, serving

from conftuner_trl import ConfidentModel, ConfTunerConfig, ConfTunerError, ConfTunerTrainer
from conftuner_trl.cli import main


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_TOKEN", "hf_writer")
    hub = Hub(os.environ["HF_ENDPOINT"])
    with serving(hub, int(hub.url.rpartition(":")[2])):
        yield hub


def run_snippet(card, question, base):
    (code,) = re.findall(r"^```python\n(.*?)^```", card, re.S | re.M)
    assert set(re.findall(r"^(?:from|import) (\w+)", code, re.M)) == {"peft", "transformers"}
    names = {}
    exec(re.sub("(?m)^base = .*", f"base = {base!r}", code).replace("What is the capital of Spain?", question), names)
    return names["reply"]


@pytest.mark.parametrize("options", [[], ["--preserve_answers", "--load_in_4bit"]], ids=["plain", "preserving"])
def test_an_upload_has_a_card_whose_snippet_works_and_no_questions(hub, flags, options, model_dir, tmp_path):
    awkward = 'Be brief.\n```\n{{ 7 * 7 }} """'
    command = ["run", "smollm2", *flags, "--push_to_hub", "--hub_model_id", "org/tuned", "--system_prompt", awkward]
    assert main([*command, *options, "--model_init_kwargs", '{"token": "hf_writer"}']) == 0
    files = hub.repos["org/tuned"]
    assert {"adapter_model.safetensors", "conftuner.json", "README.md", "reliability.png"} <= set(files)
    assert not any(b"+ 1?" in content or b"hf_writer" in content for content in files.values())
    assert hub.private["org/tuned"] and "reference.json" in files
    assert not any(str(tmp_path.parent).encode() in content for content in files.values())
    card = ModelCard(files["README.md"].decode())
    assert all("Not fit to ship" in text for text in (card.text, (tmp_path / "run/README.md").read_text()))
    assert card.data.base_model is None and str(tmp_path) not in card.content
    assert "| base " in card.text and "| tuned " in card.text and "lora_r: 20" in card.text
    declared = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert declared["accuracy"] == metrics(tmp_path / "run")["test"]["tuned"]["accuracy"]

    record = read_jsonl(tmp_path / "run/_records/test/tuned.jsonl")[0]
    reply = run_snippet(card.text, record["question"], model_dir)
    assert reply.startswith(record["response"].partition("Confidence:")[0]) and ("Confidence: " in reply) == bool(
        options
    )
    with pytest.raises(ConfTunerError, match="--base_model"):
        ConfidentModel("org/tuned")
    here, there = (ConfidentModel(name, base_model=model_dir).ask("Why?") for name in (tmp_path / "run", "org/tuned"))
    assert here == there


def test_a_second_push_leaves_nothing_stale_and_none_is_public_unasked(hub, flags, tmp_path, capsys):
    assert main(["run", "smollm2", *flags]) == 0
    hub.repos["me/run"], hub.private["me/run"] = {"threshold.json": b"{}", "LICENSE": b"mine"}, False
    assert main(["push", str(tmp_path / "run")]) == 1 and "is public" in capsys.readouterr().err
    assert set(hub.repos["me/run"]) == {"threshold.json", "LICENSE"}
    assert main(["push", str(tmp_path / "run"), "--hub_private_repo", "false"]) == 0
    assert "threshold.json" not in hub.repos["me/run"] and {"LICENSE", "conftuner.json"} <= set(hub.repos["me/run"])


def test_a_failed_upload_loses_nothing_and_is_retried_alone(hub, flags, model_dir, tmp_path, capsys):
    base = shutil.copytree(model_dir, tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    hub.repos["org/base"] = {path.name: path.read_bytes() for path in base.iterdir()}
    hub.down, private = True, ["--push_to_hub", "--hub_private_repo", "--hub_token", "hf_writer"]
    assert main(["run", "smollm2", *flags, "--model_name_or_path", str(base), *private]) == 1
    assert "--hub_private_repo" in capsys.readouterr().err and metrics(tmp_path / "run") and "me/run" not in hub.repos
    assert not any(b"hf_writer" in path.read_bytes() for path in (tmp_path / "run").rglob("*.*"))
    hub.down = False
    shutil.rmtree(base)
    assert main(["push", str(tmp_path / "run"), "--hub_base_model", "org/base"]) == 0
    card = ModelCard(hub.repos["me/run"]["README.md"].decode())
    assert (card.data.base_model, card.data.license) == ("org/base", "apache-2.0")
    assert not any(str(tmp_path).encode() in content for content in hub.repos["me/run"].values())
    data = ["--eval_data", str(tmp_path / "test.jsonl"), "--grader", f"{tmp_path}/grader.py:odd"]
    assert main(["evaluate", "me/run", *data, "--max_new_tokens", "4", "--output_dir", str(tmp_path / "again")]) == 0
    here, there = (read_jsonl(tmp_path / name / "_records/test/tuned.jsonl") for name in ("run", "again"))
    assert here == there


@pytest.mark.parametrize(("token", "message"), [("", "hf auth login"), ("hf_reader", "may not write")])
def test_a_missing_or_weak_token_fails_before_training(hub, flags, token, message, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.repos["me/run"] = {"README.md": b""}
    assert main(["run", "smollm2", *flags, "--push_to_hub", "--hub_model_id", "me/run"]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_an_adapter_remembers_the_commit_of_its_base_model(hub, flags, model_dir, tmp_path):
    hub.repos["org/base"] = {path.name: path.read_bytes() for path in Path(model_dir).iterdir()}
    assert main(["run", "smollm2", *flags, "--model_name_or_path", "org/base"]) == 0
    assert ConfidentModel(tmp_path / "run").local.source.model_revision == "c" * 40


def test_the_trainer_uploads_only_the_model(hub, model_dir, tmp_path):
    (tmp_path / "out").mkdir()
    Path(tmp_path / "out/questions.csv").write_text("private")
    args = ConfTunerConfig(str(tmp_path / "out"), max_steps=1, save_steps=1, push_to_hub=True)
    trainer = ConfTunerTrainer(model_dir, args, train_dataset=rows(), peft_config=LoraConfig(task_type="CAUSAL_LM"))
    trainer.train()
    assert "adapter_model.safetensors" in hub.repos.pop("me/out")
    trainer.save_model()
    assert "questions.csv" not in hub.repos["me/out"] and b"ConfTuner" in hub.repos["me/out"]["README.md"]
