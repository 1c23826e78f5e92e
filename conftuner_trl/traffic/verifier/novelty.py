"""How much of a claim is new to the source. Unlike plain word overlap, it forgives a change of order or of ending."""

import math
from collections.abc import Sequence
from itertools import pairwise

from conftuner_trl.traffic.verifier.source import Source, stems_of, terms_of

# Two terms that follow each other in the claim are a *link*, which is new if the source never has them close together.
# A *stray* term is one that the source's best matching sentence lacks.
NOVELTY = (
    *("terms", "new figures", "new names"),
    *(f"{measure} of {unit}" for unit in ("new terms", "new links", "stray terms") for measure in ("count", "share")),
)
# How many terms apart the two of a link may be.
_CLOSE = 8


def novelty(source: Source, claims: Sequence[str]) -> list[list[float]]:
    """`NOVELTY` for each of the claims. Counts are on a log scale."""
    known, found = terms_of(source.text), []
    wanted = {link for claim in claims for link in pairwise(terms_of(claim))}
    close = (pair for gap in range(1, _CLOSE + 1) for pair in zip(known, known[gap:], strict=False))
    linked = {link for pair in close for link in (pair, pair[::-1]) if link in wanted}
    for claim in claims:
        terms = terms_of(claim)
        matched = stems_of(source.match(set(terms))[0])
        counts = terms, source.new_numbers(claim), source.new_names(claim)
        features = [math.log1p(len(counted)) for counted in counts]
        for lacks in (
            [term not in source.stems for term in terms],
            [link not in linked for link in pairwise(terms)],
            [term not in matched for term in terms],
        ):
            features += [math.log1p(sum(lacks)), sum(lacks) / max(1, len(lacks))]
        found.append(features)
    return found
