import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from conftuner_trl import ConfidentModel
from conftuner_trl.cli import main
from conftuner_trl.hub.export import shift
from conftuner_trl.hub.saved_threshold import SavedThreshold, save_threshold


@pytest.mark.parametrize("options", [[], ["--load_in_4bit"]], ids=["float32", "4-bit"])
def test_the_merged_model_computes_what_the_adapter_does(flags, options, tmp_path, capsys):
    assert main(["run", "smollm2", *flags, "--learning_rate", "0.05", *options]) == 0
    command = ["export", str(tmp_path / "run"), "--output", str(tmp_path / "merged")]
    save_threshold(str(tmp_path / "run"), SavedThreshold(0.01, "confidence", 0.1, 0.95, 0.5, 100))
    assert main(command) == 0
    assert ConfidentModel(tmp_path / "merged").threshold == 0.01 and (tmp_path / "merged/reference.json").exists()
    assert all(text in (tmp_path / "merged/README.md").read_text() for text in ("| tuned ", "fit to ship"))
    measured = json.loads((tmp_path / "merged/export.json").read_text())
    assert (measured["n"], measured["answers_changed"], measured["confidences_changed"]) == (5, 0, 0)
    merged, tokens = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), torch.arange(30)[None]
    adapter = ConfidentModel(tmp_path / "run", max_new_tokens=4)
    assert not hasattr(merged.config, "quantization_config")
    torch.testing.assert_close(merged(tokens).logits, adapter.local.model(tokens).logits, atol=1e-3, rtol=0)
    answer = ConfidentModel(tmp_path / "merged", max_new_tokens=4).ask("Why?")
    assert vars(answer) == pytest.approx(vars(adapter.ask("Why?")), abs=1e-3)
    assert main(command) == 1 and "not empty" in capsys.readouterr().err


def test_an_activated_adapter_is_not_merged(flags, tmp_path, capsys):
    assert main(["run", "smollm2", *flags, "--preserve_answers"]) == 0
    assert main(["export", str(tmp_path / "run"), "--output", str(tmp_path / "merged")]) == 1
    assert "can't be merged" in capsys.readouterr().err and not (tmp_path / "merged").exists()


def test_the_shift_is_measured_on_the_same_answers():
    def records(confidences, answers="aaa"):
        return [{"response": "", "answer": a, "confidence": c} for a, c in zip(answers, confidences, strict=True)]

    found = shift(records([0.5, 0.9, 0.1]), records([0.5, 0.7, None]), records([0, 0, 0], "aba"))
    assert found == {
        "n": 3,
        "compared": 2,
        "mean_shift": 0.1,
        "max_shift": 0.2,
        "confidences_changed": 2,
        "answers_changed": 1,
    }
