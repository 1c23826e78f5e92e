"""What a run says of its model when that is asked bare."""

import numpy as np
import pytest

from conftuner_trl.evaluation.bare import bare_finding


def replies(stated):
    rng = np.random.default_rng(0)
    chances = rng.random(200)
    return [
        {"question": f"{i}?", "response": "So.", "correct": bool(rng.random() < p), "logprob": p - 1}
        | {"confidence": stated(i, p)}
        for i, p in enumerate(chances)
    ]


@pytest.mark.parametrize(
    ("stated", "finding"),
    [
        (lambda i, chance: chance, "the confidence holds"),
        (lambda i, chance: 0.5, "doesn't hold: 200 of 200"),
        (lambda i, chance: chance / 3, "doesn't hold: 200 of 200"),
        (lambda i, chance: chance if i % 10 else None, "doesn't hold: only 180 of 200"),
    ],
)
def test_it_holds_if_it_is_stated_ranks_as_logprob_does_and_is_calibrated(stated, finding):
    assert finding in bare_finding(replies(stated))


def test_replies_that_were_cut_short_are_counted_apart():
    cut = [reply | {"hit_token_limit": True} for reply in replies(lambda *_: None)[:7]]
    assert "200 of 200 replies state one, and 7 more were cut" in bare_finding(replies(lambda _, p: p) + cut)
    assert "too few right and wrong answers" in bare_finding(cut)
