"""The regressions behind a LoRA's probes."""

import torch

from conftuner_trl.teacher.probe_fit import Moments


def test_a_first_token_with_massive_activations_leaves_the_fit_solvable():
    generator = torch.Generator().manual_seed(0)
    marked, prefix = torch.randn(200, 1, 64, generator=generator), 1e5 * torch.randn(1, 64, generator=generator)
    moments, scores = Moments(["root"], prefix), marked[:, 0, 0]
    moments.add(marked, marked[:0, 0], [marked], scores)
    ((probe,),) = moments.fit(200, [1], generator)
    assert torch.corrcoef(torch.stack([marked[:, 0] @ probe, scores]))[0, 1] > 0.9 and abs(prefix @ probe) < 1
