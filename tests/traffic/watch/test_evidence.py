"""How much evidence a log holds."""

import numpy as np

from conftuner_trl.traffic.watch.evidence import effective_size


def test_bounds_count_a_chat_once():
    assert effective_size(np.zeros(200), np.arange(20).repeat(10)) == 20
