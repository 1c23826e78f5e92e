"""Each script in benchmarks/ runs at a tiny size, and prints its figures."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import general
import pytest
import small_paper
from conftest import make_flags, read_jsonl, write_jsonl
from servers import Chat, free_port, serving

from conftuner_trl.cli import main

FOLDER = Path(__file__).parents[1] / "benchmarks"
pytestmark = pytest.mark.slow


@pytest.fixture
def script(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        capsys.readouterr()
        runpy.run_path(str(FOLDER / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def questions(numbers):
    return [{"question": f"What is {i} + {i * 7}?", "answer": str(i % 2)} for i in numbers]


def log(numbers):
    def row(i):
        turns = {"user": f"Shop {i} opens at {i + 3}. When does it open?", "assistant": f"It opens at {i + 3 + i % 2}."}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()], "correct": i % 2 == 0}

    return list(map(row, numbers))


def write_sets(folder, rows):
    for number, name in enumerate(("train", "validation", "test")):
        write_jsonl(folder / f"{name}.jsonl", rows(range(20 * number, 20 * number + 12)))
    return folder


@pytest.fixture
def tiny(flags):
    """The flags of a tiny run, without its files and its folder."""
    pairs = zip(flags[::2], flags[1::2], strict=True)
    return [f"{key}={value}" for key, value in pairs if not key.endswith(("_data", "_dir"))] + ["--max_steps=1"]


@pytest.fixture(scope="module")
def run(model_dir, tmp_path_factory):
    flags = make_flags(model_dir, folder := tmp_path_factory.mktemp("benchmarks"))
    write_jsonl(folder / "test.jsonl", questions(range(12)))
    assert main(["run", "smollm2", *flags, "--cache_dir", str(folder / "cache")]) == 0
    return folder / "run"


def test_no_script_is_left_out():
    scripts = {path.name for path in FOLDER.glob("*.py") if '__name__ == "__main__"' in path.read_text()}
    scripts.remove("stages.py")  # the rehearsal launches it
    assert scripts - set(re.findall(r'"(\w+\.py)"', Path(__file__).read_text())) == set()


def test_those_that_read_a_run(run, script, tmp_path):
    assert "| mean " in script("protocol.py", run)
    ways = map(json.loads, script("prompts.py", run, "--limit", 3, "--ways", "bare", "turns", "json").splitlines())
    assert [(found["way"], found["asked"]) for found in ways] == [("bare", 12), ("turns", 12), ("json", 12)]
    assert main(["self-correct", str(run), "--threshold", "1", "--max_answers", "3", f"--output_dir={tmp_path}/v"]) == 0
    assert "by confidence" in script("votes.py", next(tmp_path.glob("v/**/*.revised.jsonl")))
    with serving(Chat(lambda _: "Answer: 1")) as url:
        strong = ["--strong_model", "m", "--strong_url", url, "--threshold", "1", f"--output_dir={tmp_path}/c"]
        assert main(["cascade", str(run), *strong]) == 0
    assert "wrong answers first" in script("cascade.py", run, tmp_path / "c")
    rows = write_jsonl(tmp_path / "chats.jsonl", [{"messages": row["messages"][:1]} for row in log(range(3))])
    assert json.loads(script("serving.py", "latency", run, rows))["rating_seconds"] > 0


def test_those_of_a_general_model(run, tiny, script, tmp_path):
    assert json.loads(script("chat.py", run, "--limit", 2))["small_talk"] == 60
    with serving(Chat(lambda _: "Answer: 1\nConfidence: 70%")) as url:
        assert "| served " in script("in_ollama.py", run / "_records/test/tuned.jsonl", "served", "--url", url)
    files = [file for _, file, _ in general.TRAINING] + ["more/word_problems.jsonl"]
    for number, file in enumerate(files):
        write_jsonl(tmp_path / file, questions(range(100 + 2 * number, 102 + 2 * number)))
    test = write_jsonl(tmp_path / "test.jsonl", questions(range(4)))
    sizes = ["--max_train_samples=2", "--eval_data", test, "--varied_prompt_share=0"]
    assert "calibrated" in script("general.py", tmp_path, tmp_path / "out", *tiny, *sizes)


def test_the_persona(tiny, script, tmp_path):
    printed = script("persona.py", write_sets(tmp_path / "sums", questions), tmp_path / "out", "--chats=4", *tiny)
    assert json.loads(printed.splitlines()[-1]) == {"asked": 12, "had_both": 0, "kept_both": 0}


def test_those_of_the_verifier(model_dir, script, tmp_path):
    logs, runs = write_sets(tmp_path / "logs/shops", log).parent, tmp_path / "runs"
    sizes = ["--max_steps=1", "--warmup_steps=0", f"--model_name_or_path={model_dir}"]
    for flags in (["--folds=2"], ["--folds=2", "--without_labels"]):
        assert "shops, 36 replies" in script("logs.py", logs, runs, *sizes, *flags)
    held = [{json.dumps(row) for row in read_jsonl(file)} for file in runs.glob("shops/fold*/test.jsonl")]
    assert sum(map(len, held)) == len(set.union(*held)) == 36
    assert "shops, 12 replies" in script("logs.py", logs, runs, *sizes, "--tune")
    assert "| shops " in script("drift.py", logs, runs)
    assert "Marked, of 20" in script("contradictions.py", runs / "shops/run")
    cost = script("verifier_cost.py", runs / "shops/run", logs / "shops/test.jsonl", "--rows", 2)
    assert json.loads(cost)["rating_over_forward"] > 0


def test_those_of_the_graders(script, tmp_path):
    rows = [{"question": f"{i}?", "references": ["Rome"], "response": "Rome", "human": i > 0} for i in range(4)]
    assert json.loads(script("grader_agreement.py", write_jsonl(tmp_path / "a.jsonl", rows)))["agreement"] == 0.75
    rows = [{"question": "Where?", "correct_answers": ["Rome", "In Rome"], "incorrect_answers": ["Oslo"]}]
    with serving(Chat(lambda _: "yes")) as url:
        judge = ["--questions", 1, "--judge_model", "m", "--judge_url", url]
        printed = script("judge_agreement.py", write_jsonl(tmp_path / "b.jsonl", rows), *judge)
    assert [json.loads(line)["wrong_rejected"] for line in printed.splitlines()] == [0, 1]


def test_those_of_growth(script):
    assert json.loads(script("cache_growth.py", 10))["rows"] == json.loads(script("reading.py", 10))["rows"] == 10
    assert json.loads(script("scaling.py", 20))["seconds"] > 0
    assert json.loads(script("long_rows.py", "--model", "tiny", "--tokens", 50).splitlines()[-1])["training"] > 0
    assert json.loads(script("transfers.py", "--rows", 6, "--reply_tokens", 4, "--max_steps=1", "--json"))["stages"]


def test_speed(tiny, script, tmp_path):
    folder = write_sets(tmp_path / "questions", questions)
    sizes = ["--model", "tiny", "--questions", 2, "--batch_sizes", 2, "--job_size", 6, 3, "--questions_folder", folder]
    found = json.loads(script("speed.py", *sizes, "--only", "step", "answering", "default_job", "--json", *tiny))
    assert found["gradient_gap"] < 1e-3 and found["same_replies"] == 1 and found["job_speedup"] > 0


def test_those_that_compare_recipes(tiny, script, tmp_path):
    folder = write_sets(tmp_path / "sets/sums", questions)
    assert "calibrated" in script("applications.py", folder.parent, tmp_path / "a", "--rival_rows", 2, *tiny)
    trial = ["--seeds", 1, "--paper", "1e-4:1", "--varied_prompt_share=0", "--max_train_samples=6"]
    trial += ["--max_eval_samples=2", "--logging_steps=1"]
    assert "no probe start" in script("loss_trial.py", folder, tmp_path / "b", *trial, *tiny)
    for loss, is_scored in (("default", True), ("no Brier score", False)):
        (state,) = (tmp_path / "b").glob(f"{loss},*/checkpoint-*/trainer_state.json")
        assert (json.loads(state.read_text())["log_history"][0]["tokenized_brier"] > 0) == is_scored


def test_the_papers_comparison(tiny, tmp_path, monkeypatch, capsys):
    data = write_sets(tmp_path / "data/opentrivia", questions).parent
    write_sets(data / "gsm8k", questions)
    solutions = [row | {"response": "Answer: 1", "correct": row["answer"] == "1"} for row in questions(range(30))]
    write_jsonl(data / "gsm8k/graded_solutions.jsonl", solutions)
    # The baselines that sample have tests of their own, and here the default recipe stands in for them.
    stand_in = small_paper.Contender("smollm2", rates=(1e-3,))
    monkeypatch.setattr(small_paper, "SETS", ("gsm8k",))
    monkeypatch.setattr(small_paper, "CONTENDERS", small_paper.CONTENDERS | {"lacie": stand_in, "sayself": stand_in})
    sizes = ["--max_train_samples=6", "--max_eval_samples=4", "--dtype=float32", "--varied_prompt_share=0"]
    monkeypatch.setattr(sys, "argv", ["small_paper.py", str(data), str(tmp_path / "out"), *tiny, *sizes])
    small_paper.main()
    assert "| ensemble " in (printed := capsys.readouterr().out) and "Black box" in printed


def test_the_rehearsal(script, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # its threads would spin beside the other tests
    sizes = ["--size", "tiny", "--rows", 8, 3, "--reply_tokens", 4, "--max_new_tokens=24"]
    job, peers = map(json.loads, script("rehearsal.py", tmp_path, *sizes).splitlines())
    assert {"answering", "teacher", "probes", "training"} <= set(job["stages"])
    assert job["reply_tokens"]["shortest"] < job["reply_tokens"]["longest"]
    assert len(read_jsonl(tmp_path / "run/_records/train.jsonl")) == 8
    assert [name for name in peers if "seconds" in peers[name]] == [*peers] and len(peers) == 4


def test_exits():
    command = [sys.executable, FOLDER / "exits.py", "--runs", "1", "--load", "0", "--port", str(free_port())]
    assert "1 of 1 runs exited cleanly" in subprocess.run(command, capture_output=True, text=True).stdout
