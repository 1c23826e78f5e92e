"""Every family that the docs list, in NF4, through both kinds of run."""

import re

import pytest
from conftest import make_flags, metrics, read_jsonl, weights
from families import FAMILIES, tiny_family
from safetensors.torch import load_file

from conftuner_trl import ConfidentModel
from conftuner_trl.cli import main
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.models import local


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["smollm2", "rater"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_with_no_target_names(family, recipe, tokenizer, tmp_path):
    tiny_family(family, tokenizer).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    assert main(["run", recipe, *make_flags(tmp_path / "model", tmp_path), "--load_in_4bit"]) == 0
    run = tmp_path / "run"
    assert weights(run).any() and weights(run).isfinite().all() and metrics(run)["test"]["calibrated"]["n"] == 5
    adapted = load_file(run / "adapter_model.safetensors")
    assert not any("vision" in name or "visual" in name or ".layers.1." in name for name in adapted)
    record = read_jsonl(run / "_records/test/calibrated.jsonl")[0]
    found = ConfidentModel(run).ask(record["question"])
    assert found.response.startswith(record["response"].rstrip())  # `ask` adds a confidence to a reply with none
    assert found.calibrated == pytest.approx(record["confidence"], abs=0.01)


@pytest.mark.parametrize(
    ("error", "message"),
    [(KeyError("odd layer"), "isn't supported.*odd layer"), (RuntimeError("CUDA out of memory"), "Out of memory")],
)
def test_a_failure_of_training_comes_before_the_answering(error, message, flags, monkeypatch, capsys):
    def fail(*_):
        raise error

    asked, decode = [], local.decode
    monkeypatch.setattr(
        local, "decode", lambda m, prompts, *a, **k: asked.extend(prompts) or decode(m, prompts, *a, **k)
    )
    monkeypatch.setattr(CachedForward, "logits", fail)
    assert main(["run", "smollm2", *flags]) == 1
    assert re.search(message, capsys.readouterr().err) and len(asked) == 2
