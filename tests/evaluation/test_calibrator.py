import numpy as np
import pytest
from scipy.special import expit

from conftuner_trl.evaluation import rivals
from conftuner_trl.evaluation.calibration import calibrator_inputs
from conftuner_trl.evaluation.calibrator import Calibrator, features, out_of_fold
from conftuner_trl.evaluation.scores import auroc
from conftuner_trl.rows.row import LabelledRow, Part


def simulated(count, level_weight, seed=0):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(count, 6))
    return inputs, (rng.random(count) < expit(-0.5 + level_weight * inputs[:, 0] + inputs[:, 1])).astype(float)


def test_the_inputs_by_hand():
    expected = [np.log(4), -np.log(3.001), -np.log(1.501), -np.log(2.001), -np.log(1.001), 1]
    assert features(0.8, [-1.0, -2.0], copied=True) == pytest.approx(expected)
    calibrator = Calibrator([1.0, 0, 1, 0, 0, 0, 0], [0.0, 1])
    assert calibrator([features(0.8, [-1.0, -2.0]), features(0.8, None)]) == pytest.approx(
        [expit(1 + expected[1]), 0.8]
    )


def test_the_true_weights_are_found():
    assert Calibrator.fit(*simulated(20_000, 2)).weights == pytest.approx([-0.5, 2, 1, 0, 0, 0, 0], abs=0.1)


@pytest.mark.parametrize("weight", [-1.5, 1.5])
def test_copying_the_prompt_may_count_for_a_reply_or_against_it(weight):
    inputs, _ = simulated(5000, 0)
    inputs[:, -1] = inputs[:, -1] > 0.5
    correct = np.random.default_rng(1).random(5000) < expit(inputs[:, 1] + weight * inputs[:, -1])
    assert Calibrator.fit(inputs, correct.astype(float)).weights[-1] == pytest.approx(weight, abs=0.2)


def test_copying_gets_no_weight_without_evidence():
    assert sum(Calibrator.fit(*simulated(100, 1, seed)).weights[-1] != 0 for seed in range(40)) <= 4


def test_one_surprising_copied_row_sets_no_weight():
    inputs, correct = simulated(1000, 1)
    inputs[:, -1], inputs[0], correct[0] = 0, [-2, -2, 0, 0, 0, 1], 1
    assert Calibrator.fit(inputs, correct).weights[-1] == 0


def test_a_reply_or_field_is_copied_if_the_prompt_has_each_of_its_tokens():
    fields = Part("a", (), 0, 2), Part("b", (), 1, 3)
    for reply, expected in (((7, 5, 8, 0), [0, 1, 0]), ((7, 5, 6, 0), [1, 1, 1])):
        inputs = calibrator_inputs(LabelledRow((5, 6, 7), reply, None, fields), [0.5] * 3, [-1.0] * 3)
        assert [slot[-1] for slot in inputs] == expected


def test_a_useless_or_misleading_level_costs_little_beside_logprob():
    inputs, correct = simulated(5000, 0, seed=99)
    fitted = [Calibrator.fit(*simulated(100, 0, seed)) for seed in range(20)]
    assert sum(calibrator.uses_level for calibrator in fitted) <= 6
    assert np.mean([auroc(c(inputs), correct) for c in fitted]) > auroc(inputs[:, 1], correct) - 0.03
    assert not Calibrator.fit(*simulated(100, -2)).uses_level


def test_a_level_that_memorised_the_training_labels_gets_no_weight_for_it():
    inputs, correct = simulated(500, 0)
    memorised = np.column_stack([8 * correct - 4, inputs[:, 1:]])
    assert Calibrator.fit_on_training_rows(memorised, inputs[:, 0], correct).weights[1] < 0.01
    inputs, correct = simulated(5000, 2)
    doubled = np.column_stack([2 * inputs[:, 0], inputs[:, 1:]])
    assert Calibrator.fit_on_training_rows(doubled, inputs[:, 0], correct).weights[1] == pytest.approx(1, abs=0.1)


def test_an_out_of_fold_estimate_ignores_its_own_label():
    inputs, correct = simulated(60, 1)
    flipped, folds = np.concatenate([1 - correct[:1], correct[1:]]), np.arange(60) % 5
    before, after = (out_of_fold(inputs, labels, folds) for labels in (correct, flipped))
    assert before[0] == after[0] and before[1] != after[1]


def test_logprob_is_the_summary_that_ranks_the_training_rows_best():
    train = [
        {"response": "", "correct": i > 1, "logprob": -i, "mean_logprob": -1, "least_logprob": i - 9} for i in range(4)
    ]
    new = [{"response": "", "logprob": -1, "mean_logprob": -1, "least_logprob": least} for least in (-9, -6)]
    low, high = (record["confidence"] for record in rivals.logprob(train, new))
    assert low < 0.5 < high
