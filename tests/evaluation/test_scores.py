import evaluate
import numpy as np
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

from conftuner_trl import Calibration, ConfTunerError, calibration_metrics
from conftuner_trl.evaluation import evaluate_metric
from conftuner_trl.evaluation.diagnosis import result_warnings, training_warnings


@pytest.mark.parametrize(
    ("confidence", "correct", "expected"),
    [
        ([0.95, 1.0], [True, False], {"ece": 0.475}),
        ([0.0, 1.0], [False, True], {"ece": 0.0, "auroc": 1.0, "brier": 0.0}),
        ([0.3, 0.35], [True, False], {"ece": 0.175}),
        ([0.8, 0.9], [True, True], {"auroc": None, "ece": 0.15}),
        ([None, None], [True, False], {"n": 2, "unparsed": 2, "ece": None, "accuracy": 0.5}),
        ([0.9, 0.9], [True, None], {"n": 2, "ungraded": 1, "accuracy": 1.0, "levels": 1}),
        ([], [], {"n": 0, "accuracy": None, "brier": None}),
    ],
)
def test_worked_examples(confidence, correct, expected):
    metrics = calibration_metrics(confidence, correct)
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_every_bin_edge_goes_up(dtype):
    for tenth in range(1, 10):
        edge = tenth / 10
        ece = calibration_metrics(np.array([edge, edge + 0.05], dtype), [True, False])["ece"]
        assert ece == pytest.approx(abs(edge + 0.025 - 0.5), abs=1e-6)


def test_agrees_with_scikit_learn_where_confidences_tie():
    rng = np.random.default_rng(0)
    for _ in range(20):
        confidence = rng.integers(0, 11, 100) / 10
        correct = rng.random(100) < confidence
        metrics = calibration_metrics(confidence, correct)
        assert metrics["auroc"] == pytest.approx(roc_auc_score(correct, confidence))
        assert metrics["brier"] == pytest.approx(brier_score_loss(correct, confidence))


def test_percentages_are_refused():
    with pytest.raises(ConfTunerError, match="between 0 and 1"):
        calibration_metrics([85], [True])


def test_the_evaluate_metric_gives_the_same_figures():
    confidence, correct = [0.3, 0.35, None, 0.9], [True, False, True, None]
    for metric in (Calibration(), evaluate.load(evaluate_metric.__file__)):
        assert metric.compute(predictions=confidence, references=correct) == calibration_metrics(confidence, correct)


def test_warnings():
    def warnings(tuned):
        stated = {"base": [0.9] * 4, "tuned": tuned, "constant": [0.5] * 4, "logprob": [0.7, 0.7, 0.3, 0.3]}
        return " ".join(result_warnings({k: calibration_metrics(v, [1, 1, 0, 0]) for k, v in stated.items()}))

    assert warnings([0.9, 0.9, 0.1, 0.1]) == ""
    assert "worse than logprob" in warnings([0.6, 0.6, 0.4, 0.4]) and "constant" not in warnings([0.6, 0.6, 0.4, 0.4])
    assert "collapsed" in warnings([0.5] * 4) and "no better than a constant" in warnings([0.5] * 4)
    assert "100% of the tuned model's replies" in warnings([None] * 4)
    assert "are wrong" in training_warnings(0.01, 300)[0] and "are right" in training_warnings(0.99, 300)[0]
    assert training_warnings(0.3, 300) == []
    assert "too few" in training_warnings(0.5, 299)[0]
