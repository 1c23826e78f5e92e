"""Whatever a writer sends, the client gets it, and the log has each reply whole with its rating or its failure."""

import gzip
import json
import random

import httpx2
import openai
import pytest
from conftest import read_jsonl, write_jsonl
from running import chat, running, train
from servers import completion, serving

from conftuner_trl import ConfidentModel, ConfTunerError
from conftuner_trl.cli import main
from conftuner_trl.data.reading import read_records
from conftuner_trl.traffic.serving.admission import Admission, Overloaded
from conftuner_trl.traffic.serving.deltas import StreamedChoice
from conftuner_trl.traffic.serving.events import EventSplitter
from conftuner_trl.traffic.serving.reply_log import ReplyLog
from conftuner_trl.traffic.serving.settings import ServerSettings

ANSWER = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "It is so."}]}
RESPONSE = {"id": "resp", "object": "response", "status": "completed", "output": [ANSWER]}


@pytest.fixture(scope="module")
def run(model_dir, tmp_path_factory):
    return train("verifier", model_dir, tmp_path_factory.mktemp("streams"), steps=4)


@pytest.fixture(scope="module")
def proxy(run, tmp_path_factory):
    """A client of a proxy whose writer sends `proxy.reply`, with the `proxy.log`."""

    def writer(method, path, headers, body):
        client.seen = path, headers
        return client.reply

    log = ReplyLog(tmp_path_factory.mktemp("log") / "log.jsonl")
    with serving(writer) as url, running(ConfidentModel(run, 0.0), log=log, writer_url=f"{url}/v1") as client:
        client.log = log.path
        yield client


def as_stream(events, end="data: [DONE]\n\n"):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + end
    return 200, body.encode(), {"Content-Type": "text/event-stream"}


def chunks(*pairs):
    return [
        {"id": "s", "choices": [{"index": 0, "delta": {"content": text}, "finish_reason": end}]} for text, end in pairs
    ]


THOUGHT = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]
STREAMS = {
    "a list of parts": (chunks((THOUGHT, None), ([{"type": "text", "text": "It is"}], None), (" so.", "stop")), None),
    "no finish_reason": (chunks(("It is", None), (" so.", None)), None),
    "stop on every chunk": (chunks(("It", "stop"), (" is", "stop"), (" so.", "stop")), None),
    "filtered": (chunks(("It is so.", None), (None, "content_filter")), "content_filter"),
    "failed": (chunks(("It is so.", "error")), "error"),
    "an error event": ([*chunks(("It is so.", None)), {"error": {"message": "Lost."}}], "error"),
}


@pytest.mark.parametrize("end", ["data: [DONE]\n\n", ""])
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_arrives_as_sent_and_is_logged_whole(proxy, name, end):
    sent, failure = STREAMS[name]
    proxy.reply, before = as_stream(sent, end), len(read_jsonl(proxy.log))
    response = httpx2.post(f"{proxy.base_url}chat/completions", json={"messages": chat(1), "stream": True})
    events = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    (rated,) = [choice for event in events for choice in event.get("choices", ()) if "rating" in choice]
    rating, reply_id, reason = (rated.pop(key, None) for key in ("rating", "reply_id", "rating_failure"))
    assert [event for event in events if event.get("choices") != [rated] or rated["delta"]] == sent
    (logged,) = read_jsonl(proxy.log)[before:]
    assert (logged["response"], logged["reply_id"]) == ("It is so.", reply_id) and response.text.endswith(end)
    assert response.headers["X-Reply-Id"] == reply_id and logged.get("calibrated") == rating["calibrated"]
    assert (failure in reason and rating["abstained"]) if failure else rating["calibrated"] is not None


@pytest.mark.parametrize("indices", [(0, 0, 1, 1), (3, 3, 10**9, 10**9), (-1, -1, -1, -1), (None,) * 4, (0, 0, 0, 0)])
@pytest.mark.parametrize("has_ids", [True, False])
def test_tool_calls_are_told_apart_whatever_their_indices(indices, has_ids):
    choice = StreamedChoice()
    pieces = [("a", '{"x":'), (None, " 1}"), ("b", '{"y":'), (None, " 2}")]
    for index, (name, arguments) in zip(indices, pieces, strict=True):
        call = {"index": index, "id": name if has_ids else None, "function": {"name": name, "arguments": arguments}}
        choice.add({"delta": {"tool_calls": [call]}})
    calls = [tuple(call["function"].values()) for call in choice.whole()["message"]["tool_calls"]]
    assert calls == [("a", '{"x": 1}'), ("b", '{"y": 2}')]


def test_events_are_the_same_however_the_bytes_arrive():
    events, rng = [b"data: a\r\n\r\n", b": ping\n\n", b"event: x\r\ndata: bb\r\n\r\n", b"data: c\n\n"], random.Random(0)
    for _ in range(200):
        stream, splitter, found = b"".join(events), EventSplitter(), []
        while stream:
            size = rng.randint(1, 6)
            found, stream = found + splitter.add(stream[:size]), stream[size:]
        assert found == events


def test_feedback_lands_on_the_reply_that_is_meant_or_is_refused(proxy):
    replies = []
    for text in ("First.", "Second."):
        proxy.reply = 200, completion(text)[1] | {"id": "same"}
        replies.append(proxy.chat.completions.create(model="m", messages=chat(1)).choices[0])
    assert httpx2.post(f"{proxy.base_url}feedback", json={"id": "same", "correct": False}).status_code == 409
    assert httpx2.get(f"{proxy.base_url}ratings/same").status_code == 409
    assert proxy.get(f"/ratings/{replies[0].reply_id}", cast_to=object) == replies[0].rating
    proxy.post("/feedback", body={"id": replies[0].reply_id, "correct": False}, cast_to=object)
    assert [record["correct"] for record in read_records(proxy.log, ["response"])[-2:]] == [False, None]
    with pytest.raises(ConfTunerError, match="Several replies"):  # as after a restart
        ReplyLog(proxy.log).label({"id": "same", "correct": True})


def test_responses_azure_and_compressed_requests_are_rated_and_the_rest_is_counted(proxy):
    proxy.reply = 200, RESPONSE
    rating = proxy.responses.create(model="m", input="So?", instructions="Be brief.").rating
    assert rating["calibrated"] and read_jsonl(proxy.log)[-1]["messages"][0]["content"] == "Be brief."
    assert (
        "previous_response_id"
        in proxy.responses.create(model="m", input="So?", previous_response_id="r").rating_failure
    )
    proxy.reply = as_stream(
        [{"type": "response.output_text.delta", "delta": "It"}, {"type": "response.completed", "response": RESPONSE}],
        "",
    )
    assert (
        list(proxy.responses.create(model="m", input="So?", instructions="Be brief.", stream=True))[-1].response.rating
        == rating
    )

    proxy.reply, root = completion("It is so."), str(proxy.base_url).removesuffix("/v1/")
    with openai.AzureOpenAI(azure_endpoint=root, api_key="theirs", api_version="1") as azure:
        assert azure.chat.completions.create(model="d", messages=chat(1)).choices[0].rating["calibrated"]
    assert proxy.seen[0] == "/openai/deployments/d/chat/completions" and proxy.seen[1]["api-key"] == "theirs"
    zipped = {
        "content": gzip.compress(json.dumps({"messages": chat(1)}).encode()),
        "headers": {"Content-Encoding": "gzip"},
    }
    assert httpx2.post(f"{root}/v1/chat/completions", **zipped).json()["choices"][0]["rating"]["calibrated"]
    httpx2.post(f"{root}/v1/completions", json={"prompt": "So"})
    assert 'conftuner_unrated_total{route="completions"} 1.0' in httpx2.get(f"{root}/metrics").text


def test_at_twice_its_capacity_the_rater_sheds_half_at_once_and_is_late_with_none():
    now, free_at, pending, waits = [0.0], 0.0, [], []
    admission = Admission(10, lambda: now[0])
    for arrival in (i / 2 for i in range(600)):  # a rating takes a second
        while pending and pending[0][0] <= arrival:
            now[0], turn = pending.pop(0)
            turn.__exit__(None, None, None)
        now[0], turn = arrival, admission.turn(100)
        try:
            turn.__enter__()
        except Overloaded:
            continue
        pending.append((free_at := max(free_at, arrival) + 1, turn))
        waits.append(free_at - arrival)
    assert 290 < len(waits) < 310 and max(waits) <= 5


def test_a_server_open_to_strangers_is_refused(monkeypatch):
    monkeypatch.setenv("THEIRS", "key")
    spending = {"writer_url": "http://127.0.0.1:1/v1", "writer_key_env": "THEIRS"}
    for settings in ({"host": "0.0.0.0"}, spending):
        with pytest.raises(ConfTunerError, match="--trusted_network"):
            ServerSettings(**settings).check_access()
        ServerSettings(**settings, trusted_network=True).check_access()
    monkeypatch.setenv("CONFTUNER_API_KEY", "ours")
    ServerSettings(host="0.0.0.0", **spending).check_access()


def test_a_blank_reply_is_abstained_and_a_far_longer_one_is_marked(run):
    model = ConfidentModel(run)
    blank, usual, long = (model.rate(chat(1, reply)) for reply in (" ", '{"a": "sugar"}', "It is so. " * 60))
    assert (blank["abstained"], usual["abstained"]) == (True, False)
    assert long["out_of_range"] and "out_of_range" not in usual


def test_a_threshold_rests_on_current_ratings_of_unseen_rows_and_goes_with_its_weights(run, tmp_path, capsys):
    def sheet(name, numbers):
        rows = [
            {"id": f"r{i}", "messages": chat(100 + i), "response": '{"a": "sugar"}' if i % 4 else "opera"}
            for i in numbers
        ]
        marks = {"audit": True, "calibrated": 0.0, "rated_by": "rater-older"}
        return write_jsonl(tmp_path / name, [row | marks | {"correct": "sugar" in row["response"]} for row in rows])

    new, first = tmp_path / "new", sheet("first.jsonl", range(40))
    assert main(["calibrate", str(run), first, "--output", str(new)]) == 0
    flags = ["--column", "calibrated", "--max_error", "0.2", "--save", str(new), "--json"]
    assert main(["threshold", first, *flags]) == 1 and "was fitted on" in capsys.readouterr().err
    assert main(["threshold", second := sheet("second.jsonl", range(20, 140)), *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["n"] == 100 and found["accepted"] >= 75 and found["threshold"] > 0
    assert (
        main(["monitor", str(new), second, "--json"]) in (0, 1)
        and json.loads(capsys.readouterr().out)["accepted"] == found["accepted"]
    )

    (new / "calibration.json").write_bytes((run / "calibration.json").read_bytes())
    with pytest.raises(ConfTunerError, match="promises nothing"):
        ConfidentModel(new)
    assert main(["monitor", str(new), second]) == 2 and ConfidentModel(new, threshold=0.5).threshold == 0.5
