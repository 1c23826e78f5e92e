"""Log-probabilities that are computed in parts."""

import torch

from conftuner_trl.rows import logprobs


def test_log_probabilities_in_parts_have_the_whole_softmaxs_values_and_gradients(monkeypatch):
    logits = torch.randn(7, 11, generator=torch.Generator().manual_seed(0), requires_grad=True)
    tokens = torch.arange(14).reshape(7, 2) % 11
    monkeypatch.setattr(logprobs, "_CHUNK_LOGITS", 33)
    found, expected = logprobs._logprobs_of(logits, tokens), logits.log_softmax(-1).gather(1, tokens)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(side.square().sum(), logits) for side in (found, expected)))
