import numpy as np
import pytest
from conftest import write_jsonl

from conftuner_trl.cli import main
from conftuner_trl.evaluation.comparison import Difference, chance_ece, compare
from conftuner_trl.evaluation.figures import risk_and_coverage
from conftuner_trl.evaluation.scores import score
from conftuner_trl.evaluation.verdict import next_step, verdict


def simulated(count=400):
    """Records whose confidence is the true chance of being right."""
    rng = np.random.default_rng(0)
    chances = rng.choice([0.1, 0.5, 0.9], count).tolist()
    return [
        {"question": f"Q{i}", "confidence": p, "correct": bool(rng.random() < p), "Topic": "ab"[i % 2]}
        for i, p in enumerate(chances)
    ]


def page(tmp_path, *options, **methods):
    files = [write_jsonl(tmp_path / f"{name}.jsonl", records) for name, records in methods.items()]
    assert main(["report", *files, "--output", str(tmp_path / "report.html"), *options]) == 0
    return (tmp_path / "report.html").read_text()


def test_a_good_confidence_is_fit_to_ship(tmp_path, charts):
    good = simulated()
    text = page(tmp_path, base=[record | {"confidence": 1} for record in good], tuned=good, logprob=good)
    for phrase in (
        "Fit to ship on",
        "closer to the outcomes than the base model",
        "closer to the outcomes than a constant",
        "about as close to the outcomes as log-probabilities",
        "Accuracy did not clearly change",
        "tuned, by Topic",
    ):
        assert phrase in text
    assert text.count('src="data:image/svg+xml') == text.count("src=") == 4


def test_a_low_ece_alone_is_not_fit_to_ship(tmp_path):
    text = page(tmp_path, tuned=[record | {"confidence": 0.5} for record in simulated()])
    assert "Not fit to ship: the confidence is not clearly better than a constant" in text


def test_lost_accuracy_is_not_fit_to_ship(tmp_path):
    base = [record | {"correct": True} for record in simulated()]
    assert "Not fit to ship: accuracy fell" in page(tmp_path, tuned=simulated(), base=base)


@pytest.mark.parametrize("change", [{"confidence": None}, {"correct": None}, {"correct": True}])
def test_records_that_cannot_be_judged_say_so(tmp_path, change):
    assert "too few graded" in page(tmp_path, tuned=[record | change for record in simulated(20)])


def test_users_text_is_escaped(tmp_path):
    markup = "<script>{{ 7 * 191 }}</script>"
    records = [r | {"question": markup, "response": markup, markup: markup + r["Topic"]} for r in simulated(20)]
    text = page(tmp_path, "--by", markup, **{"$\\oops$<i>": records})
    assert "<script>" not in text and "<i>" not in text and "&lt;script&gt;{{ 7 * 191 }}" in text


def test_the_bootstrap_pairs_by_question_in_any_order():
    ours = simulated()
    theirs = [record | {"confidence": record["confidence"] + 0.1} for record in ours]
    gaps = [(r["confidence"] - r["correct"]) ** 2 - (r["confidence"] + 0.1 - r["correct"]) ** 2 for r in ours]
    differences = compare(ours, theirs[::-1])
    assert differences["brier"].value == pytest.approx(np.mean(gaps))
    width = differences["brier"].high - differences["brier"].low
    assert width == pytest.approx(2 * 1.96 * np.std(gaps) / 20, rel=0.15)
    assert (differences["accuracy"].low, differences["accuracy"].high) == (0, 0)


def test_tied_confidences_are_accepted_together():
    risk, coverage = risk_and_coverage(np.array([0.2, 0.9, 0.9, 0.5]), np.array([0.0, 1, 0, 1]))
    assert risk.tolist() == pytest.approx([1 / 2, 1 / 3, 1 / 2]) and coverage.tolist() == [0.5, 0.75, 1]


def test_repeating_the_questions_does_not_narrow_the_intervals():
    ours = simulated(50)
    theirs = [record | {"confidence": 0.5} for record in ours]
    assert vars(compare(ours * 5, theirs * 5)["brier"]) == pytest.approx(vars(compare(ours, theirs)["brier"]))


def test_a_small_calibrated_sample_is_not_called_badly_calibrated():
    rng, headlines = np.random.default_rng(0), []
    clear = {"constant": {"brier": Difference(-1, -1, -1), "auroc": Difference(1, 1, 1)}}
    for _ in range(40):
        records = [{"confidence": p, "correct": rng.random() < p} for p in rng.random(60)]
        headlines.append(verdict(score(records), clear, chance_ece(records))[1].partition(":")[0])
    assert headlines.count("Not fit to ship") <= 2 and "Too few questions to tell" in headlines
    overconfident = [{"confidence": 0.9, "correct": i % 2} for i in range(60)]
    assert "off by more" in verdict(score(overconfident), clear, chance_ece(overconfident))[1]


def test_a_base_that_cannot_be_compared_gives_no_verdict(tmp_path):
    base = [record | {"question": "Other " + record["question"]} for record in simulated()]
    assert "No verdict" in (text := page(tmp_path, tuned=simulated(), base=base)) and "Fit to ship" not in text


def test_replies_of_both_grades_are_shown(tmp_path):
    text = page(tmp_path, tuned=[r | {"response": f"Said {r['correct']}"} for r in simulated(40)])
    right, wrong = text.partition("most confident mistakes")[0].split("Some replies graded")[1:]
    assert (right.count("Said True"), wrong.count("Said False")) == (5, 5)


def test_the_next_step_is_about_the_set_that_is_not_fit_to_ship():
    fit = "Fit to ship on questions like these."
    assert "--push_to_hub" in next_step([fit])
    assert "--preserve_answers" in next_step([fit, "Not fit to ship: accuracy fell."])
