"""Sampled replies follow their settings and their seeds."""

import pytest
import torch

from conftuner_trl.engine.sampling import Sampler
from conftuner_trl.models.chat import Sampling
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.encoding import ChatEncoder


def test_samples_follow_the_temperature_and_top_k():
    logits, count = torch.tensor([0.1, 0.4, 0.2, 0.3]).log(), 4000
    drawn = Sampler(0.5, 3, list(map(str, range(count)))).draw(logits.repeat(count, 1), range(count), [0] * count)
    assert (drawn.bincount() / count).tolist() == pytest.approx([0, 16 / 29, 4 / 29, 9 / 29], abs=0.02)


def test_a_sample_depends_on_its_seed_and_not_on_the_batch(model_dir, tokenizer):
    def sample(questions, seed=0, **options):
        model = LocalModel(ModelSource(model_dir), ChatEncoder(tokenizer), **options)
        replies = model.chat([[{"role": "user", "content": q}] for q in questions], 5, None, Sampling(3, 1.0, 0, seed))
        return [reply.text for reply in replies]

    both = sample(["Why?", "Who is it?"])
    assert len(set(both)) == 6 and both[:3] == sample(["Why?"], batch_size=2) != sample(["Why?"], seed=1)
    assert both == sample(["Why?", "Who is it?"], fast=False)
