"""The fast paths give what the plain path gives."""

import random

import pytest
import torch
from conftest import ARCHITECTURES, rows, tiny_model
from peft import LoraConfig, get_peft_model

from conftuner_trl import ConfTunerConfig, ConfTunerTrainer
from conftuner_trl.engine import attention, budgets, decoding
from conftuner_trl.engine.decoding import decode, decode_padded
from conftuner_trl.engine.frozen import FrozenStates
from conftuner_trl.engine.key_value_store import KeyValueStore
from conftuner_trl.engine.layout_trial import enable_layouts
from conftuner_trl.engine.transfers import HOST

STOP = list(range(0, 420, 9))


def prompts():
    rng = random.Random(0)
    return [list(range(50, 62)) + rng.choices(range(2, 300), k=rng.randint(3, 40)) for _ in range(11)]


def continuations(run, model, batch_size, **options):
    return sorted(run(model, prompts(), STOP, 10, batch_size, **options), key=lambda row: row.index)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_decoding_equals_generate_at_any_batch_size(tokenizer, architecture, monkeypatch):
    model = tiny_model(tokenizer, architecture)
    options = {"max_new_tokens": 10, "do_sample": False, "eos_token_id": STOP, "pad_token_id": 0}
    expected = [model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist() for prompt in prompts()]
    assert len(set(map(len, expected))) > 1
    padded = continuations(decode_padded, model, 4)
    assert [row.tokens for row in padded] == expected
    assert enable_layouts(model)
    for batch_size, budget, host in (
        (1, 1000, HOST),
        (4, 1000, HOST),
        (4, 1000, None),
        (64, 1000, None),
        (64, 100, HOST),
    ):
        monkeypatch.setattr(budgets, "CACHED_TOKENS", budget)
        monkeypatch.setattr(decoding, "HOST", host)  # any other device makes several steps before it reads their tokens
        found = continuations(decode, model, batch_size)
        assert [row.tokens for row in found] == expected
        assert sum((row.logprobs for row in found), []) == pytest.approx(
            sum((r.logprobs for r in padded), []), abs=1e-3
        )


@pytest.mark.parametrize("host", [HOST, None])
def test_decoding_with_an_adapter_that_starts_at_the_cue(tokenizer, host, monkeypatch):
    monkeypatch.setattr(decoding, "HOST", host)
    base = tiny_model(tokenizer)
    before = continuations(decode_padded, base, 4)
    config = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[1], init_lora_weights=False, lora_alpha=64)
    model = get_peft_model(base, config).eval()
    expected = [row.tokens for row in continuations(decode_padded, model, 1, invocation_length=2)]
    assert enable_layouts(model) and expected != [row.tokens for row in before]
    assert [row.tokens for row in continuations(decode, model, 4, invocation_length=2)] == expected


def loss_and_gradients(tokenizer, architecture, layers, batch_size, tmp_path, **settings):
    args = ConfTunerConfig(tmp_path, max_steps=1, learning_rate=0, save_strategy="no", probe_init=False, **settings)
    lora = LoraConfig(target_modules=["q_proj", "v_proj", "down_proj"], layers_to_transform=layers)
    model = tiny_model(tokenizer, architecture)
    varied = [row | {"row_opening": [], "row_origin": "varied"} for row in rows(2)]
    given = [*rows()[:2], *varied, *rows()[2:]]
    trainer = ConfTunerTrainer(model, args, train_dataset=given, processing_class=tokenizer, peft_config=lora)
    trainer.train()
    torch.manual_seed(1)
    trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.data.normal_(std=0.1)
    loss = trainer.compute_loss(
        trainer.model.train(), trainer.data_collator(trainer.train_dataset.to_list()[:batch_size])
    )
    loss.backward()
    return trainer, torch.cat([loss.detach()[None], *(parameter.grad.flatten() for parameter in trainable)])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("layers", "batch_size", "settings"),
    [
        (None, 5, {"confidence_scale": "0-100", "answer_loss_weight": 1.0}),
        ([2, 3], 1, {"activation_checkpointing": False}),
        ([2, 3], 8, {"frozen_cache_gb": 1e-5}),
        ([1, 3], 5, {"preserve_answers": True}),
        (None, 3, {"preserve_answers": True, "frozen_cache_gb": 0}),
    ],
)
@pytest.mark.slow
def test_same_loss_and_gradients(tokenizer, architecture, layers, batch_size, settings, tmp_path):
    common = tokenizer, architecture, layers, batch_size, tmp_path
    trainer, fast = loss_and_gradients(*common, **settings)
    plain_trainer, plain = loss_and_gradients(*common, fast_paths=False, **settings)
    assert trainer.cached_forward.packed and not plain_trainer.cached_forward.packed
    assert len(trainer.cached_forward.prefix) > len(trainer.rows[2].prompt_ids) / 2
    assert trainer.cached_forward.depth == (layers[0] if layers else 0)
    assert trainer.cached_forward.cache.used <= trainer.args.frozen_cache_gb * 1e9
    assert plain[1:].norm() > 0.1 and (fast - plain).norm() < 1e-3 * plain.norm()


def test_an_unsuitable_model_takes_the_plain_path_and_says_so_once(tokenizer, caplog):
    model = tiny_model(tokenizer, "gemma2")
    model.set_attn_implementation("eager")
    assert not enable_layouts(model) and not enable_layouts(model)
    assert caplog.text.count("Using padded batches") == 1 and "not eager" in caplog.text
    model = tiny_model(tokenizer, attn_logit_softcapping=50.0)
    assert not enable_layouts(model) and "softcapping" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_attention_option_that_packing_would_ignore_is_found_by_trial(tokenizer, dtype, caplog):
    model, tokens = tiny_model(tokenizer).to(dtype).train(), torch.arange(9)[None]
    for layer in model.model.layers:  # SDPA obeys this, and a layout doesn't
        layer.self_attn.register_forward_pre_hook(lambda _, a, k: (a, k | {"is_causal": False}), with_kwargs=True)
    before = model(tokens).logits
    assert not enable_layouts(model) and "other logits" in caplog.text
    assert model.training and torch.equal(model(tokens).logits, before)
    assert enable_layouts(tiny_model(tokenizer).to(dtype))


@pytest.mark.parametrize(("drops_oldest", "known"), [(True, [1, 1, 3, 3]), (False, [3, 3, 1, 1])])
def test_a_full_store_drops_its_oldest_rows_or_takes_no_more(drops_oldest, known):
    store, prefix = KeyValueStore(24, drops_oldest), FrozenStates(key_values=torch.zeros(1))
    for number in range(4):
        store.add([9, number, 7], prefix, FrozenStates(key_values=torch.full([2], float(number))))
    assert [store.known([9, number, 7]) for number in range(4)] == known and store.used == 20


def test_packed_attention_never_lets_cudnn_plan_a_shape(tokenizer, tmp_path, monkeypatch):
    allowed, attend = [], attention.scaled_dot_product_attention

    def watched(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", watched)
    loss_and_gradients(tokenizer, "llama", None, 5, tmp_path)
    assert set(allowed) == {False} and torch.backends.cuda.cudnn_sdp_enabled()
