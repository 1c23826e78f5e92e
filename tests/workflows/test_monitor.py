"""The loop in production: an audit sample, and a monitor whose alarms are rare and sure."""

import json
import random

import pytest
from conftest import read_jsonl, write_jsonl
from servers import Chat, serving

from conftuner_trl.artifacts.reference import reference_of, write_reference
from conftuner_trl.cli import main
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import read_table
from conftuner_trl.data.writing import write_table
from conftuner_trl.workflows.monitor import judge

PROMISE = {"threshold": 0.5, "column": "calibrated", "max_error": 0.1}


def traffic(seed, count, error=0.1, words=8):
    rng = random.Random(seed)
    return [
        {"id": f"r{i}", "question": f"{seed:03} {i}?", "response": "so " * rng.randint(1, words)}
        | {"calibrated": rng.uniform(0.5, 1), "correct": rng.random() >= error, "audit": True}
        for i in range(count)
    ]


@pytest.mark.parametrize(("error", "least", "most"), [(0.1, 0, 10), (0.25, 180, 200)])
def test_alarms_over_200_logs(error, least, most):
    def alarms(seed):
        return not judge(traffic(seed + 200, 200, error), "calibrated", PROMISE, reference)["holds"]

    reference = reference_of(traffic(-1, 200))
    assert least <= sum(map(alarms, range(200))) <= most


def test_drift_needs_no_labels():
    reference = reference_of(traffic(0, 100))
    longer, lower = traffic(1, 100, words=30), [r | {"calibrated": r["calibrated"] - 0.3} for r in traffic(1, 100)]
    found = [judge([r | {"correct": None} for r in rows], "calibrated", PROMISE, reference) for rows in (longer, lower)]
    assert [list(one["drift"]) for one in found] == [["the replies' length"], ["calibrated"]]


@pytest.mark.parametrize("suffix", [".xlsx", ".csv"])
def test_a_labelled_sample_outranks_biased_thumbs(suffix, tmp_path, capsys):
    (run := tmp_path / "run").mkdir()
    for name, content in (("conftuner", {}), ("threshold", PROMISE)):
        (run / f"{name}.json").write_text(json.dumps(content))
    write_reference(run, reference_of(traffic(0, 300)))
    # Only unhappy users have given a thumb.
    rows = [
        {k: v for k, v in row.items() if k != "audit"} | {"correct": None if i % 4 else False}
        for i, row in enumerate(traffic(1, 300))
    ]
    log, sheet = write_jsonl(tmp_path / "log.jsonl", rows), tmp_path / f"sheet{suffix}"
    assert main(["monitor", str(run), log]) == 1 and "assumes that the labelled rows" in capsys.readouterr().out
    assert main(["sample", log, "--size", "100", "--output", str(sheet)]) == 0
    picked = [row for _, row in read_table(sheet, Columns().file_format())]
    assert (
        not any(row["correct"] for row in picked)
        and 15 < sum(bool(row["earlier_correct"] not in (None, "")) for row in picked) < 35
    )
    write_table(sheet, [row | {"correct": "yes"} for row in picked])
    capsys.readouterr()
    for words in ([str(sheet)], [log, "--labels", str(sheet), "--join", "id"]):
        assert main(["monitor", str(run), *words, "--json"]) == 0
        assert json.loads(capsys.readouterr().out).items() >= {"accepted": 100, "error": 0, "holds": True}.items()
        assert main(["threshold", *words, "--column", "calibrated", "--max_error", "0.1"]) == 0
        assert "(100 of 100)" in (printed := capsys.readouterr().out) and "audit sample alone" in printed


def test_a_judge_labels_replies_by_their_own_conversations(tmp_path):
    rows = [{"context": "It shuts at five.", "question": "When?", "response": hour} for hour in ("At five.", "At six.")]
    file = write_jsonl(tmp_path / "log.jsonl", [*rows, rows[1] | {"correct": True}])
    with serving(chat := Chat(lambda text: "no" if "six" in text else "yes")) as url:
        judged = ["--grader", "judge", "--judge_model", "j", "--judge_url", url]
        assert main(["grade", file, *judged, "--output", str(tmp_path / "out.jsonl")]) == 0
    assert [(r["correct"], r.get("graded_by")) for r in read_jsonl(tmp_path / "out.jsonl")] == [
        (True, "j"),
        (False, "j"),
        (True, None),
    ]
    assert all("It shuts at five." in request["messages"][-1]["content"] for request in chat.requests)
