"""The charts: images to embed in the report, and files for the card."""

import base64
import io
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from conftuner_trl.evaluation.scores import BINS, Array, bin_of
from conftuner_trl.storage import replacing

_RIGHT, _WRONG = "#2166ac", "#d6604d"


def _embedded(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def save_png(figure: Figure, path: Path) -> None:
    """Write the figure, whole or not at all."""
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=130)


def draw_reliability(axes: Axes, confidence: Array, correct: Array) -> None:
    """Accuracy against mean confidence in each bin, labelled with the bin's count."""
    bins = bin_of(confidence)
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for index in np.unique(bins):
        point, count = (confidence[bins == index].mean(), correct[bins == index].mean()), int((bins == index).sum())
        axes.scatter(*point, s=15 + 250 * count / len(bins), color=_RIGHT, clip_on=False)
        axes.annotate(str(count), point, xytext=(0, 8), textcoords="offset points", ha="center", fontsize=8)
    axes.set(xlim=(-0.05, 1.05), ylim=(-0.05, 1.12), xlabel="Stated confidence", ylabel="Share right")


def method_chart(confidence: Array, correct: Array) -> str:
    """A reliability diagram above a histogram of the confidence in right and in wrong answers."""
    figure = Figure(figsize=(3.4, 4.8), layout="constrained")
    top, bottom = figure.subplots(2, height_ratios=[2, 1])
    draw_reliability(top, confidence, correct)
    for grade, name, colour, shift in ((1, "right", _RIGHT, 0.03), (0, "wrong", _WRONG, 0.07)):
        counts = np.bincount(bin_of(confidence[correct == grade]), minlength=BINS)
        bottom.bar(np.arange(BINS) / BINS + shift, counts, 0.04, color=colour, label=name)
    bottom.set(xlim=(-0.05, 1.05), xlabel="Stated confidence", ylabel="Answers")
    bottom.legend(frameon=False, fontsize=8)
    return _embedded(figure)


def risk_and_coverage(confidence: Array, correct: Array) -> tuple[Array, Array]:
    """The error rate and the share of answers accepted at each threshold, from the highest down."""
    _, level = np.unique(-confidence, return_inverse=True)
    accepted = np.bincount(level).cumsum()
    return np.bincount(level, weights=1 - correct).cumsum() / accepted, accepted / len(correct)


def risk_chart(methods: dict[str, tuple[Array, Array]]) -> str:
    """Error rate against coverage for each scorer's (confidence, correct) pairs, as a data URL."""
    figure = Figure(figsize=(4.8, 3.4), layout="constrained")
    axes = figure.subplots()
    lines = []
    for pair in methods.values():
        risk, coverage = risk_and_coverage(*pair)
        lines += axes.plot(coverage, risk, marker="o" if len(risk) < 40 else "", markersize=3)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02), xlabel="Share of answers accepted", ylabel="Error rate among them")
    for text in axes.legend(lines, [f" {name}" for name in methods], frameon=False, fontsize=8).get_texts():
        text.set_parse_math(False)
    return _embedded(figure)


def save_reliability(path: Path, methods: dict[str, tuple[Array, Array]]) -> None:
    """Write the scorers' reliability diagrams side by side, as a PNG."""
    figure = Figure(figsize=(3.4 * len(methods), 3.4), layout="constrained")
    for axes, (name, pair) in zip(figure.subplots(1, len(methods), squeeze=False)[0], methods.items(), strict=True):
        draw_reliability(axes, *pair)
        axes.set_title(name)
    save_png(figure, path)
