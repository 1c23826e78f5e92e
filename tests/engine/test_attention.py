"""Attention is right at any length and in half precision, and its memory is linear in a row's length."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from conftest import tiny_model
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from conftuner_trl.engine import blocks, layers
from conftuner_trl.engine.decoding import decode
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.engine.frozen import prefill
from conftuner_trl.engine.layout_trial import enable_layouts
from conftuner_trl.engine.packing import Packed, PastKeyValues, TokenTree
from conftuner_trl.engine.padding import Padded
from conftuner_trl.engine.slots import SlotCache

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)


def random_tree(rng, run):
    branches = []
    for _ in range(rng.randint(0, 12)):
        branches.append((rng.randrange(300), rng.randrange(-run, len(branches))))
    return TokenTree(rng.choices(range(300), k=run), branches)


@on_each_device
@pytest.mark.parametrize("architecture", ["llama", "sliding"])
@pytest.mark.parametrize("seed", range(6))
def test_any_rows_in_any_blocks_give_the_padded_logits_and_gradients(
    tokenizer, architecture, seed, device, monkeypatch
):
    for name in ("CPU_BLOCK", "ACCELERATOR_BLOCK", "_BLOCK_AFTER_LONG_PREFIX"):
        monkeypatch.setattr(blocks, name, 16)
    monkeypatch.setattr(blocks, "KEPT_MASK_ENTRIES", 10**9 * (seed % 2))
    monkeypatch.setattr(layers, "_HOST_MLP_TOKENS", 4)
    rng, model = random.Random(seed), tiny_model(tokenizer, architecture).to(device)
    assert enable_layouts(model)
    prefix = rng.choices(range(300), k=[0, 5, 40][seed % 3])
    rows = [replace(random_tree(rng, rng.choice([1, 3, 7, 60])), stands_apart=rng.random() < 0.3) for _ in range(6)]
    before = [[] if row.stands_apart else prefix for row in rows]
    keep = [range(len(row)) for row in rows]

    def padded(pasts):
        starts = [[*shared, *past] for shared, past in zip(before, pasts, strict=True)]
        whole = [TokenTree([*start, *row.tokens], row.branches) for start, row in zip(starts, rows, strict=True)]
        return Padded(whole, model.device).run(
            model, [range(len(s), len(w)) for s, w in zip(starts, whole, strict=True)]
        )

    found = Packed(prefix, rows, model.device).run(model, keep), padded([[]] * len(rows))
    gradients = [torch.autograd.grad(logits.square().mean(), model.get_input_embeddings().weight) for logits in found]
    torch.testing.assert_close(*found, atol=2e-4, rtol=1e-3)
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)

    pasts = [rng.choices(range(300), k=rng.choice([0, 4, 30])) for _ in rows]
    own = [prefill(model, a + b).key_values[len(a) :] for a, b in zip(before, pasts, strict=True)]
    past = PastKeyValues(prefill(model, prefix).key_values, own)
    torch.testing.assert_close(
        Packed([], rows, model.device, past).run(model, keep), padded(pasts), atol=2e-4, rtol=1e-3
    )


class Largest(TorchDispatchMode):
    """Notes the bytes of the largest tensor that any operation makes."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max([self.size, *(t.untyped_storage().nbytes() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


@pytest.mark.parametrize("architecture", ["llama", "sliding"])
@pytest.mark.parametrize("work", ["answering", "training"])
def test_twice_the_length_takes_twice_the_memory(tokenizer, architecture, work, monkeypatch):
    monkeypatch.setattr(blocks, "KEPT_MASK_ENTRIES", 2**16)
    model = tiny_model(tokenizer, architecture)
    assert enable_layouts(model)

    def largest_and_saved(length):
        saved = {}
        with (
            Largest() as largest,
            torch.autograd.graph.saved_tensors_hooks(
                lambda t: saved.setdefault(t.untyped_storage().data_ptr(), t.untyped_storage()) and t, lambda t: t
            ),
        ):
            if work == "answering":
                list(decode(model, [[1] * length, [2] * length], [], 2, 2))
            else:
                Packed([3] * 9, [TokenTree([1] * length, [(4, -1), (5, -1)])], model.device).run(
                    model, [[0]]
                ).sum().backward()
        return torch.tensor([largest.size, sum(storage.nbytes() for storage in saved.values())])

    assert (largest_and_saved(2048) <= 2.1 * largest_and_saved(1024)).all()


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_decoding_in_half_precision_is_as_close_to_float32_as_transformers(tokenizer, dtype, device):
    # Qwen2.5's key biases reach the hundreds. Here they lie where the position barely turns them, as in a real model.
    exact = tiny_model(tokenizer, "qwen2", head_dim=32, initializer_range=0.1).to(device)
    for layer in exact.model.layers:
        layer.self_attn.k_proj.bias.data[15::32] = 256
        layer.self_attn.q_proj.bias.data[15::32] = 2048 if dtype == torch.float16 else 4
        for projection in (layer.self_attn.k_proj, layer.self_attn.q_proj):
            projection.weight.data[15::16] = 0
    exact.model.rotary_emb.inv_freq[-1] = 0
    half, rng = copy.deepcopy(exact).to(dtype), random.Random(0)
    rows = torch.tensor([[*range(30), *rng.choices(range(300), k=12)] for _ in range(7)], device=device)
    with torch.no_grad():
        truth, theirs = (model(rows).logits[:, 30:].float() for model in (exact, half))
        assert enable_layouts(half)
        cache = SlotCache(prefill(half, range(30)).key_values, len(rows), 12)
        for _ in rows:
            cache.admit()
        ours = torch.stack([cache.step(half, tokens) for tokens in rows.T[30:]], 1).float()
    assert cache.sharing > 1 and ours.isfinite().all()
    assert (ours - truth).norm() < 1.15 * (theirs - truth).norm()


@pytest.mark.parametrize("layers", [None, [2, 3]])
def test_rows_that_open_alike_are_read_once_and_train_the_same(tokenizer, layers, monkeypatch):
    rng, config = random.Random(0), LoraConfig(init_lora_weights=False, layers_to_transform=layers)
    model = get_peft_model(tiny_model(tokenizer), config)
    openings = [[7, 7, *rng.choices(range(300), k=50)] for _ in range(2)]
    ends = [random_tree(rng, 6) for _ in range(5)]
    rows = [TokenTree(openings[i // 3] + end.tokens, end.branches) for i, end in enumerate(ends)]
    keep, sizes, run = [range(53, len(row)) for row in rows], [], Packed.run
    monkeypatch.setattr(Packed, "run", lambda self, *a, **k: sizes.append(self.tokens.numel()) or run(self, *a, **k))
    found = [CachedForward(model, [7, 7], fast=fast).logits(model, rows, keep) for fast in (True, False)]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.testing.assert_close(*found, atol=2e-4, rtol=1e-3)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().mean(), trainable) for x in found), atol=2e-4, rtol=1e-3
    )
    assert sizes[-1] == 2 + 2 * 50 + sum(map(len, ends))
