"""A verifier's adapter starts as a relay, and only its top layer is trained."""

import random

import pytest
import torch
from conftest import tiny_model
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch.nn.modules.module import register_module_forward_pre_hook

from conftuner_trl import ConfTunerConfig, ConfTunerTrainer
from conftuner_trl.models.rating import tuned_levels


def log():
    """Three replies to each prompt, whose wrong word is in the middle of a sentence."""
    rng, rows = random.Random(0), []
    for number in range(36):
        prompt = f"{number // 3} is a number. " + "Let me see what it is. " * 8
        words = rng.choices(["sugar", "opera"], [2, 1], k=2)
        reply = " ".join(f"It is {word} I see." for word in words)
        spans = [[6 + 19 * i, 11 + 19 * i] for i, word in enumerate(words) if word == "opera"]
        rows.append({"question": prompt, "response": reply, "correct": not spans, "wrong_spans": spans})
    return rows


def trained(tokenizer, folder, lora=(), resume=None, family="llama", **settings):
    args = ConfTunerConfig(folder, rated_parts="sentences", max_steps=2, save_steps=1, **settings)
    adapter = LoraConfig(**{"target_modules": ["v_proj", "o_proj", "down_proj"], "lora_dropout": 0.0} | dict(lora))
    model = tiny_model(tokenizer, family, num_hidden_layers=6, pad_token_id=None)  # the teacher probes layers 2 and 3
    trainer = ConfTunerTrainer(model, args, train_dataset=log(), processing_class=tokenizer, peft_config=adapter)
    trainer.train(resume)
    return trainer


def means(trainer):
    found = dict(tuned_levels(trainer.cached_forward, trainer.model, trainer.rows, trainer.data_collator.levels))
    return [mean for i in sorted(found) for mean in found[i]["mean"]]


def layers_of(names):
    return {int(name.split(".layers.")[1].split(".")[0]) for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("lowest", [0, 3])
def test_cached_states_give_what_the_plain_path_does(tokenizer, lowest, tmp_path):
    lora = {"layers_to_transform": list(range(lowest, 6))}
    fast, small, plain = (
        trained(tokenizer, tmp_path, lora, optim="sgd", learning_rate=1e-3, **settings)
        for settings in ({}, {"frozen_cache_gb": 1e-4}, {"fast_paths": False})
    )
    assert fast.cached_forward.depth == 5 and small.cached_forward.cache.used <= 1e5
    parameters = dict(fast.model.named_parameters())
    assert layers_of(name for name, weight in parameters.items() if weight.requires_grad) == {5}
    assert layers_of(n for n, w in parameters.items() if "lora_B" in n and w.any()) == {2, 3, 5} - {*range(lowest)}
    assert means(fast) == pytest.approx(means(plain), abs=2e-3) and means(small) == pytest.approx(means(fast), abs=2e-3)


@pytest.mark.slow
def test_the_carrier_tells_of_a_word_before_the_sentences_end(tokenizer, tmp_path):
    trainer = trained(tokenizer, tmp_path, {"layers_to_transform": [2, 3, 4, 5]})
    trainer.cached_forward.freeze_below(2)
    ends = [[len(row.prompt_ids) + part.stop - 1 for part in row.parts] for row in trainer.rows]
    trees, forward = [trainer.objective.positions(row).tree for row in trainer.rows], trainer.cached_forward
    ((_, states),) = forward.states(trees, ends, [forward.layers[3]])
    modules = [module for layer in forward.layers[2:4] for module in layer.modules()]
    written = [m.lora_B["default"].weight[:, 0] for m in modules if isinstance(m, LoraLayer)]
    carrier, *others = (direction for direction in written if len(direction) == states.shape[-1])
    assert others and all(torch.cosine_similarity(carrier, other, dim=0) > 0.99 for other in others)
    labels = torch.tensor([label for row in trainer.rows for label in row.labels()[1:]])
    assert torch.corrcoef(torch.stack([states @ carrier, labels]))[0, 1] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "depth", "learning"),
    [({"layers_to_transform": [4, 5]}, 4, {4, 5}), ({"modules_to_save": ["layers.1.input_layernorm"]}, 1, {1, 5})],
    ids=["no middle layer", "another trained module"],
)
def test_what_is_left_to_train_is_not_frozen(tokenizer, lora, depth, learning, tmp_path, caplog):
    trainer = trained(tokenizer, tmp_path, lora, learning_rate=1e-2)
    assert ("It has no relay" in caplog.text) == (4 in learning)
    assert trainer.cached_forward.depth == depth
    assert layers_of(name for name, weight in trainer.model.named_parameters() if weight.requires_grad) == learning


@pytest.mark.slow
def test_replies_to_one_prompt_take_less_reading_than_replies_to_many(tokenizer, tmp_path, monkeypatch):
    def tokens_read(rows):
        tokens = []
        monkeypatch.setitem(globals(), "log", lambda: rows)
        with register_module_forward_pre_hook(
            lambda module, given: tokens.append(given[0].numel()) if isinstance(module, torch.nn.Embedding) else None
        ):
            trained(tokenizer, tmp_path, {"layers_to_transform": [2, 3, 4, 5]}, fit_calibrated=False)
        return sum(tokens)

    shared = log()
    apart = [row | {"question": f"{number} {row['question']}"} for number, row in enumerate(shared)]
    assert tokens_read(shared) < 0.7 * tokens_read(apart)


@pytest.mark.slow
def test_a_resumed_verifier_ends_the_same(tokenizer, tmp_path):
    lora = {"layers_to_transform": [2, 3, 4, 5]}
    whole = trained(tokenizer, tmp_path, lora, learning_rate=1e-2)
    resumed = trained(tokenizer, tmp_path / "again", lora, str(tmp_path / "checkpoint-1"), learning_rate=1e-2)
    assert not (tmp_path / "again/checkpoint-1").exists() and means(resumed) == pytest.approx(means(whole), abs=1e-4)


@pytest.mark.slow
def test_a_fused_projection_gets_the_first_step_in_its_values_alone(tokenizer, tmp_path, caplog):
    trainer = trained(tokenizer, tmp_path, {"target_modules": "all-linear"}, family="phi3")
    written = trainer.probes["base_model.model.model.layers.2.self_attn.qkv_proj.lora_B.default.weight"][:, 0]
    assert written[-16:].all() and not written[:-16].any() and "Warning" not in caplog.text
    trained(tokenizer, tmp_path, {"target_modules": ["o_proj"]}, family="phi3")
    assert "lacks the first step" in caplog.text
