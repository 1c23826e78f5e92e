"""What is saved is what was trained, or training is refused before it starts."""

import pytest
import torch
from conftest import rows
from families import tiny_family
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from conftuner_trl import ConfTunerConfig, ConfTunerError, ConfTunerTrainer
from conftuner_trl.cli import main


def trainer_of(model, folder, **more):
    return ConfTunerTrainer(model, ConfTunerConfig(folder / "out", max_steps=1), train_dataset=rows(), **more)


@pytest.fixture
def theirs(model_dir):
    return get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), LoraConfig(init_lora_weights=False))


def test_a_merged_model_must_be_saved_before_it_gets_an_adapter(theirs, tokenizer, tmp_path):
    with pytest.raises(ConfTunerError, match="merge_and_unload"):
        trainer_of(merged := theirs.merge_and_unload(), tmp_path, peft_config=LoraConfig())
    for part in (merged, tokenizer):
        part.save_pretrained(tmp_path / "merged")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype=torch.bfloat16).float()
    assert trainer_of(loaded, tmp_path, peft_config=LoraConfig()).starts_from_probes


def test_a_second_adapter_is_refused(theirs, tmp_path):
    theirs.add_adapter("confidence", LoraConfig())
    theirs.set_adapter("confidence")
    with pytest.raises(ConfTunerError, match="default, confidence"):
        trainer_of(theirs, tmp_path)


def test_an_adapter_that_was_loaded_for_inference_is_refused(theirs, model_dir, flags, tmp_path, capsys):
    theirs.save_pretrained(tmp_path / "lora")
    frozen = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_dir), tmp_path / "lora")
    with pytest.raises(ConfTunerError, match="is_trainable=True"):
        trainer_of(frozen, tmp_path)
    assert main(["run", "smollm2", *flags, "--model_name_or_path", str(tmp_path / "lora")]) == 1
    assert "is an adapter" in capsys.readouterr().err


def test_a_vision_tower_gets_no_probes(tokenizer, tmp_path):
    adapter = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trainer_of(tiny_family("gemma3", tokenizer), tmp_path, processing_class=tokenizer, peft_config=adapter)
    trainer.train()
    assert trainer.probes and all("language_model" in name for name in trainer.probes)
