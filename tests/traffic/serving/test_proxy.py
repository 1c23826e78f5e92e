"""`conftuner serve --writer_url`: a stand-in writes, and a verifier rates."""

import ast
import asyncio
import errno
import json
import os
import queue
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.cookiejar import DefaultCookiePolicy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import openai
import pytest
from running import ask, chat, running, streamed, text_and_rating, train
from servers import completion, free_port, serving
from test_vllm import Vllm

from conftuner_trl import ConfidentModel
from conftuner_trl.adapters.rater import Rater
from conftuner_trl.cli import main
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.files import read_table
from conftuner_trl.data.reading import read_records
from conftuner_trl.data.writing import write_table
from conftuner_trl.traffic.serving import ratings
from conftuner_trl.traffic.serving.reply_log import ReplyLog
from conftuner_trl.traffic.serving.written import RatedReplies


@pytest.fixture(scope="module")
def run(model_dir, tmp_path_factory):
    return train("verifier", model_dir, tmp_path_factory.mktemp("proxied"), steps=4)


@pytest.fixture(scope="module")
def model(run):
    return ConfidentModel(run, threshold=0.5)


def events(heading, text):
    deltas = [{"role": "assistant", "content": ""}, *({"content": text[i : i + 5]} for i in range(0, len(text), 5)), {}]
    chunks = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else "stop"}]} for delta in deltas
    ]
    chunks.append({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}})
    lines = [json.dumps(heading | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return [f"data: {line}\n\n".encode() for line in (*lines, "[DONE]")]


class Writer:
    def __init__(self):
        self.requests, self.fault = [], None

    def __call__(self, method, path, headers, body):
        self.requests.append((path, body, headers))
        if self.fault or not path.endswith("completions"):
            return self.fault or (200, {"data": [{"id": "theirs"}]})
        request = json.loads(body)
        heading = {"id": f"w-{len(self.requests)}-{threading.get_ident()}", "model": "theirs", "created": 1}
        text = f"You said {request['messages'][-1]['content']} That is all."
        if request.get("stream"):
            return 200, b"".join(events(heading, text)), {"Content-Type": "text/event-stream"}
        return 200, heading | completion(text)[1] | {"usage": {"total_tokens": 3}, "vendor": [1]}, {"Set-Cookie": "a=b"}


@contextmanager
def proxied(model, **options):
    with serving(writer := Writer()) as url, running(model, writer_url=f"{url}/v1", **options) as client:
        yield client, writer


def test_requests_and_replies_pass_as_they_are_and_none_is_crossed(model):
    body = json.dumps({"model": "m", "messages": chat(1), "unknown": {"a": 1.0}}, indent=1).encode()
    texts = [f"You said {chat(i)[-1]['content']} That is all." for i in range(12)]
    expected = [model.rate(chat(i, text)) for i, text in enumerate(texts)]

    with proxied(model) as (client, writer):
        reply = httpx2.post(f"{client.base_url}chat/completions", content=body).json()
        client._client.cookies.jar.set_policy(
            DefaultCookiePolicy(allowed_domains=[])
        )  # any that arrive are the proxy's
        assert writer.requests[0][:2] == ("/v1/chat/completions", body) and client.models.list().data[0].id == "theirs"
        assert (reply["model"], reply["vendor"], reply["usage"]) == ("theirs", [1], {"total_tokens": 3})
        with ThreadPoolExecutor(6) as pool:
            found = list(pool.map(partial(text_and_rating, client), range(12)))
        writer.fault = 429, {"error": {"message": "Slow down."}}, {"Retry-After": "7"}
        limited = httpx2.post(f"{client.base_url}chat/completions", content=body)
        assert (limited.status_code, limited.json(), limited.headers["Retry-After"]) == (429, writer.fault[1], "7")
        meters = httpx2.get(str(client.base_url).replace("v1/", "metrics")).text
    assert [text for text, _ in found] == texts and not any("Cookie" in headers for *_, headers in writer.requests)
    for (_, rating), own in zip(found, expected, strict=True):
        assert rating["sentences"] == [pytest.approx(sentence, abs=1e-3) for sentence in own["sentences"]]
    assert (
        'conftuner_rating_count{score="calibrated"} 13.0' in meters and 'failures_total{kind="request"} 1.0' in meters
    )
    assert f"conftuner_abstained_total {sum(r['abstained'] for r in [*expected, expected[1]])}.0" in meters


def test_what_was_read_ahead_is_not_read_again_and_changes_no_rating(run):
    text = "The shop is open. It shuts at 5.30 today! Come by"
    fresh, model, passes = ConfidentModel(run).rate(chat(1, text)), ConfidentModel(run), []
    for end in (0, 17, 32, 41):  # the third ends at "5."
        (record,) = model.read([("", {"messages": chat(1), "response": text[:end]})])
        model.local.read_ahead(model.rater.encode(record | {"response": text[:end]}), model.rater.levels)
    model.local.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))

    assert model.rate(chat(1, text))["sentences"] == [pytest.approx(s, abs=1e-4) for s in fresh["sentences"]]
    last = len(model.local.encoder.text(" Come by")) + len(model.rater.levels.nodes(None))
    assert len(passes) == 1 and passes[0] <= 2 * last
    shorter = ConfidentModel(run).rate(chat(1, text[:41]))["sentences"]
    assert model.rate(chat(1, text[:41]))["sentences"] == [pytest.approx(s, abs=1e-4) for s in shorter]
    assert [s["confidence"] for s in shorter] == [s["confidence"] for s in fresh["sentences"][:2]]
    assert len(passes) == 1


def test_a_prompt_and_each_sentence_are_read_while_the_writer_writes(model, monkeypatch):
    read, parts = queue.SimpleQueue(), events({"id": "s"}, "It is so. And so")
    monkeypatch.setattr(model.local, "read_ahead", lambda row, _: read.put(len(row.parts)))
    sentences = []

    class Slow(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            sentences.append(read.get(timeout=60))
            self.wfile.write(b"".join(parts[:3]))
            sentences.append(read.get(timeout=60))
            self.wfile.write(b"".join(parts[3:]))

    with ThreadingHTTPServer(("127.0.0.1", 0), Slow) as writer:
        threading.Thread(target=writer.handle_request, daemon=True).start()
        with running(model, writer_url=f"http://127.0.0.1:{writer.server_port}/v1") as client:
            *_, last = (chunk for chunk in ask(client, chat(1), stream=True) if chunk.choices)
    assert sentences == [0, 1] and len(last.choices[0].rating["sentences"]) == 2


def test_a_stream_is_passed_on_before_it_has_ended(model):
    seen, parts = threading.Event(), events({"id": "s"}, "It is so.")

    class Slow(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + b"".join(parts[:2]))
            self.wfile.write(b"".join(parts[2:]) if seen.wait(60) else b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Slow) as writer:
        threading.Thread(target=writer.handle_request).start()
        with running(model, writer_url=f"http://127.0.0.1:{writer.server_port}/v1") as client:
            chunks = [chunk for chunk in ask(client, chat(1), stream=True) if not seen.set()]
    assert len(chunks[-2].choices[0].rating["sentences"]) == 1 and chunks[-1].usage.total_tokens == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["image_url", "the limit is 200", "KeyError", "took over 1 s"])
def test_a_reply_that_cannot_be_rated_still_arrives(model, fault, stream, monkeypatch, tmp_path):
    asked = {"image_url": [{"type": "image_url"}], "the limit is 200": "7" * 30_000}.get(fault, "Hi")
    messages, done = [{"role": "user", "content": asked}], threading.Event()
    log, seconds = ReplyLog(tmp_path / "log.jsonl"), 1 if "took" in fault else 60
    monkeypatch.setattr(RatedReplies, "warm_up", lambda _: asyncio.sleep(0))
    monkeypatch.setattr(
        Rater, "rate", lambda _, records: records and ({}["x"] if fault == "KeyError" else done.wait(60))
    )
    with proxied(model, log=log, max_prompt_tokens=200, max_rating_seconds=seconds) as (client, _):
        text, last = streamed(client, messages) if stream else (None, ask(client, messages).choices[0])
        done.set()
    assert (text or last.message.content).endswith("That is all.") and fault in last.rating_failure
    assert last.rating == {"confidence": None, "calibrated": None, "abstained": True}
    (logged,) = read_records(log.path, ["response"])
    assert logged["response"].endswith("That is all.") and logged["abstained"] and fault in logged["rating_failure"]


def test_each_key_goes_only_where_it_belongs(model, monkeypatch, tmp_path):
    monkeypatch.setenv("THEIRS", "for-the-writer")
    for options, headers, sent in [
        ({}, {"Authorization": "Bearer callers"}, "Bearer callers"),
        ({"api_key": "ours"}, {}, None),
        ({"api_key": "ours"}, {"Authorization": "Bearer callers", "X-Conftuner-Key": "ours"}, "Bearer callers"),
        ({"api_key": "ours", "writer_key_env": "THEIRS"}, {}, "Bearer for-the-writer"),
    ]:
        with proxied(model, log=ReplyLog(tmp_path / "log.jsonl"), **options) as (client, writer):
            ask(client, chat(1), extra_headers=headers)
            assert httpx2.get(f"{client.base_url}%2e%2e/admin", headers={"X-Conftuner-Key": "ours"}).status_code == 404
        ((_, _, received),) = writer.requests
        assert received["Authorization"] == sent and "ours" not in str(received)
    assert "for-the-writer" not in (tmp_path / "log.jsonl").read_text()
    with (
        running(model, writer_url=f"http://127.0.0.1:{free_port()}/v1") as client,
        pytest.raises(openai.InternalServerError, match="could not be reached"),
    ):
        ask(client, chat(1))


def test_a_rating_is_found_by_its_id_and_a_label_survives_a_kill(model, tmp_path, monkeypatch):
    monkeypatch.setattr(ratings, "RECENT", 2)
    path = tmp_path / "log.jsonl"

    def label(**body):
        return httpx2.post(f"{client.base_url}feedback", json=body).status_code

    with proxied(model, log=ReplyLog(path)) as (client, _):
        first, second = (ask(client, chat(i)) for i in (1, 2))
        with client.chat.completions.stream(model="m", messages=chat(3)) as stream:
            third = stream.get_final_completion()
        assert len(client.get(f"/ratings/{third.id}", cast_to=object)["sentences"]) == 2
        assert client.get(f"/ratings/{second.id}", cast_to=object) == second.choices[0].rating
        assert httpx2.get(f"{client.base_url}ratings/{first.id}").status_code == 404
        assert [label(id=first.id, correct=False, wrong_spans=[[0, 3]]), label(id=second.id, correct=False)] == [
            200
        ] * 2
        assert [
            label(id="other", correct=True),
            label(id=first.id),
            label(id=first.id, correct=False, wrong_spans=[[0, 999]]),
        ] == [404, 400, 400]
    path.write_bytes(path.read_bytes() + b'{"id": "cut", "served_at": "20')
    with proxied(model, log=ReplyLog(path)) as (client, _):
        assert label(id=second.id, correct=True) == 200
    assert [(r["id"], r["correct"], r["wrong_spans"]) for r in read_records(path, ["response"])] == [
        (first.id, False, [[0, 3]]),
        (second.id, True, None),
        (third.id, None, None),
    ]


def test_an_engine_rates_all_the_sentences_together(model, run, model_dir):
    messages = chat(1, "One is so. Two is not. Three is. " * 2)
    with serving(vllm := Vllm(model_dir, run)) as url:
        served = ConfidentModel(run, upstream=url)
        served.check_upstream(tolerance=0.02)
        vllm.requests.clear()
        found = served.rate(messages)["sentences"]
    assert found == [pytest.approx(sentence, abs=0.01) for sentence in model.rate(messages)["sentences"]]
    assert len(found) == 6 and len(vllm.requests) <= len(served.rater.levels.forks)


def test_the_docs_get_the_rating_to_users_of_three_real_clients(model):
    page = (Path(__file__).parents[3] / "docs/traffic/serving.md").read_text()
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M))
    offline = {"OPENAI_API_KEY": "theirs", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LANGSMITH_TRACING": "false"}
    with proxied(model) as (client, _):
        code = code.replace("http://127.0.0.1:8000/v1", str(client.base_url).rstrip("/"))
        ran = subprocess.run([sys.executable, "-c", code], env=os.environ | offline, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    asked = {"role": "user", "content": "When do you close?"}
    own = model.rate([asked, {"role": "assistant", "content": "You said When do you close? That is all."}])
    printed = [ast.literal_eval(line)["calibrated"] for line in ran.stdout.splitlines()]
    assert printed == [pytest.approx(own["calibrated"], abs=1e-3)] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_with_no_model_it_only_logs_and_takes_feedback(stream, tmp_path):
    with proxied(None, log=(log := ReplyLog(tmp_path / "log.jsonl"))) as (client, _):
        reply = ask(client, chat(1), stream=stream)
        *_, last = choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
        text = "".join((choice.delta if stream else choice.message).content or "" for choice in choices)
        assert text.endswith("That is all.") and not hasattr(last, "rating")
        client.post("/feedback", body={"id": last.reply_id, "correct": False}, cast_to=object)
        with pytest.raises(openai.BadRequestError, match="only logs"):
            client.post("/rate", body={"messages": chat(1)}, cast_to=object)
    (logged,) = read_records(log.path, ["response"])
    assert logged["response"].endswith("That is all.") and logged["correct"] is False
    assert not {"confidence", "abstained", "rating_failure"} & set(json.loads(log.path.read_text().splitlines()[0]))


def test_a_full_disk_shows_everywhere_even_after_a_restart(tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with proxied(None, log=(log := ReplyLog(path := tmp_path / "log.jsonl"))) as (client, _):
        root = str(client.base_url).removesuffix("v1/")
        ask(client, chat(1))
        monkeypatch.setattr(log, "_append", full)
        assert all(ask(client, chat(number)).choices for number in (2, 3))
        assert client.get(f"{root}health", cast_to=object) == {"status": "degraded", "unlogged": 2}
        assert 'conftuner_failures_total{kind="log"} 2.0' in client.get(f"{root}metrics", cast_to=str)
    assert [record["unlogged"] for record in read_records(path, ["response"])] == [2]
    with proxied(None, log=ReplyLog(path)) as (client, _):
        ask(client, chat(4))
    assert [record.get("unlogged") for record in read_records(path, ["response"])] == [None, 2]
    assert main(["sample", str(path), "--size", "1", "--output", sheet := str(tmp_path / "audit.csv")]) == 0
    assert "2 replies could not be written" in capsys.readouterr().err
    write_table(
        sheet,
        [row | {"correct": True, "confidence": 0.9} for _, row in read_table(Path(sheet), Columns().file_format())],
    )
    main(["threshold", sheet, "--max_error", "0.1"])
    assert "2 replies could not be written" in capsys.readouterr().out


def test_a_server_needs_a_model_or_something_to_log(capsys):
    assert main(["serve", "--writer_url", "http://127.0.0.1:1/v1"]) == 1 and "--log" in capsys.readouterr().err
