"""What is saved is what was trained, or training is refused before it starts."""

import json

import pytest
import torch
from conftest import read_jsonl, rows, write_jsonl
from families import tiny_family
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from conftuner_trl import ConfidentModel, ConfTunerConfig, ConfTunerError, ConfTunerTrainer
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


def test_an_adapter_that_was_loaded_for_inference_is_refused(theirs, model_dir, tmp_path):
    theirs.save_pretrained(tmp_path / "lora")
    frozen = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_dir), tmp_path / "lora")
    with pytest.raises(ConfTunerError, match="is_trainable=True"):
        trainer_of(frozen, tmp_path)


@pytest.fixture
def lora(model_dir, tmp_path):
    """A user's adapter, with ranks and scalings that differ between layers, and on other modules than ours."""
    config = LoraConfig(
        r=4,
        target_modules=["q_proj", "down_proj"],
        layers_to_transform=[0, 3],
        rank_pattern={"down_proj": 6},
        use_rslora=True,
        init_lora_weights=False,
    )
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), config).save_pretrained(tmp_path / "lora")
    return tmp_path / "lora"


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(30)[None]).logits


def with_peft_alone(folder):
    return AutoPeftModelForCausalLM.from_pretrained(folder)


def test_an_adapter_on_top_of_the_users_is_saved_with_it_and_resumes(lora, tokenizer, tmp_path):
    def trainer(name, steps):
        args = ConfTunerConfig(tmp_path / name, max_steps=steps, save_steps=1, lr_scheduler_type="constant")
        ours = LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "v_proj"], layers_to_transform=[2, 3])
        return ConfTunerTrainer(with_peft_alone(lora), args, None, rows(), None, tokenizer, peft_config=ours)

    whole = trainer("whole", 2)
    assert torch.allclose(logits(whole.model), start := logits(with_peft_alone(lora)), atol=1e-4)
    whole.train()
    whole.save_model()
    assert not torch.allclose(trained := logits(whole.model), start, atol=1e-3)
    for folder in ("whole", "whole/checkpoint-2"):
        assert torch.allclose(logits(with_peft_alone(tmp_path / folder)), trained, atol=1e-4)
    (resumed := trainer("resumed", 2)).train(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-1"))
    assert torch.allclose(logits(resumed.model), trained, atol=1e-4)


@pytest.mark.parametrize("in_4bit", [False, True])
def test_a_recipe_answers_with_the_users_adapter_and_includes_it(in_4bit, lora, model_dir, flags, tmp_path):
    def answers(*more):
        folder = tmp_path / f"run{len(more)}"
        assert main(["run", "smollm2", *flags, f"--load_in_4bit={in_4bit}", *more, f"--output_dir={folder}"]) == 0
        return [record["response_ids"] for record in read_jsonl(folder / "_records/train.jsonl")]

    assert answers(f"--model_name_or_path={lora}") != answers()
    run = ConfidentModel(tmp_path / "run1")
    assert run.local.source.model_name_or_path == model_dir and run.ask("Why?").calibrated
    assert main(["evaluate", str(tmp_path / "run1"), f"--output_dir={tmp_path}/again"]) == 0
    first, again = (read_jsonl(tmp_path / name / "_records/test/base.jsonl") for name in ("run1", "again"))
    assert [record["response"] for record in first] == [record["response"] for record in again]
    lowest = "base_model.model.model.layers.0.mlp.down_proj.lora_A.weight"
    theirs, saved = (load_file(folder / "adapter_model.safetensors")[lowest] for folder in (lora, tmp_path / "run1"))
    assert saved[-6:].equal(theirs) and "on top of another adapter" in (tmp_path / "run1/README.md").read_text()


def test_adapters_that_cannot_be_joined_are_refused(lora, model_dir, flags, tmp_path, capsys):
    assert main(["run", "rater", *flags, f"--model_name_or_path={lora}"]) == 1
    assert "rules out a rater" in capsys.readouterr().err
    dora = get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), LoraConfig(use_dora=True))
    with pytest.raises(ConfTunerError, match="has use_dora"):
        trainer_of(dora, tmp_path, peft_config=LoraConfig())
    stored = load_file(path := lora / "adapter_model.safetensors")
    save_file({name.replace(".layers.", ".text.layers."): value for name, value in stored.items()}, path)
    assert main(["run", "smollm2", *flags, f"--model_name_or_path={lora}"]) == 1
    assert "don't match" in capsys.readouterr().err


def chats(count):
    turns = [{"system": "Be Ada.", "user": f"Tell me of day {i}.", "assistant": "Fine."} for i in range(count)]
    return [{"messages": [{"role": role, "content": text} for role, text in chat.items()]} for chat in turns]


def test_the_trainer_holds_rows_with_no_reference_to_the_starting_model(model_dir, tokenizer, tmp_path):
    args = ConfTunerConfig(tmp_path / "out", max_steps=1)
    trainer = ConfTunerTrainer(model_dir, args, train_dataset=rows() + chats(2), peft_config=LoraConfig())
    trainer.train()
    assert [row.origin for row in trainer.rows[8:]] == ["preserved"] * 2
    asked = tokenizer.apply_chat_template(chats(1)[0]["messages"][:2], add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(trainer.rows[8].prompt_ids) == asked
    assert not trainer.objective.positions(trainer.rows[8]).weight
    along = trainer.targets[8].logprobs[:, 0]
    assert along[:-1].isfinite().all() and along[-1].isnan()


def test_a_run_reports_how_far_held_out_conversations_moved(flags, tmp_path, capsys):
    entry = json.dumps({"path": write_jsonl(tmp_path / "chats.jsonl", chats(10)), "preserve": True})
    data = ["--train_data", str(tmp_path / "train.jsonl"), entry, "--varied_prompt_share=0"]
    assert main(["run", "smollm2", *flags, *data, "--learning_rate=1e-9"]) == 0
    printed = capsys.readouterr()
    finding = "Of 2 held-out conversations to preserve, 2 get the starting model"
    assert "8 preserved" in printed.err and finding in printed.out and "moves by 0.000" in printed.out
    assert all(finding in (tmp_path / "run" / name).read_text() for name in ("report.html", "README.md"))
    assert main(["run", "rater", *flags, *data, "--overwrite_output_dir"]) == 1
    assert "can't change a reply" in capsys.readouterr().err


def test_a_vision_tower_gets_no_probes(tokenizer, tmp_path):
    adapter = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trainer_of(tiny_family("gemma3", tokenizer), tmp_path, processing_class=tokenizer, peft_config=adapter)
    trainer.train()
    assert trainer.probes and all("language_model" in name for name in trainer.probes)
