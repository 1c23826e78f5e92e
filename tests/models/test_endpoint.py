"""Endpoints and the judge: faults against a stand-in, and the protocol against `transformers serve`."""

import json
import shutil
import subprocess
import sys
import threading
import time
import urllib.request
from itertools import count, repeat
from pathlib import Path

import pytest
from conftest import metrics, read_jsonl, write_jsonl
from servers import Chat, completion, free_port, serving

from conftuner_trl import ConfidentModel, ConfTunerError, Roles
from conftuner_trl.cli import main
from conftuner_trl.grading import judge
from conftuner_trl.grading.judge import Judge
from conftuner_trl.models.chat import Completion, Role, Sampling
from conftuner_trl.models.endpoint import Endpoint
from conftuner_trl.models.local import LocalModel
from conftuner_trl.paper import implicit
from conftuner_trl.run.recipe import parse_recipe

KEY = "sk-test-0123456789"
FAULTS = {
    "refused": (completion(None, refusal="I can't."), "refusal"),
    "filtered": (completion("No", "content_filter"), "refusal"),
    "long": (completion("No, it", "length"), "cut_off"),
    "limited": ((429, {"error": {"message": f"slow down, {KEY}"}}), "rate_limit"),
    "down": ((503, b"<html>"), "outage"),
    "garbled": ((200, b"<html>"), "outage"),
    "empty": ("", "outage"),
    "aborted": (completion("No", "abort"), "outage"),
    "huge": ((400, {"error": {"message": "too long"}}), "rejected"),
    "vague": ("Hard to say.", "unreadable"),
}


def ask(url, *questions, **options):
    model = Roles(strong_model="m", strong_url=url, **{"endpoint_retries": 0} | options).open("strong")
    return model.chat([[{"role": "user", "content": question}] for question in questions], 4)


def test_a_judges_faults_are_recorded_and_only_transient_ones_asked_again(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MY_KEY", KEY)
    replies = {name: reply for name, (reply, _) in FAULTS.items()} | {"good": "**Yes.**", "bad": "no"}
    chat = Chat(lambda text: next(reply for name, reply in replies.items() if f'"{name}"' in text))
    file = write_jsonl(tmp_path / "in.jsonl", [{"question": n, "references": ["a"], "response": "b"} for n in replies])
    with serving(chat) as url:
        command = ["grade", file, "--grader", "judge", "--judge_model", "m", "--judge_url", url, "--judge_key_env"]
        command += ["MY_KEY", "--endpoint_retries", "0", "--output", str(tmp_path / "out.jsonl")]
        assert main(command) == 0
        graded = [(record["correct"], record.get("judge_failure")) for record in read_jsonl(tmp_path / "out.jsonl")]
        assert graded == [*((None, kind) for _, kind in FAULTS.values()), (True, None), (False, None)]
        assert all(f"Bearer {KEY}" in headers for headers in chat.headers)
        chat.reply, chat.requests = lambda text: "yes", []
        assert main(command) == 0 and len(chat.requests) == 6
    assert [record["correct"] for record in read_jsonl(tmp_path / "out.jsonl")].count(True) == 7
    written = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert KEY not in "".join([*written, *capsys.readouterr()])


def test_a_key_goes_only_to_the_endpoint_it_was_named_for(monkeypatch, tmp_path):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY", "MY_KEY"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Secret: {KEY}\nAuthorization: Bearer {KEY}")
    with serving(chat := Chat(str.upper)) as url:
        assert ask(url, "a", judge_model="m", judge_url=url + "/other", judge_key_env="MY_KEY") == [Completion("A")]
    assert KEY not in chat.headers[0]
    (tmp_path / "r.yaml").write_text(
        "{model_name_or_path: m, judge_model: j, judge_url: 'http://127.0.0.1:1', judge_key_env: MY_KEY}"
    )
    changes = ([], ["--judge_url", url], ["--judge_url", url, "--judge_key_env", "B"])
    assert [parse_recipe([str(tmp_path / "r.yaml"), *c]).run.judge_key_env for c in changes] == ["MY_KEY", None, "B"]


@pytest.mark.parametrize(
    ("status", "options", "message"),
    [
        (401, {}, "refused access"),
        (404, {}, "ends in /v1"),
        (200, {"strong_key_env": "UNSET_VARIABLE"}, "needs a key"),
        (200, {"strong_key_env": KEY}, "not the key itself"),
        (200, {"judge_model": "m", "judge_url": f"http://me:{KEY}@127.0.0.1"}, "no password"),
        (200, {"judge_model": "m", "judge_url": "http://127.0.0.1:80a/v1"}, "must look like"),
    ],
)
def test_a_wrong_setting_stops_the_job_without_showing_a_key(status, options, message):
    chat = Chat(lambda text: (status, {"error": {"message": KEY}}))
    with serving(chat) as url, pytest.raises(ConfTunerError, match=message) as raised:
        ask(url, "a", **options)
    assert KEY not in str(raised.value)


def test_requests_run_at_once_and_come_back_in_order():
    together = threading.Barrier(3, timeout=30)
    with serving(Chat(lambda text: f"{together.wait() * ''}{text}")) as url:
        assert [reply.text for reply in ask(url, *"abcdef", endpoint_concurrency=3)] == list("abcdef")


def test_a_rate_limit_is_retried_and_a_refused_temperature_dropped():
    limited = 429, {}, {"Retry-After-Ms": "1"}
    refused = 400, {"error": {"code": "unsupported_value", "param": "temperature"}}
    replies = iter([limited, refused, "fine"])
    with serving(chat := Chat(lambda text: next(replies))) as url:
        assert ask(url, "a", endpoint_retries=1, strong_options='{"reasoning_effort": "low"}') == [Completion("fine")]
    assert [("temperature" in r, r["reasoning_effort"]) for r in chat.requests] == [(True, "low")] * 2 + [
        (False, "low")
    ]


def test_an_endpoint_that_stays_down_is_not_asked_everything():
    with serving(chat := Chat(lambda text: (500, {}))) as url:
        replies = ask(url, *map(str, range(50)), endpoint_concurrency=1)
    assert replies == [Completion(None, "outage")] * 50 and len(chat.requests) < 10


@pytest.mark.parametrize(
    ("text", "verdict", "rating"),
    [
        ("Yes", "Yes", None),
        ("<think>yes, 5</think>\nNo, it isn't.", "No", None),
        ("Nobody knows", None, None),
        ("No idea", None, None),
        ("yes or no", None, None),
        ("85", None, "85"),
        ("**100**/100.", None, "100"),
        ("0%", None, "0"),
        *((text, None, None) for text in ("0.85", "70-80", "8/10", "8 out of 10", "150", "-5")),
    ],
)
def test_what_a_judge_is_taken_to_say(text, verdict, rating):
    assert [judge._read(Completion(text), pattern)[0] for pattern in (judge._VERDICT, implicit._RATING)] == [
        verdict,
        rating,
    ]


def test_a_small_model_rates_an_endpoints_answers_and_failed_calls_are_tried_again(flags, tmp_path, capsys):
    def reply(question):
        return (503, {}) if " 9 " in question else completion("Answer: 1", "length" if " 2 " in question else "stop")

    with serving(chat := Chat(reply)) as url:
        command = ["run", "black_box", *flags, "--answerer_model", "m", "--answerer_url", url, "--grader", "number"]
        command += ["--endpoint_retries", "0"]
        chat.reply = lambda question: (503, {}) if "really" in question else reply(question)
        assert main(command) == 1 and "6 of 8 calls" in capsys.readouterr().err
        chat.reply = reply
        assert main(command) == 0 and "1 cut_off" in capsys.readouterr().out
        tuned = metrics(tmp_path / "run")["test"]["tuned"]
        assert (tuned["n"], tuned["ungraded"], tuned["failures"], tuned["accuracy"]) == (5, 1, {"outage": 1}, 0.25)
        chat.reply, chat.requests = lambda question: "Answer: 1", []
        assert main(command) == 0 and len(chat.requests) == 1
    assert [r["answer"] for r in read_jsonl(tmp_path / "run/_records/test/tuned.jsonl")] == ["1"] * 5
    assert json.loads((tmp_path / "run/run.json").read_text())["stage"] == "finished"
    rater, rated = ConfidentModel(tmp_path / "run"), read_jsonl(tmp_path / "run/_records/test/tuned.jsonl")[0]
    assert rater.ask(rated["question"], response="Answer: 1").response == rated["response"]
    with pytest.raises(ConfTunerError, match="rates another model's replies"):
        rater.ask("Why?")


def test_a_real_server_writes_what_the_local_model_does(model_dir, tmp_path):
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", model_dir, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--device", "cpu", "--dtype", "float32"]
    with open(tmp_path / "log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, (tmp_path / "log").read_text()
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                    break
                except OSError:
                    time.sleep(0.2)
            conversations = [[{"role": "user", "content": question}] for question in ("Why?", "Who is it?")]
            served, local = (
                Roles(strong_model=model_dir, strong_url=url).open("strong").chat(conversations, 4)
                for url in (f"http://127.0.0.1:{port}/v1", None)
            )
        finally:
            server.kill()
    assert [(reply.text, reply.failure) for reply in served] == [(reply.text, "cut_off") for reply in local]


def test_a_refused_temperature_is_dropped_and_an_exhausted_quota_stops_the_job(tmp_path):
    def respond(method, path, headers, body):
        request = json.loads(body)
        if "temperature" in request:
            return 400, {"error": {"param": "temperature", "code": "unsupported_value"}}
        if request["messages"][0]["content"] == "costly":
            return 429, {"error": {"code": "insufficient_quota"}}
        return completion("yes")

    def ask(*questions, **options):
        return endpoint.chat([[{"role": "user", "content": question}] for question in questions], 5, **options)

    with serving(respond) as url:
        endpoint = Endpoint(Role("judge", "m", url, None, {}), tmp_path, 1, 0, 10)
        assert [reply.text for reply in ask("a", sampling=Sampling(2, 1.0))] == ["yes"] * 2
        with pytest.raises(ConfTunerError, match="run out of quota"):
            ask("costly")


@pytest.fixture
def versioned(tmp_path):
    """A stand-in that replies with the next of its `versions`. `job()` gives a function that asks it questions."""

    def job():
        endpoint = Endpoint(Role("judge", "m", url, None, {}), tmp_path, 1, 0, 10)
        return lambda letters: [r.text for r in endpoint.chat([[{"role": "user", "content": q}] for q in letters], 5)]

    chat = Chat(lambda _: (200, completion(version := next(chat.versions))[1] | {"model": version}))
    with serving(chat) as url:
        chat.job, chat.versions = job, repeat("m-1")
        yield chat


def test_replies_of_an_outdated_version_are_asked_for_again(versioned):
    assert versioned.job()("ab") == versioned.job()("ab") == ["m-1"] * 2 and len(versioned.requests) == 2
    versioned.versions = repeat("m-2")
    assert versioned.job()("ac") == ["m-2"] * 2 and versioned.job()("b") == ["m-2"]
    assert versioned.job()("abc") == ["m-2"] * 3 and len(versioned.requests) == 5


def test_a_job_that_has_used_an_outdated_version_stops_and_its_rerun_does_not(versioned):
    versioned.job()("a")
    versioned.versions, ask = repeat("m-2"), versioned.job()
    assert ask("a") == ["m-1"]
    with pytest.raises(ConfTunerError, match="is now m-2, and this job has used replies of m-1"):
        ask("b")
    ask = versioned.job()
    assert ask("a") + ask("b") == ["m-2"] * 2
    versioned.versions = (f"m-{number}" for number in count(3))
    with pytest.raises(ConfTunerError, match="Set judge_model to the name of one version"):
        versioned.job()("cd")


def test_an_earlier_releases_cache_is_reused_unless_it_is_mixed(versioned, tmp_path):
    def forget_versions():
        shutil.rmtree(tmp_path / "versions")

    versioned.job()("a")
    forget_versions()
    assert versioned.job()("a") == ["m-1"] and len(versioned.requests) == 1
    versioned.versions = repeat("m-0")
    versioned.job()("b")
    forget_versions()
    assert versioned.job()("ab") == ["m-0"] * 2


def test_a_local_judge_that_thinks_gets_room_to(model_dir, monkeypatch):
    def chat(self, conversations, limit, desc):
        return [Completion("<think>Hm</think> yes") if limit > 6 else Completion("<think>Hm", "cut_off")]

    monkeypatch.setattr(LocalModel, "chat", chat)
    (graded,) = Judge(Roles(judge_model=model_dir))([{"question": "Q", "answer": "a", "references": ["a"]}])
    assert graded["correct"] is True
