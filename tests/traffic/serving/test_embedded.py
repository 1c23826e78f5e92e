"""`conftuner serve` with the model in its own process, through the official client."""

import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx2
import openai
import pytest
from conftest import metrics, read_jsonl, write_jsonl
from running import ask, chat, rate, running, streamed, text_and_rating, train, wait_for
from servers import free_port

from conftuner_trl import ConfidentModel, ConfTunerError
from conftuner_trl.cli import main
from conftuner_trl.engine import budgets
from conftuner_trl.engine.packing import Packed
from conftuner_trl.engine.slots import SlotCache
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.traffic.serving import worker
from conftuner_trl.traffic.serving.reply_log import ReplyLog
from conftuner_trl.traffic.serving.tool_calls import split_tool_calls

LITTLE_ROOM = 150_000


@pytest.fixture(scope="module")
def run(model_dir, tmp_path_factory):
    return train("rater", model_dir, tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def client(run):
    with running(ConfidentModel(run, threshold=0.5), max_prompt_tokens=200, max_body_bytes=20_000) as client:
        yield client


def assert_same(text, rating, row):
    assert (text, rating["confidence"], rating["abstained"]) == (row["response"], row["confidence"], row["abstained"])
    assert rating["calibrated"] == pytest.approx(row["calibrated"], abs=1e-3)


@pytest.mark.parametrize("path", ["packed", "little room", "padded"])
def test_concurrent_clients_get_what_predict_gives(run, path, monkeypatch):
    expected = ConfidentModel(run, threshold=0.5).predict([{"messages": chat(i)} for i in range(24)])
    model, sizes, step = ConfidentModel(run, threshold=0.5), [], SlotCache.step
    monkeypatch.setattr(SlotCache, "step", lambda self, m, tokens: sizes.append(len(tokens)) or step(self, m, tokens))
    if path == "little room":
        monkeypatch.setattr(budgets, "CACHED_TOKENS", 200)
        monkeypatch.setattr(worker, "_GROWTH", 2)
        model.local.reuse.store.budget = LITTLE_ROOM
    if path == "padded":
        monkeypatch.setattr(worker, "enable_layouts", lambda _: False)

    with running(model) as client, ThreadPoolExecutor(12) as pool:
        for (text, rating), row in zip(pool.map(partial(text_and_rating, client), range(24)), expected, strict=True):
            assert_same(text, rating, row)
    assert path == "padded" or max(sizes) > 1
    if path != "padded":  # these requests need more than the little room, so there the store has dropped some
        used = model.local.reuse.store.used
        assert used > 0 and (used <= LITTLE_ROOM) == (path == "little room")


def test_the_rating_reads_only_the_cue(client, run, monkeypatch):
    sizes, pack = [], Packed.run
    monkeypatch.setattr(Packed, "run", lambda self, *a, **k: sizes.append(self.tokens.numel()) or pack(self, *a, **k))
    monkeypatch.setattr(ChatEncoder, "reply", lambda self, _, text, generated=None, *__: generated[:-1])
    ask(client, chat(8))
    levels = ConfidentModel(run).rater.levels
    assert sizes[-1] == len(levels.cue) + len(levels.nodes()) and len(sizes) <= 3


def test_a_reply_from_elsewhere_is_rated_field_by_field(client, run):
    for word in ("sugar", "opera"):
        messages = chat(3, json.dumps({"a": word}))
        rating, expected = rate(client, messages), ConfidentModel(run, threshold=0.5).rate(messages)
        assert rating.pop("fields")["a"] == pytest.approx(expected.pop("fields")["a"], abs=1e-3)
        assert rating == pytest.approx(expected, abs=1e-3)


def test_limits_stops_and_sampling_are_openais(client):
    whole = ask(client, chat(5), max_tokens=12, logprobs=True)
    text = whole.choices[0].message.content
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 12)
    assert len(whole.choices[0].logprobs.content) == 12 and whole.model == client.models.list().data[0].id == "run"
    stop = text[4:7]
    cut, last = streamed(client, chat(5), max_completion_tokens=12, stop=[stop])
    assert (cut, last.finish_reason) == (text[: text.index(stop)], "stop")

    def sample(**options):
        return [c.message.content for c in ask(client, chat(5), temperature=1, max_tokens=12, n=3, **options).choices]

    assert sample(seed=1) == sample(seed=1) != sample(seed=2) and len(set(sample())) == 3
    assert sample(top_p=0) == [text] * 3
    assert list(ask(client, chat(5), stream=True, stream_options={"include_usage": True}))[-1].usage.prompt_tokens > 0


def test_a_tool_call_is_given_as_one(client, monkeypatch):
    written = 'On it. <tool_call>\n{"name": "ship", "arguments": {"a": "sugar"}}\n</tool_call>'
    monkeypatch.setattr(ChatEncoder, "decode", lambda self, tokens: written)
    tools = [{"type": "function", "function": {"name": "ship"}}]
    (choice,) = ask(client, chat(1), tools=tools).choices
    with client.chat.completions.stream(model="any", messages=chat(1), tools=tools) as stream:
        (again,) = stream.get_final_completion().choices
    for found in (choice, again):
        (call,) = found.message.tool_calls
        assert (found.message.content, found.finish_reason) == ("On it.", "tool_calls")
        assert (call.function.name, call.function.arguments) == ("ship", '{"a": "sugar"}')
    assert set(choice.rating["fields"]) == {"a"}


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        ('[TOOL_CALLS][{"name": "f", "arguments": {}}, {"name": "f", "arguments": {"x": {"y": 1}}}]', None, 2),
        ('{"name": "f", "parameters": {"x": 1}}', None, 1),
        ('{"name": "g", "arguments": {}}', '{"name": "g", "arguments": {}}', 0),
        ('Not {"json', 'Not {"json', 0),
    ],
)
def test_only_calls_to_offered_tools_count(text, content, count):
    found, calls = split_tool_calls(text, [{"function": {"name": "f"}}])
    assert (found, len(calls)) == (content, count)


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("chat/completions", b"{", 400, "Invalid JSON"),
        ("chat/completions", b"[" * 9000, 400, "Invalid JSON"),
        ("chat/completions", rb'{"messages": [{"role": "user", "content": "\ud800"}]}', 400, "Invalid JSON"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": [{"content": "Hi"}]}, 400, "each with a role"),
        ("chat/completions", {"messages": chat(1), "max_tokens": 0}, 400, "max_tokens"),
        ("chat/completions", {"messages": chat(1), "presence_penalty": 1}, 400, "--upstream"),
        ("chat/completions", {"messages": chat(1), "stream": True, "top_logprobs": 2}, 400, "--upstream"),
        ("chat/completions", {"messages": chat(1, "Hi")}, 400, "must end with a user's"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ("chat/completions", {"messages": [{"role": "user", "content": "7" * 300}]}, 400, "the limit is 200"),
        ("rate", {"messages": chat(1, "7" * 300)}, 400, "the limit is 200"),
        ("rate", {"messages": chat(1)}, 400, "must end with the assistant's reply"),
        ("rate", {"messages": chat(1, "7" * 30_000)}, 413, "over 20000 bytes"),
        ("rate", {"messages": chat(1, "a"), "tools": [json.loads('{"a":' * 110 + "1" + "}" * 110)]}, 400, "nested"),
        ("feedback", {"id": "a", "correct": True}, 400, "--log"),
        ("embeddings", {}, 404, "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_an_error_of_openais_shape(client, route, body, status, message):
    response = httpx2.post(f"{client.base_url}{route}", content=body if isinstance(body, bytes) else json.dumps(body))
    error = response.json()["error"]
    assert response.status_code == status and message in error["message"]
    assert set(error) == {"message", "type", "param", "code"}


def test_a_failure_of_the_model_fails_its_requests_alone_and_logs_no_prompt(client, monkeypatch, caplog):
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr(SlotCache, "step", lambda *_: {}["sec" + "ret"])
        ask(client, chat(1))
    assert "KeyError" in caplog.text and "secret" not in caplog.text
    assert ask(client, chat(1)).choices[0].rating


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(run, stream, monkeypatch):
    model, steps, go, step = ConfidentModel(run), [], threading.Event(), SlotCache.step
    monkeypatch.setattr(worker, "stop_tokens", lambda *_: [])
    monkeypatch.setattr(SlotCache, "step", lambda *a: steps.append(go.wait()) or step(*a))
    with running(model, max_queue=1) as client:
        body = json.dumps({"messages": chat(1), "max_tokens": 1500, "stream": stream})
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as leaving:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
            leaving.sendall((head + body).encode())
            wait_for(lambda: httpx2.get(f"{client.base_url}models").status_code == 429)
        wait_for(lambda: httpx2.get(f"{client.base_url}models").status_code == 200)
        go.set()
        assert ask(client, chat(2)).choices[0].rating
    assert len(steps) < 20


def test_a_stalled_upload_takes_a_place_and_is_ended(run):
    with running(ConfidentModel(run), max_queue=1, max_upload_seconds=3) as client:
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as stalled:
            stalled.sendall(b"POST /v1/rate HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
            wait_for(lambda: httpx2.get(f"{client.base_url}models").status_code == 429)
            assert stalled.recv(99).startswith(b"HTTP/1.1 408")
        assert client.models.list().data


def test_an_over_long_prompt_is_not_tokenized_whole(run, monkeypatch):
    lengths, tokens = [], ChatEncoder._tokens
    monkeypatch.setattr(ChatEncoder, "_tokens", lambda s, text, *a: lengths.append(len(text)) or tokens(s, text, *a))
    with running(ConfidentModel(run)) as client, pytest.raises(openai.BadRequestError, match="the limit is"):
        ask(client, [{"role": "user", "content": "7" * 900_000}])
    assert sum(lengths) < 50_000


def test_fields_that_frameworks_send_unasked_are_taken(client):
    tools, plain = [{"type": "function", "function": {"name": "ship"}}], ask(client, chat(1))
    assert ask(client, chat(1), tools=tools, tool_choice="none").usage == plain.usage
    assert ask(client, chat(1), response_format={"type": "json_object"}).usage.prompt_tokens > plain.usage.prompt_tokens
    assert set(rate(client, chat(1, '{"\\ud83d": 1}'))["fields"]) == {"\ufffd"}


def test_a_log_can_be_labelled_and_trained_on(run, model_dir, tmp_path):
    path = tmp_path / "served.jsonl"
    for numbers in (range(6), range(6, 12)):
        with running(ConfidentModel(run), log=ReplyLog(path)) as client:
            replies = [ask(client, chat(i)) for i in numbers]
    rows = read_jsonl(path)
    assert len(rows) == 12 and (rows[-1]["id"], rows[-1]["messages"]) == (replies[-1].id, chat(11))
    assert rows[-1]["confidence"] == replies[-1].choices[0].rating["confidence"]
    labelled = write_jsonl(tmp_path / "labelled.jsonl", [row | {"correct": i % 2} for i, row in enumerate(rows)])
    trained = train("rater", model_dir, tmp_path, "--train_data", labelled, steps=1)
    assert metrics(trained)["labelled"]["tuned"]["unparsed"] == 0
    with pytest.raises(ConfTunerError, match="is not a log"):
        ReplyLog(tmp_path / "log.jsonl")


@pytest.mark.parametrize("flags", [[], ["--preserve_answers"]])
def test_an_adapter_for_our_own_prompt_is_served_under_that_prompt(model_dir, flags, tmp_path):
    model = ConfidentModel(train("smollm2", model_dir, tmp_path, *flags, steps=2))
    (expected,) = model.predict([{"messages": chat(1)}])
    with running(ConfidentModel(model.name)) as client:
        (choice,) = ask(client, chat(1)).choices
    assert expected["response"].startswith(choice.message.content.rstrip())
    model.rater.states_level = True  # the server reads the level, where `predict` lets the model write it
    assert choice.rating["confidence"] == model.predict([{"messages": chat(1)}])[0]["confidence"]
    assert choice.rating["calibrated"] == pytest.approx(expected["calibrated"], abs=1e-3)


def test_the_command_asks_for_its_key_and_prints_neither_keys_nor_prompts(run, monkeypatch, capsys):
    port = free_port()
    monkeypatch.setenv("CONFTUNER_API_KEY", "sesame")
    words = ["serve", str(run), "--port", str(port)]
    server = subprocess.Popen([sys.executable, "-m", "conftuner_trl", *words], stderr=subprocess.PIPE, text=True)
    try:
        assert any("Serving" in line for line in server.stderr)
        assert httpx2.get(f"http://127.0.0.1:{port}/health", timeout=60).status_code == 200
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="wrong")
        with pytest.raises(openai.AuthenticationError):
            ask(client, chat(1))
        assert ask(client.with_options(api_key="sesame"), chat(1)).choices[0].rating["abstained"] is False
        assert main(words) == 1 and "Could not listen" in capsys.readouterr().err
    finally:
        server.send_signal(signal.SIGINT)
    assert server.communicate()[1] == "" and server.returncode == 0
