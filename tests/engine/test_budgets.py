"""A card's memory is shared out so that a job fits, and running out of it doesn't stop the job."""

from types import SimpleNamespace

import pytest
import torch
from conftest import tiny_model, weights
from random_job import SIZES
from simulated_device import DEVICE, Simulated
from transformers import AutoModelForCausalLM, MistralConfig

from conftuner_trl.cli import main
from conftuner_trl.engine import budgets
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.frozen import FrozenCache, FrozenStates
from conftuner_trl.engine.packing import Packed, TokenTree
from conftuner_trl.engine.slots import SlotCache
from conftuner_trl.engine.transfers import HOST
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.teacher.probe_init import in_passes

# Ministral-8B, in bytes: a token's keys and values, and its widest activations in one layer.
KEY_VALUES, ACTIVATIONS = 36 * 2 * 8 * 128 * 2, (3 * 12288 + 6 * 4096) * 2
CUDA_CONTEXT = 0.8e9


def ministral(monkeypatch, free):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(MistralConfig(**SIZES["ministral"]), dtype=torch.bfloat16)
    in_nf4 = sum(p.numel() * (0.52 if "_proj" in name else 2) for name, p in model.named_parameters())
    monkeypatch.setattr(budgets, "free_bytes", lambda device: free(in_nf4))
    return budgets.budget_of(model), in_nf4


def probe_passes(budget):
    """How many inputs each pass probes: four in each of 14 layers, with five types of position."""
    layers = {str(i): SimpleNamespace(in_features=12288 if i % 4 == 3 else 4096) for i in range(56)}
    return list(map(len, in_passes([[name] for name in layers], layers, 5, budget.fitting_bytes + budget.store_bytes)))


@pytest.mark.parametrize("card", [16e9, 24e9, 80e9])
def test_ministrals_weights_caches_and_largest_pass_fit_the_card(card, monkeypatch):
    budget, held = ministral(monkeypatch, lambda held: card - CUDA_CONTEXT - held)
    dequantised = 12288 * 4096 * 2
    reading = budget.pass_tokens * (KEY_VALUES + ACTIVATIONS + 131_072 * (2 + 3 * 4))
    prefill = budget.prefill_tokens * (2 * KEY_VALUES + ACTIVATIONS)
    # The probes' pass holds the input and output of seven modules in each of 14 layers, as gathered from them.
    probing = budget.pass_tokens * (ACTIVATIONS + 14 * (9 * 4096 + 3 * 12288 + 2 * 1024) * 2)
    stages = {
        "answering": budget.store_bytes + budget.cached_tokens * KEY_VALUES + max(prefill, reading),
        "teacher": budget.store_bytes + budget.fitting_bytes + reading,
        "probes": max(probe_passes(budget)) * 6 * 4096**2 * 4 + probing,
    }
    assert all(CUDA_CONTEXT + held + dequantised + budget.frozen_bytes + used <= card for used in stages.values()), (
        stages
    )
    assert budget.cached_tokens > 64 * 250 and budget.decoded_rows >= 512


def test_the_probes_take_one_pass_with_40_gb_free(monkeypatch):
    assert probe_passes(ministral(monkeypatch, lambda _: 40e9)[0]) == [56]


def test_frozen_states_fill_the_card_and_then_main_memory():
    cache = FrozenCache(16)
    cache.card_budget = 16
    with Simulated():
        for key in range(5):
            cache.add((key,), FrozenStates(torch.zeros(2, device=DEVICE)))
        assert [states.hidden.device for key in range(5) if (states := cache.get((key,)))] == [DEVICE] * 2 + [HOST] * 2
    cache.keep_only({(1,), (2,), (3,)})
    assert (cache.used_on_card, cache.used) == (8, 16)


def with_room_for(monkeypatch, rows):
    """Any pass or decoding cache with more rows than that runs out of memory."""

    def limited(owner, name, count):
        method = getattr(owner, name)

        def wrapper(self, *arguments, **keywords):
            if count(self, *arguments) > rows:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return method(self, *arguments, **keywords)

        monkeypatch.setattr(owner, name, wrapper)

    limited(Packed, "attend", lambda self, *_: 0 if torch.is_grad_enabled() else len(self.starts) - 1)
    limited(SlotCache, "step", lambda self, *_: len(self.lengths))


def test_a_run_that_runs_out_of_memory_halves_its_batches_and_gives_the_same(flags, tmp_path, monkeypatch, capsys):
    command = ["run", "smollm2", *flags, "--optim", "sgd", "--p_true"]
    assert main([*command, "--output_dir", str(tmp_path / "roomy"), "--cache_dir", str(tmp_path / "other")]) == 0
    with_room_for(monkeypatch, 2)
    assert main(command) == 0 and "Out of memory. Answering goes on" in capsys.readouterr().err
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "roomy"), atol=1e-3, rtol=1e-2)


def test_one_row_that_does_not_fit_is_an_error(tokenizer, monkeypatch):
    local = LocalModel(ModelSource("tiny"), ChatEncoder(tokenizer))
    local.model = tiny_model(tokenizer)
    forward, rows = CachedForward(local.model, []), [TokenTree([1, 2, 3])] * 3
    with_room_for(monkeypatch, 0)
    with pytest.raises(torch.OutOfMemoryError):
        list(forward.in_batches(rows, lambda batch: forward.base_pass([rows[i] for i in batch], [[2]] * len(batch))))
    with pytest.raises(torch.OutOfMemoryError):
        local.generate([[1, 2, 3], [4, 5]], 3)
