"""The measures of `conftuner serve --writer_url`, which benchmarks/serving.py runs."""

import json
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median
from typing import Any

import httpx2
import openai
import psutil

FAILURES = {7: 429, 8: 500}  # by a request's number, modulo 20
FIRST_WORD_SECONDS, WORDS_PER_SECOND = 0.5, 40


def text_of(number: int) -> str:
    return f"Order {number} has left. It comes in {number % 9} days."


class StandIn(BaseHTTPRequestHandler):
    """A writer whose reply, or failure, follows from the request's number."""

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "replay" in request:
            return self.replay(request["replay"])
        number = int(request["user"])
        heading, words = {"id": f"reply-{number}", "model": "-", "created": 0}, text_of(number).partition(" ")
        whole = {"index": 0, "message": {"role": "assistant", "content": text_of(number)}, "finish_reason": "stop"}
        status, kind, body = FAILURES.get(number % 20, 200), "application/json", heading | {"choices": [whole]}
        content = json.dumps(body if status == 200 else {"error": {"message": f"Failure {number}"}})
        if status == 200 and request.get("stream"):
            choices = [{"delta": {"content": word}} for word in words] + [{"delta": {}, "finish_reason": "stop"}]
            events = [json.dumps(heading | {"choices": [{"index": 0, **choice}]}) for choice in choices]
            kind, content = "text/event-stream", "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))
            # One event of that many bytes, which belongs to no reply.
            content = f": {'x' * request.get('padding', 0)}\n\n{content}"
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        for start in range(0, len(content), 2**14):
            self.wfile.write(content[start : start + 2**14].encode())

    def replay(self, text: str) -> None:
        """Stream the text at a hosted model's pace."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        time.sleep(FIRST_WORD_SECONDS)
        choices: list[dict[str, Any]] = [{"delta": {"content": word}} for word in re.findall(r"\s*\S+", text)]
        for choice in (*choices, {"delta": {}, "finish_reason": "stop"}):
            time.sleep(1 / WORDS_PER_SECOND)
            self.wfile.write(f"data: {json.dumps({'id': 'replay', 'choices': [{'index': 0, **choice}]})}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_: Any) -> None:
        pass


def start_writer(port: int) -> None:
    ThreadingHTTPServer.request_queue_size = 256
    threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", port), StandIn).serve_forever, daemon=True).start()


def overload(url: str, seconds: int) -> dict[str, Any]:
    """Find how many replies a second the rater can take, and then send twice as many, whatever comes back."""
    create: Any = openai.OpenAI(base_url=url, api_key="-", max_retries=0).chat.completions.create

    def send(number: int) -> tuple[bool, float]:
        """Whether the reply was rated, and how long it took."""
        asked = f"Where is order {number}? " + f"Parcel {number} was packed on Monday and left by lorry. " * 8
        started = time.perf_counter()
        reply = create(model="-", messages=[{"role": "user", "content": asked}], user=str(20 * number))
        return reply.choices[0].rating["confidence"] is not None, time.perf_counter() - started

    with ThreadPoolExecutor(8) as pool:
        started = time.perf_counter()
        capacity = sum(is_rated for is_rated, _ in pool.map(send, range(64))) / (time.perf_counter() - started)
    with ThreadPoolExecutor(1024) as pool:
        started, sent = time.perf_counter(), []
        for number in range(round(2 * capacity * seconds)):
            time.sleep(max(0, started + number / (2 * capacity) - time.perf_counter()))
            sent.append(pool.submit(send, 64 + number))
    rated, shed = (
        [wait for is_rated, wait in (f.result() for f in sent) if is_rated == kind] for kind in (True, False)
    )
    return {
        "capacity_per_second": capacity,
        "requests": len(sent),
        "rated_share": len(rated) / len(sent),
        "longest_wait_if_rated": max(rated, default=None),
        "longest_wait_if_not": max(shed, default=None),
    }


def wait_at_end(url: str, rows: list[Any]) -> dict[str, Any]:
    """The seconds from a logged reply's last word to its rating. The first row warms up."""
    create: Any = openai.OpenAI(base_url=url, api_key="-", max_retries=0).chat.completions.create
    waits = []
    for *messages, reply in (row["messages"] for row in rows):
        for chunk in create(model="-", messages=messages, stream=True, extra_body={"replay": reply["content"]}):
            if chunk.choices[0].delta.content:
                last_word = time.perf_counter()
        assert chunk.choices[0].rating["confidence"] is not None
        waits.append(time.perf_counter() - last_word)
    return {"replies": len(waits) - 1, "median": median(waits[1:]), "longest": max(waits[1:])}


def large_event(url: str) -> dict[str, Any]:
    """The seconds that a stream takes, as a median of three, by the megabytes of its one large event."""

    def stream(megabytes: int) -> float:
        body = {"messages": [{"role": "user", "content": "Hi"}], "user": "0", "stream": True}
        started = time.perf_counter()
        httpx2.post(
            f"{url}/chat/completions", json=body | {"padding": megabytes * 10**6}, timeout=600
        ).raise_for_status()
        return time.perf_counter() - started

    return {f"{size} MB": median(stream(size) for _ in range(3)) for size in (0, 10, 100)}


def load(url: str, pid: int, requests: int, clients: int) -> dict[str, Any]:
    """Every other request is a stream, and the writer fails a tenth of all."""
    create: Any = openai.OpenAI(base_url=url, api_key="-", max_retries=0).chat.completions.create
    server, memory = psutil.Process(pid), []

    def send(number: int) -> str:
        memory.append(server.memory_info().rss / 1e6)
        messages = [{"role": "user", "content": f"Where is order {number}?"}]
        try:
            reply = create(model="-", messages=messages, user=str(number), stream=bool(number % 2))
            choices = [chunk.choices[0] for chunk in reply] if number % 2 else reply.choices
        except openai.APIStatusError as error:
            is_theirs = (error.status_code, error.body) == (FAILURES.get(number % 20), {"message": f"Failure {number}"})
            return "failure passed on" if is_theirs else "lost"
        except openai.APIError:
            return "lost"
        text = "".join((choice.delta if number % 2 else choice.message).content or "" for choice in choices)
        if text != text_of(number):
            return "different"
        if (rating := choices[-1].rating)["confidence"] is None:
            return "same, unrated"
        return "same, rated" if rating["sentences"][-1]["end"] == len(text) else "crossed"

    with ThreadPoolExecutor(clients) as pool:
        outcomes = Counter(pool.map(send, range(requests)))
    fifth = len(memory) // 5
    return {**outcomes, "peak_megabytes_by_fifth": [round(max(memory[i * fifth : (i + 1) * fifth])) for i in range(5)]}


def delay(url: str, writer_url: str, requests: int) -> dict[str, Any]:
    """Medians. The writer's prompt cache is off, so that the second of a pair has as much to do as the first."""
    clients = [openai.OpenAI(base_url=address, api_key="-", max_retries=0) for address in (writer_url, url)]

    def stream(client: Any, number: int) -> tuple[float, float, str]:
        """Seconds to the first token, seconds from the last to the end, and the text."""
        note = f"Order {number} was packed on Monday, and it left our warehouse by lorry on the next day. " * 8
        messages, options = [{"role": "user", "content": f"{note}Where is it?"}], {"cache_prompt": False}
        started, times, text = time.perf_counter(), [], ""
        for chunk in client.chat.completions.create(
            model="-", messages=messages, stream=True, temperature=0, max_tokens=24, extra_body=options
        ):
            if chunk.choices and (piece := chunk.choices[0].delta.content):
                times.append(time.perf_counter())
                text += piece
        return times[0] - started, time.perf_counter() - times[-1], text

    pairs = [[stream(client, number) for client in clients] for number in range(requests + 1)][1:]  # one warms up
    return {
        "same_text": sum(direct[2] == proxied[2] for direct, proxied in pairs),
        "writer_first_token_seconds": median(direct[0] for direct, _ in pairs),
        "first_token_delay": median(proxied[0] / direct[0] - 1 for direct, proxied in pairs),
        "seconds_added_at_the_end": median(proxied[1] - direct[1] for direct, proxied in pairs),
    }
