"""A default run starts from the states that answering left, and gives what it would without them."""

import shutil

import pytest
import torch
from conftest import ARCHITECTURES, read_jsonl, tiny_model, weights, write_jsonl

from conftuner_trl.adapters import variants as paper
from conftuner_trl.cli import main
from conftuner_trl.engine.packing import Packed
from conftuner_trl.teacher.targets import reply_targets

PASSAGE = "Plants take in gas to make sugar, and the opera was composed long ago. " * 2


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((architecture, []) for architecture in ARCHITECTURES),
        ("llama", ["--preserve_answers"]),
        ("llama", ["--preserve_answers", "--lora_modules_to_save", "input_layernorm"]),
        ("llama", ["--lora_layer_share", "1"]),
        ("llama", ["--frozen_cache_gb", "0.002"]),  # room for some of the rows
    ],
)
def test_cached_replies_give_the_same_for_more_work(tokenizer, architecture, options, tmp_path, monkeypatch):
    tiny_model(tokenizer, architecture, pad_token_id=None).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "grader.py").write_text("def odd(question, answer, references): return references == ['1']")
    rows = [{"question": f"{PASSAGE * (i % 3 == 0)}What is {i} and {i * 7}?", "answer": i % 2} for i in range(24)]
    command = ["run", "smollm2", "--model_name_or_path", str(tmp_path / "model"), *options]
    command += ["--train_data", write_jsonl(tmp_path / "rows.jsonl", rows), "--cache_dir", str(tmp_path / "cache")]
    command += ["--grader", f"{tmp_path}/grader.py:odd", "--max_new_tokens", "4", "--p_true", "false"]
    command += ["--max_steps", "2", "--optim", "sgd", "--warmup_steps", "0"]
    pack, sizes = Packed.__init__, []

    def counting(self, *arguments, **keywords):
        pack(self, *arguments, **keywords)
        sizes.append(self.tokens.numel())

    def measuring(study, *arguments, **keywords):
        sizes.clear()
        targets = reply_targets(study, *arguments, **keywords)
        read.extend([] if study.is_trial else [sum(sizes)])
        return targets

    monkeypatch.setattr(Packed, "__init__", counting)
    monkeypatch.setattr(paper, "reply_targets", measuring)
    read, results = [], {}
    for name in ("fresh", "cached"):
        assert main([*command, "--output_dir", str(tmp_path / name)]) == 0
        studies = [torch.load(path) for path in sorted(tmp_path.glob("cache/studies/*/*.pt"))]
        shutil.rmtree(tmp_path / "cache/studies")
        tuned = read_jsonl(tmp_path / name / "_records/rows/tuned.jsonl")
        results[name] = next(s for s in studies if isinstance(s, list)), tuned

    (targets, tuned), (same_targets, same_tuned) = results.values()
    torch.testing.assert_close(targets, same_targets, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(weights(tmp_path / "fresh"), weights(tmp_path / "cached"), atol=1e-3, rtol=1e-2)
    assert [record["response"] for record in tuned] == [record["response"] for record in same_tuned]
    assert [r["calibrated"] for r in tuned] == pytest.approx([r["calibrated"] for r in same_tuned], rel=1e-2)
    if "--lora_modules_to_save" in options:  # those modules differ between answering and rating
        assert read[0] == read[1]
    else:
        assert read[0] < read[1] * (1 if "--frozen_cache_gb" in options else 0.6)
