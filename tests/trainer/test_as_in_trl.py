"""What works with `SFTTrainer` works with ours, and what a user sets is done or refused."""

import json
from types import SimpleNamespace

import pytest
import torch
from conftest import rows
from peft import IA3Config, LoraConfig
from transformers import BitsAndBytesConfig, EarlyStoppingCallback

from conftuner_trl import ConfTunerConfig, ConfTunerError, ConfTunerTrainer
from conftuner_trl.models import precision
from conftuner_trl.run.recipe import parse_recipe

PAPER = {"teacher_weight": 0, "format_weight": 0, "answer_kl_weight": 0}


def make(model, folder, options=(), **settings):
    args = ConfTunerConfig(str(folder), **{"max_steps": 3, "activation_checkpointing": False} | settings)
    options = {"peft_config": LoraConfig(task_type="CAUSAL_LM"), "train_dataset": rows()} | dict(options)
    return ConfTunerTrainer(model, args, **options)


@pytest.mark.parametrize(
    ("metric", "greater"),
    [
        ("ece", False),
        ("eval_brier", False),
        ("eval_a_ece", False),
        ("answer_kl", False),
        ("auroc", True),
        ("piece", True),
    ],
)
def test_each_metric_knows_its_direction(metric, greater):
    assert ConfTunerConfig(metric_for_best_model=metric).greater_is_better is greater
    assert ConfTunerConfig(metric_for_best_model=metric, greater_is_better=not greater).greater_is_better != greater


@pytest.mark.parametrize("metric", ["brier", None])
def test_the_best_checkpoint_is_chosen_over_several_sets(model_dir, tmp_path, metric):
    options = {"eval_dataset": {"a": rows(5), "a_b": rows(12)[5:]}, "callbacks": [EarlyStoppingCallback(9)]}
    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "learning_rate": 0.05}
    trainer = make(
        model_dir, tmp_path, options, load_best_model_at_end=True, metric_for_best_model=metric, **every_step
    )
    trainer.train()
    name = f"eval_{metric or 'loss'}"
    assert trainer.state.best_metric == min(entry[name] for entry in trainer.state.log_history if name in entry)
    found = trainer.evaluate()
    assert found[name] == pytest.approx(trainer.state.best_metric)
    assert found["eval_a_tokenized_brier"] != found["eval_a_b_tokenized_brier"]
    assert found["eval_brier"] == pytest.approx((found["eval_a_brier"] + found["eval_a_b_brier"]) / 2)
    trainer.save_model()
    assert f"{found['eval_a_brier']:.3f}" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("in_batches", [False, True])
def test_predict_rates_every_row_in_order_and_metrics_are_merged(model_dir, tmp_path, in_batches):
    def mine(prediction, compute_result=True):
        return {"mine": 1}

    settings = {"shuffle_dataset": True, "batch_eval_metrics": in_batches, "per_device_eval_batch_size": 3}
    trainer = make(model_dir, tmp_path, {"compute_metrics": mine}, **settings)
    assert {"eval_mine", "eval_ece", "eval_format"} <= set(trainer.evaluate(rows()))
    data = [*rows(6), {"question": "Why?", "response": "Answer: So."}]
    predicted = trainer.predict(data)
    assert {"test_mine", "test_brier"} <= set(predicted.metrics)
    if not in_batches:
        assert predicted.predictions.tolist() == [trainer.predict([row]).predictions.item() for row in data]
        assert predicted.label_ids[:6].tolist() == [1, 0] * 3


@pytest.mark.parametrize(
    ("adapter", "reason"),
    [(LoraConfig(init_lora_weights="pissa"), "pissa"), (IA3Config(), "no LoRA"), (None, "no LoRA")],
)
def test_an_adapter_that_cannot_start_as_probes_says_why(model_dir, tmp_path, adapter, reason, caplog):
    with pytest.raises(ConfTunerError, match=reason):
        make(model_dir, tmp_path, {"peft_config": adapter}, probe_init=True)
    assert not make(model_dir, tmp_path, {"peft_config": adapter}).starts_from_probes and reason in caplog.text


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"use_rslora": True, "lora_dropout": 0.1}], ids=str)
def test_a_users_own_lora_starts_as_probes_at_a_rate_that_suits(model_dir, tmp_path, options, caplog):
    trainer = make(model_dir, tmp_path, {"peft_config": LoraConfig(**options)})
    trainer.train()
    assert len(trainer.probes) == 8 and trainer.args.learning_rate == 1e-3 and "learning_rate" not in caplog.text
    assert "ConfTuner" in (tmp_path / "checkpoint-3/README.md").read_text()


@pytest.mark.parametrize(
    "settings",
    [
        {"rated_parts": "sentences", "format_weight": 2.0},
        {"rated_parts": "sentences", "answer_kl_weight": 3.0},
        {"own_prompt": True, "answer_loss_weight": 1.0},
        {"own_prompt": True, "preserve_answers": False},
        {"teacher_weight": 0, "probe_init": True},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused(settings):
    with pytest.raises(ConfTunerError, match=list(settings)[1]):
        ConfTunerConfig(**settings)


def test_the_default_rate_follows_the_loss_and_the_adapter(model_dir, tmp_path):
    paper = [word for key in PAPER for word in (f"--{key}", "0")]
    rates = [parse_recipe(given).training.learning_rate for given in (["smollm3"], ["smollm3", *paper], ["verifier"])]
    assert rates == [1e-3, 1e-4, 1e-2]
    assert make(model_dir, tmp_path, {"peft_config": None}).args.learning_rate == 2e-5
    assert make(model_dir, tmp_path, {"peft_config": None}, learning_rate=1e-3).args.learning_rate == 1e-3


@pytest.mark.parametrize(("native", "half"), [(True, "bfloat16"), (False, "float16")])
def test_loading_and_training_agree_on_a_cards_half_precision(native, half, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    monkeypatch.setattr(precision, "device", lambda: SimpleNamespace(type="cuda"))
    assert precision.default_dtype() == precision.mixed_precision(None, False, False) == half
    assert precision.mixed_precision(None, False, False, torch.float16) == "float16"
    assert precision.mixed_precision(False, False, False) is None


@pytest.mark.parametrize(("flags", "storage"), [([], "float32"), (["--bf16", "true"], "bfloat16")])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sharded_four_bit_weights_are_stored_as_they_will_be_cast(flags, storage, dtype, monkeypatch):
    monkeypatch.setattr(ConfTunerConfig, "shards_weights", True)
    assert parse_recipe(["smollm3", *flags, "--dtype", dtype]).source().bnb_4bit_quant_storage == storage
    with pytest.raises(ConfTunerError, match="destroy"):
        parse_recipe(["smollm3", *flags, "--bnb_4bit_quant_storage", "float16"]).source()


def test_a_sharded_adapter_trains_in_float32_and_a_storage_that_would_be_cast_is_refused(
    model_dir, tmp_path, monkeypatch
):
    def sharded(storage):
        quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=storage)
        return make(model_dir, tmp_path, {"quantization_config": quantization}, bf16=True)

    monkeypatch.setattr(ConfTunerConfig, "shards_weights", True)
    assert {p.dtype for p in sharded("bfloat16").model.parameters() if p.requires_grad} == {torch.float32}
    with pytest.raises(ConfTunerError, match="destroy"):
        sharded("float32")


def test_saving_over_an_earlier_model_leaves_nothing_of_it(model_dir, tmp_path):
    (tmp_path / "threshold.json").write_text(json.dumps({"threshold": 0.5}))
    trainer = make(model_dir, tmp_path)
    trainer.train()
    trainer.save_model()
    assert not (tmp_path / "threshold.json").exists() and (tmp_path / "calibration.json").exists()
