"""Measure a running `conftuner serve`. docs/traffic/results.md has the figures.

agreement URL RATED      compare its replies and ratings with those in a file that `conftuner predict` wrote and graded
load URL FILE PID        send many requests at once, some malformed or dropped, and watch that process's memory
latency MODEL FILE       time each reply and then its rating, embedded or with --upstream; this starts no server
shift MODEL FILE         compare a verifier's ratings on --upstream with its embedded ones; nor does this
proxy-load URL PID       many requests at once, through a proxy whose writer is a stand-in on --writer_port
proxy-overload URL       the same writer's replies, at twice the rate that the rater can take
proxy-event URL          a stream from it with one very large event
proxy-wait URL LOG       the wait for a rating, as it streams that log's replies at a hosted model's pace
proxy-delay URL WRITER   streams from a real writer, directly and through the proxy in turn
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, median
from typing import Any

import httpx2
import openai
import proxy
import psutil

from conftuner_trl import ConfidentModel
from conftuner_trl.evaluation.scores import calibration_metrics
from conftuner_trl.grading import get_grader, grade
from conftuner_trl.models.answering import answer
from conftuner_trl.storage import read_own_records

Figures = dict[str, Any]


def asker(url: str) -> Callable[..., Any]:
    client = openai.OpenAI(base_url=url, api_key="-", max_retries=0)
    return lambda row, **options: client.chat.completions.create(model="-", messages=row["messages"], **options)


def agreement(url: str, rows: list[Any]) -> Figures:
    with ThreadPoolExecutor(8) as pool:
        choices = [completion.choices[0] for completion in pool.map(asker(url), rows)]
    replies: Any = [row | {"response": c.message.content, "question": ""} for row, c in zip(rows, choices, strict=True)]
    served = [
        row | c.rating
        for row, c in zip(grade(replies, get_grader("auto", None, rows), "percent"), choices, strict=True)
    ]
    pairs = list(zip(rows, served, strict=True))
    figures = {
        "rows": len(rows),
        "same_reply": fmean(a["response"] == b["response"] for a, b in pairs),
        "same_reply_and_confidence": fmean(all(a[k] == b[k] for k in ("response", "confidence")) for a, b in pairs),
    }
    for key in ("confidence", "calibrated"):
        figures[f"{key}_shift"] = fmean(abs(a[key] - b[key]) for a, b in pairs)
        for side, records in (("predict", rows), ("served", served)):
            metrics = calibration_metrics([r[key] for r in records], [r["correct"] for r in records])
            figures |= {f"{key}_{name}_{side}": metrics[name] for name in ("auroc", "ece", "brier")}
    return figures


def load(url: str, rows: list[Any], pid: int, requests: int, clients: int) -> Figures:
    """A good request counts as kept if it gets the reply that its row has."""
    ask, server, rng = asker(url), psutil.Process(pid), random.Random(0)
    kinds = rng.choices(["whole", "stream", "malformed", "dropped"], [40, 40, 10, 10], k=requests)
    memory = []

    def send(number: int) -> str:
        row, kind = rows[number % len(rows)], kinds[number]
        memory.append(server.memory_info().rss / 1e6)
        if kind == "malformed":
            refused = (
                httpx2.post(f"{url}/chat/completions", content=json.dumps(row)[:40], timeout=600).status_code == 400
            )
            return "refused" if refused else "lost"
        try:
            if kind == "whole":
                last = ask(row).choices[0]
                text = last.message.content
            elif kind == "stream":
                parts = [choice for chunk in ask(row, stream=True) for choice in chunk.choices]
                text, last = "".join(part.delta.content or "" for part in parts), parts[-1]
            else:
                ask(row, stream=True).close()
                return "dropped"
        except openai.APIError:
            return "lost"
        is_same = text == row["response"] and abs(last.rating["calibrated"] - row["calibrated"]) < 0.05
        return "kept" if is_same else "different"

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        outcomes = list(pool.map(send, range(requests)))
    fifth = len(memory) // 5
    return {name: outcomes.count(name) for name in ("kept", "different", "lost", "refused", "dropped")} | {
        "seconds": time.perf_counter() - started,
        "peak_megabytes_by_fifth": [round(max(memory[i * fifth : (i + 1) * fifth])) for i in range(5)],
    }


def latency(name: str, rows: list[Any], upstream: str | None) -> Figures:
    """One row at a time, through the calls that the server makes. The first warms up, and is not counted."""
    model, seconds = ConfidentModel(name, upstream=upstream), []
    for record in model.read([("", row) for row in rows]):
        started = time.perf_counter()
        replied = answer(model.served or model.local, model.prompt, [record], model.max_new_tokens)
        answered = time.perf_counter()
        model.rater.rate(replied)
        seconds.append((answered - started, time.perf_counter() - answered))
    replies, ratings = zip(*seconds[1:], strict=True)
    return {
        "reply_seconds": fmean(replies),
        "rating_seconds": fmean(ratings),
        "rating_over_reply": sum(ratings) / sum(replies),
        "median_rating_over_reply": median(rating / reply for reply, rating in seconds[1:]),
    }


def shift(name: str, rows: list[Any], upstream: str) -> Figures:
    """The mean and the largest difference between the two ratings, of replies and of their sentences."""
    asked = [{"messages": row["messages"]} for row in rows]
    replies: list[Any] = [ConfidentModel(name, upstream=url).predict(asked) for url in (None, upstream)]
    sentences = [[sentence for reply in rated for sentence in reply["sentences"]] for rated in replies]
    figures: Figures = {"replies": len(rows), "sentences": len(sentences[0])}
    for unit, sides in (("replies", replies), ("sentences", sentences)):
        for key in ("confidence", "calibrated"):
            shifts = [abs(ours[key] - theirs[key]) for ours, theirs in zip(*sides, strict=True)]
            figures[f"{unit}_{key}_shift"] = {"mean": fmean(shifts), "most": max(shifts)}
    return figures


def measure_proxy(args: argparse.Namespace) -> Figures:
    if args.measure == "proxy-delay":
        return proxy.delay(args.target, args.file, args.requests or 20)
    proxy.start_writer(args.writer_port)
    if args.measure == "proxy-wait":
        rows = random.Random(0).sample(read_own_records(args.file), 1 + (args.requests or 20))
        return proxy.wait_at_end(args.target, rows)
    if args.measure == "proxy-load":
        return proxy.load(args.target, int(args.file), args.requests or 1000, args.clients)
    return (
        proxy.overload(args.target, args.seconds)
        if args.measure == "proxy-overload"
        else proxy.large_event(args.target)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    of_a_proxy = ["proxy-load", "proxy-overload", "proxy-event", "proxy-wait", "proxy-delay"]
    parser.add_argument("measure", choices=["agreement", "load", "latency", "shift", *of_a_proxy])
    parser.add_argument("target", help="the server's base URL, or for latency and shift the model")
    parser.add_argument("file", nargs="?", help="the rows, or for a proxy its process id or its writer's base URL")
    parser.add_argument("pid", type=int, nargs="?")
    parser.add_argument("--upstream")
    parser.add_argument("--rows", type=int, help="use a random sample of this many")
    parser.add_argument("--requests", type=int, help="by default, 1,000 for a load and 20 for a wait or a delay")
    parser.add_argument("--writer_port", type=int, default=8090)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=int, default=60, help="how long the overload lasts")
    args = parser.parse_args()
    if args.measure in of_a_proxy:
        print(json.dumps(measure_proxy(args)))
        return
    rows = read_own_records(args.file)
    rows = random.Random(0).sample(rows, args.rows) if args.rows else rows
    if args.measure == "agreement":
        print(json.dumps(agreement(args.target, rows)))
    elif args.measure == "load":
        print(json.dumps(load(args.target, rows, args.pid, args.requests or 1000, args.clients)))
    elif args.measure == "shift":
        print(json.dumps(shift(args.target, rows, args.upstream)))
    else:
        print(json.dumps(latency(args.target, rows, args.upstream)))


if __name__ == "__main__":
    main()
