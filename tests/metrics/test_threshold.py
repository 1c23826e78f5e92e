import json

import numpy as np
from conftest import write_jsonl

from conftuner_trl.cli import main
from conftuner_trl.metrics.threshold import find_threshold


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


def test_a_repeated_question_counts_once():
    records = [{"question": f"{i}?", "confidence": 0.9, "correct": i > 1} for i in range(40)]
    assert find_threshold(records * 5, 0.15) == find_threshold(records, 0.15)
    assert find_threshold(records, 0.15).threshold is None
    assert find_threshold([r | {"context": str(i)} for i, r in enumerate(records * 5)], 0.15).threshold == 0.9


def test_messages_at_the_edges():
    unsure_but_right = [{"confidence": 0.15, "correct": True}] * 500
    found = find_threshold(unsure_but_right, 0.1, 0.999)
    assert found.coverage == 1 and "99.9% probability" in found.explanation
    assert "it takes about 53)" in find_threshold(unsure_but_right[:20], 0.1).explanation  # 0.9^53 < 0.05 / 12
    assert "too few" in find_threshold(unsure_but_right, 1e-20).explanation
