"""Say how far tuning moved a model's replies to the conversations that it was to preserve."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any


def preserved_finding(pairs: Sequence[Mapping[str, Any]]) -> str:
    """Two sentences on held-out conversations. Each has a reply from `before` and `after`, and a `logprob_shift`."""
    same = sum(pair["before"] == pair["after"] for pair in pairs)
    return (
        f"Of {len(pairs)} held-out conversations to preserve, {same} get the starting model's reply word for word, "
        "apart from any confidence line. The log-probability of that reply moves by "
        f"{fmean(abs(pair['logprob_shift']) for pair in pairs):.3f} a token, on average."
    )
