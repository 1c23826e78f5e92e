"""The loop in production: an audit sample, and a monitor whose alarms are rare and sure."""

import json
import random

import numpy as np
import pytest
from conftest import read_jsonl, write_jsonl
from servers import Chat, serving

from conftuner_trl.cli import main
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import read_table
from conftuner_trl.data.writing import write_table
from conftuner_trl.evaluation.drift import Traffic
from conftuner_trl.hub.drift_baseline import write_drift_baseline
from conftuner_trl.hub.provenance import rater_name
from conftuner_trl.traffic.watch.error_check import is_exceeded
from conftuner_trl.traffic.watch.monitor import judge

PROMISE = {"threshold": 0.5, "column": "calibrated", "max_error": 0.1}


def traffic(seed, count, error=0.1, words=8):
    rng = random.Random(seed)
    return [
        {"id": f"r{i}", "question": f"{seed:03} {i}?", "response": "so " * rng.randint(1, words)}
        | {"calibrated": rng.uniform(0.5, 1), "correct": rng.random() >= error, "audit": True}
        for i in range(count)
    ]


@pytest.mark.parametrize("window", [None, 40])
def test_thirty_daily_looks_at_a_log_on_the_edge_of_its_promise_seldom_alarm(window):
    rng = np.random.default_rng(0)
    logs = rng.random((1000, 1200)) < 0.1
    looks = [[log[:end][-(window or 0) :] for end in range(40, 1201, 40)] for log in logs[:300]]
    assert sum(any(is_exceeded(look, 1, 0.1) for look in days) for days in looks) <= 0.02 * 300
    assert sum(is_exceeded(np.append(log[:1000] & log[200:], rng.random(150) < 0.3), 1, 0.1) for log in logs) > 900


@pytest.mark.parametrize(("error", "status"), [(0.02, "holds"), (0.1, "unknown"), (0.25, "alarm")])
def test_the_status_follows_the_error_rate(error, status):
    reference = Traffic.of(traffic(-1, 200))
    found = [judge(traffic(seed, 200, error), "calibrated", PROMISE, reference)["status"] for seed in range(40)]
    assert found.count(status) >= 36 and (status == "alarm" or "alarm" not in found)


def test_dropped_streams_are_no_drift_and_a_gap_is_no_proof():
    whole = traffic(0, 400, 0.0)
    dropped = [row | {"response": "", "calibrated": None, "audit": None, "unratable": True} for row in traffic(1, 100)]
    found = judge(dropped + whole, "calibrated", PROMISE, Traffic.of(whole))
    assert (found["status"], found["rows"]) == ("holds", 500) and "100 replies could not be" in found["explanation"]
    assert (
        judge([whole[0] | {"unlogged": 9}, *whole[1:]], "calibrated", PROMISE, Traffic.of(whole))["status"] == "unknown"
    )


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl"])
def test_no_audit_sheet_is_written_that_could_not_be_read(suffix, tmp_path, capsys):
    turns = [{"role": role, "content": "so " * 200_000} for role in ("system", "user")]
    log = write_jsonl(tmp_path / "log.jsonl", [{"messages": [*turns, {"role": "assistant", "content": "No."}]}])
    status = main(["sample", log, "--size", "1", "--output", str(sheet := tmp_path / f"audit.{suffix}")])
    assert (status == 0) == sheet.exists() == (suffix == "jsonl") != ("Write a .jsonl" in capsys.readouterr().err)


def test_traffic_is_compared_as_it_is():
    def with_popular(rows, share):
        return [
            row | ({"question": "Hours?", "response": "Nine."} if i % 100 < 100 * share else {})
            for i, row in enumerate(rows)
        ]

    def drift(then, now):
        return judge(
            with_popular(traffic(1, 600), now), "calibrated", None, Traffic.of(with_popular(traffic(0, 300), then))
        )["drift"]

    assert "the share of the commonest prompt" in drift(0, 0.5) and drift(0, 1) and not drift(0.4, 0.4)


def test_newer_thumbs_stand_beside_an_older_audit():
    audit = traffic(0, 300, error=0.01)
    unlabelled = [row | {"audit": None, "correct": None} for row in traffic(1, 280)]

    def status(down):
        thumbs = [row | {"correct": False, "volunteered": True} for row in unlabelled[:down]]
        found = judge(audit + thumbs + unlabelled[down:], "calibrated", PROMISE, Traffic({}))
        assert found["accepted"] == 300 and found["thumbs"]["accepted"] == down
        return found["status"]

    assert [status(down) for down in (0, 12, 150)] == ["holds", "unknown", "alarm"]
    assert judge(audit + unlabelled * 3, "calibrated", PROMISE, Traffic({}))["status"] == "unknown"


def test_drift_needs_no_labels():
    reference = Traffic.of(traffic(0, 100))
    longer, lower = traffic(1, 100, words=30), [r | {"calibrated": r["calibrated"] - 0.3} for r in traffic(1, 100)]
    found = [judge([r | {"correct": None} for r in rows], "calibrated", PROMISE, reference) for rows in (longer, lower)]
    assert [list(one["drift"]) for one in found] == [["the replies' length"], ["calibrated"]]


@pytest.mark.parametrize("suffix", [".xlsx", ".csv"])
def test_a_labelled_sample_outranks_biased_thumbs(suffix, tmp_path, capsys):
    (run := tmp_path / "run").mkdir()
    for name, content in (("conftuner", {}), ("threshold", PROMISE)):
        (run / f"{name}.json").write_text(json.dumps(content))
    write_drift_baseline(run, Traffic.of(traffic(0, 300)))
    # Only unhappy users have given a thumb.
    rows = [
        {k: v for k, v in row.items() if k != "audit"}
        | {"correct": None if i % 12 else False, "rated_by": rater_name(run), "score": 1}
        for i, row in enumerate(traffic(1, 300))
    ]
    log, sheet = write_jsonl(tmp_path / "log.jsonl", rows), tmp_path / f"sheet{suffix}"
    assert main(["monitor", str(run), log]) == 3 and "no random sample" in capsys.readouterr().out
    assert main(["monitor", str(run), "missing.jsonl"]) == 2
    assert main(["sample", log, "--size", "100", "--output", str(sheet)]) == 0
    picked = [row for _, row in read_table(sheet, Columns().file_format())]
    assert (
        not any(row["correct"] for row in picked)
        and 2 < sum(bool(row["earlier_correct"] not in (None, "")) for row in picked) < 16
    )
    assert (
        main(["sample", log, "--size", "300", "--exclude", str(sheet), "--output", str(tmp_path / "rest.jsonl")]) == 0
    )
    assert len({row["id"] for row in read_jsonl(tmp_path / "rest.jsonl")} - {row["id"] for row in picked}) == 200
    write_table(sheet, [row | {"correct": "yes" if i < 80 else None} for i, row in enumerate(picked)])
    capsys.readouterr()
    for words in ([str(sheet)], [log, "--labels", str(sheet), "--join", "id"]):
        assert main(["monitor", str(run), *words, "--json"]) == 0
        assert json.loads(capsys.readouterr().out).items() >= {"accepted": 80, "error": 0, "holds": True}.items()
        assert main(["threshold", *words, "--column", "calibrated", "--max_error", "0.1"]) == 0
        assert "the audit sample (80 of 80)" in capsys.readouterr().out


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
