"""Every family that the docs list, in NF4, through both kinds of run."""

import copy
import json
import re

import pytest
import torch
from conftest import TEMPLATES, make_flags, metrics, read_jsonl, weights
from families import FAMILIES, tiny_family
from safetensors.torch import load_file, save_file

from conftuner_trl import ConfidentModel, ConfTunerError
from conftuner_trl.cli import main
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.models import local
from conftuner_trl.models.loading import ModelSource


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "family", "template", "end"),
    [
        ("ministral3", "mistral3", "mistral_medium_3_5", "</s>"),
        ("gemma4", "gemma4", "gemma4_v5", "<turn|>"),
        ("gpt-oss", "gpt_oss", "gptoss", "<|return|>"),
        ("qwen3.5", "qwen3_5", "qwen3_5_nothink", "<|im_end|>"),
        ("olmo3", "olmo3", "olmo3_instruct", "<|endoftext|>"),
    ],
)
def test_a_recipe_runs_with_its_familys_own_template(recipe, family, template, end, tokenizer, tmp_path, capsys):
    own = copy.deepcopy(tokenizer)
    own.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    marks = re.findall(r"<\|\w+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]", own.chat_template)
    own.add_special_tokens({"bos_token": "<s>", "eos_token": end, "extra_special_tokens": sorted(set(marks))})
    tiny_family(family, own).save_pretrained(tmp_path / "model")
    own.save_pretrained(tmp_path / "model")
    assert main(["run", recipe, *make_flags(tmp_path / "model", tmp_path), "--varied_prompt_share=0"]) == 0
    run = tmp_path / "run"
    assert weights(run).any() and ConfidentModel(run).local.encoder.tokenizer.eos_token == end
    capsys.readouterr()
    exec(re.findall(r"```python\n(.*?)```", (run / "README.md").read_text(), re.S)[-1], {})
    assert capsys.readouterr().out.strip()


def test_a_checkpoint_in_mxfp4_is_expanded_and_never_quantised_again(tokenizer, tmp_path):
    tiny_family("gpt_oss", tokenizer).save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        # Each byte holds two values, and 2 is the code of 1.0. The scale is a power of two, whose exponent is less 127.
        stored[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 126, dtype=torch.uint8)
    save_file(stored, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = ModelSource(str(tmp_path), dtype="bfloat16").load()
    assert (model.model.layers[0].mlp.experts.down_proj == 0.5).all() and not getattr(model, "is_quantized", False)
    with pytest.raises(ConfTunerError, match="quantised already"):
        ModelSource(str(tmp_path), load_in_4bit=True).load()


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
