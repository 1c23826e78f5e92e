"""Our server on loopback, and runs for it to serve."""

import threading
import time
from contextlib import contextmanager

import openai
import uvicorn
from conftest import write_jsonl
from servers import free_port

from conftuner_trl.cli import main
from conftuner_trl.traffic.serving.app import build_app
from conftuner_trl.traffic.serving.settings import ServerSettings


def chat(number, reply=None):
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"{'So ' * (number % 9)}{number}?"},
    ]
    return turns + [{"role": "assistant", "content": reply}] * (reply is not None)


def train(recipe, model, folder, *flags, steps=12):
    """An adapter that tells sugar from opera, in a field and as a whole."""
    replies = [f'{{"a": "{"sugar" if i % 2 else "opera"}"}}' for i in range(32)]
    data = write_jsonl(
        folder / "log.jsonl", [{"messages": chat(i, r), "expected": {"a": "sugar"}} for i, r in enumerate(replies)]
    )
    places = ["--train_data", data, "--output_dir", folder / "run", "--cache_dir", folder / "cache"]
    sizes = ["--max_steps", steps, "--warmup_steps", 0, "--max_new_tokens", 6, "--per_device_train_batch_size", 4]
    words = [
        "run",
        recipe,
        "--model_name_or_path",
        model,
        *places,
        *sizes,
        "--learning_rate",
        0.01,
        "--p_true",
        "false",
    ]
    assert main(list(map(str, [*words, "--lora_layer_share", 0.75, *flags]))) == 0
    return folder / "run"


@contextmanager
def running(model, api_key="", log=None, **settings):
    """Yields an official client of the server."""
    port, app = free_port(), build_app(model, ServerSettings(**settings), api_key, log)
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="error"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    wait_for(lambda: server.started)
    try:
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=api_key or "-", max_retries=0) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def ask(client, messages, **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


def streamed(client, messages, **options):
    """The text of a streamed reply, and its last choice."""
    choices = [choice for chunk in ask(client, messages, stream=True, **options) for choice in chunk.choices]
    assert [hasattr(choice, "rating") for choice in choices] == [False] * (len(choices) - 1) + [True]
    return "".join(choice.delta.content or "" for choice in choices), choices[-1]


def rate(client, messages):
    return client.post("/rate", body={"messages": messages}, cast_to=object)


def text_and_rating(client, number):
    """For that chat. Every other one is streamed."""
    if number % 2:
        text, last = streamed(client, chat(number))
        return text, last.rating
    (choice,) = ask(client, chat(number)).choices
    return choice.message.content, choice.rating
