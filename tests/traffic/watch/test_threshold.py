import json

import numpy as np
import pytest
from conftest import write_jsonl

from conftuner_trl.cli import main
from conftuner_trl.traffic.watch.guarantee import find_threshold


def test_the_thresholds_guarantee_holds_in_simulation():
    rng = np.random.default_rng(0)
    levels = np.arange(100) / 100
    # Errors hover just above the target over a long stretch, where trying many thresholds would find a lucky one.
    error = np.where(levels >= 0.9, 0.01, np.where(levels >= 0.3, 0.14, 0.7))
    found = broken = 0
    for _ in range(300):
        drawn = rng.integers(0, 100, 1000)
        right = rng.random(1000) > error[drawn]
        records = [{"confidence": levels[i], "correct": ok} for i, ok in zip(drawn, right, strict=True)]
        if (threshold := find_threshold(records, 0.1).threshold) is not None:
            found += 1
            broken += error[levels >= threshold].mean() > 0.1
    assert found > 150 and broken <= 0.05 * 300


def test_threshold_reports_its_coverage_or_why_there_is_none(tmp_path, capsys):
    def run(records, *options):
        main(["threshold", write_jsonl(tmp_path / "a.jsonl", records), "--max_error", "0.1", *options])
        return capsys.readouterr().out

    sure, unsure = {"confidence": 0.8, "correct": True}, {"confidence": 0.4, "correct": False}
    result = json.loads(run([sure] * 100 + [unsure] * 300, "--json"))
    assert (result["threshold"], result["coverage"]) == (0.8, 0.25)
    assert "too few" in run([sure] * 5) and "100.0% wrong" in run([unsure] * 500)


def test_outside_an_audit_a_repeated_question_counts_once():
    records = [{"question": f"{i}?", "confidence": 0.9, "correct": i > 1} for i in range(40)]
    assert find_threshold(records * 5, 0.15).threshold is find_threshold(records, 0.15).threshold is None
    assert find_threshold([r | {"context": str(i)} for i, r in enumerate(records * 5)], 0.15).threshold == 0.9


def test_messages_at_the_edges():
    unsure_but_right = [{"confidence": 0.15, "correct": True}] * 500
    found = find_threshold(unsure_but_right, 0.1, 0.999)
    assert found.coverage == 1 and "99.9% probability" in found.explanation
    assert "it takes about 53)" in find_threshold(unsure_but_right[:20], 0.1).explanation  # 0.9^53 < 0.05 / 12
    assert "too few" in find_threshold(unsure_but_right, 1e-20).explanation


def traffic(kind, rng, count):
    """Arrays of ratings, grades and groups. A low rating is often wrong, and so is what the rater can't see."""
    sizes = rng.geometric(0.2, count) if kind == "chats" else np.ones(count, dtype=int)
    groups = np.repeat(np.arange(count), sizes)[:count]
    ratings = rng.random(count)
    # A chat's turns share their luck, and long chats have less of it.
    luck = rng.random(count)[groups] * np.where(sizes[groups] > 10, 0.4, 1)
    wrong = luck < np.where(ratings > 0.6, 0.01, np.where(ratings > 0.3, 0.22, 0.6))
    if kind == "one popular question":
        popular = rng.random(count) < 0.15
        ratings[popular], wrong[popular], groups[popular] = 0.65, True, -1
    return ratings, wrong, groups


@pytest.mark.parametrize("is_audit", [True, False], ids=["audit", "whole groups"])
@pytest.mark.parametrize("kind", ["independent rows", "chats", "one popular question"])
def test_a_promise_is_about_replies_and_is_seldom_false(kind, is_audit):
    rng = np.random.default_rng(0)
    ratings, wrong, groups = traffic(kind, rng, 200_000)
    promises = []
    for trial in range(100):
        drawn = rng.choice(len(wrong), 1000, replace=False) if is_audit else range(trial * 2000, (trial + 1) * 2000)
        records = [
            {"confidence": ratings[i], "correct": not wrong[i], "row_group": f"g{groups[i]}", "audit": is_audit}
            for i in drawn
        ]
        if (threshold := find_threshold(records, 0.1).threshold) is not None:
            promises.append(wrong[ratings >= threshold].mean() <= 0.1)
    assert promises.count(False) <= 5 and len(promises) >= 90


def test_a_reply_that_the_labeller_skipped_counts_as_wrong_and_one_not_reached_does_not():
    right, blank = ({"confidence": 0.9, "correct": grade, "audit": True} for grade in (True, None))
    assert find_threshold([right] * 100 + [blank] * 100, 0.1).coverage == 1
    skipped = find_threshold([blank, right] * 100, 0.1)
    assert skipped.threshold is None and "100 replies have no label" in skipped.explanation


@pytest.mark.parametrize(
    "label", [{"feedback": 1}, {"correct": "thumbs_up"}, {"correct": True, "volunteered": True}, {"correct": True}]
)
def test_labels_that_users_chose_to_give_promise_nothing(label, tmp_path, capsys):
    rows = [{"question": f"{i}?", "response": "So.", "confidence": 0.9} for i in range(600)]
    log = [row | label for row in rows[:300]] + (rows[300:] if label == {"correct": True} else [])
    assert main(["prepare", write_jsonl(tmp_path / "log.jsonl", log), "--output", str(tmp_path / "plain.csv")]) == 0
    for file in ("log.jsonl", "plain.csv"):
        capsys.readouterr()
        main(["threshold", str(tmp_path / file), "--max_error", "0.2", "--json"])
        found = json.loads(capsys.readouterr().out)
        assert found["threshold"] is None and "conftuner sample" in found["explanation"]
