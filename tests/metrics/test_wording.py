import json
import random

import numpy as np
import pytest

from conftuner_trl.artifacts.calibration import SentenceCalibration, read_calibration, write_calibration
from conftuner_trl.metrics.scores import auroc
from conftuner_trl.metrics.wording import buckets_of, fit_wording
from conftuner_trl.prompting.rows import LabelledRow, Part


def replies(seed, telling):
    rng = random.Random(seed)
    correct = [rng.random() < 0.6 for _ in range(200)]
    fillers = ([f"w{rng.randrange(300)}" for _ in range(8)] for _ in correct)
    texts = [
        " ".join([*words, "perhaps" * (telling and not right)]) for words, right in zip(fillers, correct, strict=True)
    ]
    rows = [LabelledRow((i,), (1, 2), right, (Part("", (), 0, 1, right),)) for i, right in enumerate(correct)]
    blank = [0.0] * len(SentenceCalibration.inputs)
    return rows, [[blank + buckets_of(text), blank] for text in texts], np.array(correct, dtype=float)


def test_words_that_tell_are_used_and_saved_only_as_numbers(tmp_path):
    fitted, (_, inputs, correct) = SentenceCalibration.fit(*replies(0, True)[:2]), replies(1, True)
    write_calibration(tmp_path, fitted)
    estimates = [read_calibration(str(tmp_path)).estimate(lines) for lines in inputs]
    assert auroc(np.array(estimates)[:, 0], correct) > 0.95 and all(whole <= own for whole, own in estimates)
    text = (tmp_path / "calibration.json").read_text()
    assert "perhaps" not in text and len(fitted.wording) == 4096 and json.loads(text)["format_version"] == 4


def test_words_that_tell_nothing_are_mostly_left_out():
    assert sum(bool(SentenceCalibration.fit(*replies(seed, False)[:2]).wording) for seed in range(12)) <= 2


def test_a_calibration_without_wording_opens(tmp_path):
    rows, inputs, correct = replies(0, False)
    write_calibration(tmp_path, SentenceCalibration.fit(rows, [[lines[1], lines[1]] for lines in inputs]))
    saved = json.loads((tmp_path / "calibration.json").read_text())
    assert saved.pop("wording") is None and saved["format_version"] == 3
    (tmp_path / "calibration.json").write_text(json.dumps(saved))
    assert read_calibration(str(tmp_path)).estimate(inputs[0]) == pytest.approx([correct.mean()] * 2, abs=0.01)


def test_one_group_or_one_label_gives_no_wording():
    texts, labels = [buckets_of(text) for text in ("yes", "no \ud83d", "")] * 4, np.array([1.0, 0, 0] * 4)
    assert fit_wording(texts, labels, np.zeros(12, int)) is None is fit_wording(texts, np.ones(12), np.arange(12))
