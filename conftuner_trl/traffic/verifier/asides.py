"""Tell a claim from a courtesy, an attribution or an admission of ignorance, where no listed phrase does."""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import yaml
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from conftuner_trl.traffic.verifier.entailment import embedded

_OPENING = re.compile(r"\W*(.{1,60}?)(?: that |[,:.] )(.*\w.*)", re.S)
_LONGEST = 140  # in characters. A longer text is a claim, and so is any with a digit


@cache
def _probe() -> Any:
    """A logistic regression on the NLI model's hidden states, fitted on the examples beside this file."""
    examples = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))
    texts, kinds = zip(*((text, kind) for kind, own in examples.items() for text in own), strict=True)
    return make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=300)).fit(embedded(texts), kinds)


@lru_cache(2**14)
def kind_of(text: str) -> str:
    """`claim`, `admission` or `aside`. It is a claim unless the other two together are likelier."""
    if not text or len(text) > _LONGEST or any(map(str.isdigit, text)):
        return "claim"
    chances = dict(zip(_probe().classes_, _probe().predict_proba(embedded([text]))[0], strict=True))
    return "claim" if chances["claim"] >= 0.5 else max(("admission", "aside"), key=chances.__getitem__)


def without_opening(claim: str) -> str:
    """The claim without a first phrase that claims nothing, such as "The brochure explains that"."""
    return found[2] if (found := _OPENING.match(claim)) and kind_of(found[1]) != "claim" else claim
