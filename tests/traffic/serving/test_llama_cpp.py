"""From a run's folder to the real llama-server. `make llama.cpp` installs it."""

import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import httpx2
import openai
import pytest
import torch
from conftest import real_tokenizer, tiny_model, write_jsonl
from running import ask, chat, rate, running, streamed, train, wait_for
from servers import free_port

from conftuner_trl import ConfidentModel, ConfTunerError
from conftuner_trl.cli import main
from conftuner_trl.storage import read_json, write_json

INSTALLED = Path(sys.prefix, "llama.cpp")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (INSTALLED / "installed").exists(), reason="make llama.cpp")]
# The kind of granite-4.0-350m, whose layers' names mislead the converter.
GRANITE = {"layer_types": ["attention"] * 4, "num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 8}
GRANITE |= {"shared_intermediate_size": 64, "position_embedding_type": "rope", "attention_multiplier": 0.25}


def exported(folder, architecture, recipe, *flags, **options):
    """A run, and the command that serves it. The converter needs a vocabulary that it knows."""
    tokenizer = real_tokenizer("qwen2")
    model = tiny_model(tokenizer, architecture, hidden_size=64, head_dim=16, pad_token_id=None, **options)
    with torch.no_grad():  # it then writes only letters, which every engine takes for a whole reply
        pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        model.lm_head.weight[[i for i, p in enumerate(pieces) if not re.fullmatch(r"[a-z]|\d", p)]] = 0
        model.lm_head.weight *= 2
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    config = read_json(folder / "base/config.json")
    write_json(folder / "base/config.json", config | {key: options[key] for key in {"layer_types"} & set(options)})
    run = train(recipe, folder / "base", folder, *flags, steps=6)
    engine = ["--engine", "llama.cpp", "--llama_cpp", str(INSTALLED / "llama.cpp")]
    with redirect_stdout(StringIO()) as printed:
        assert main(["export", str(run), *engine, "--output", str(folder / "gguf")]) == 0
    return run, shlex.split(re.search("llama-server (.*)", printed.getvalue())[1])


@contextmanager
def llama_server(arguments):
    port = free_port()
    command = [INSTALLED / "bin/llama-server", *arguments, "--port", str(port), "--threads", "1", "--ctx-size", "2048"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:

        def is_ready():
            assert server.poll() is None
            with suppress(httpx2.TransportError):
                return httpx2.get(f"http://127.0.0.1:{port}/health").is_success

        try:
            wait_for(is_ready)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def activated(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("activated"), "granitemoehybrid", "rater", **GRANITE)


def test_an_activated_adapter_rates_as_in_peft_and_changes_no_reply(activated, tmp_path):
    run, arguments = activated
    follow_up = [*chat(1, "abc"), {"role": "user", "content": "Confidence: "}]
    conversations = [*map(chat, range(10)), follow_up]
    local = ConfidentModel(run)
    expected = local.predict([{"messages": messages} for messages in conversations])
    with llama_server(arguments) as url:
        model = ConfidentModel(run, upstream=url)
        model.check_upstream(tolerance=0.02)
        with running(model) as client, ThreadPoolExecutor(4) as pool:
            choices = list(pool.map(lambda messages: ask(client, messages).choices[0], conversations))
            same = [(c, row) for c, row in zip(choices, expected, strict=True) if c.message.content == row["response"]]
            assert len(same) >= 9 and same[-1][1]["messages"] == follow_up  # 16 bits may turn a near tie
            for choice, row in same:
                assert choice.rating["calibrated"] == pytest.approx(row["calibrated"], abs=0.05) and not choice.logprobs
            text, last = streamed(client, chat(0))
            assert text == choices[0].message.content and last.rating == pytest.approx(choices[0].rating, abs=0.01)
            assert streamed(client, chat(0), extra_body={"grammar": 'root ::= "yes"'})[0] == "yes"
            logged = chat(2, '{"a": "sugar"}')
            fields = [rating["fields"]["a"]["confidence"] for rating in (rate(client, logged), local.rate(logged))]
            assert fields[0] == fields[1]

        for known, status in (({}, 1), ({"token_logprobs": [-1.0]}, 0)):
            rows = [{"messages": chat(i, "a"), "correct": i % 2} | known for i in range(20)]
            file = write_jsonl(tmp_path / "new.jsonl", rows)
            assert main(["calibrate", str(run), file, "--upstream", url, "--output", str(tmp_path / "new")]) == status
        ConfidentModel(tmp_path / "new", upstream=url).check_upstream(tolerance=0.005)
    with running(model) as client, pytest.raises(openai.InternalServerError, match="upstream failed"):
        assert httpx2.get(str(client.base_url).replace("v1/", "health")).status_code == 503
        ask(client, chat(1))


def test_rating_a_turn_leaves_the_rating_of_the_next_as_it_was(activated):
    run, arguments = activated
    later = [*chat(1, "abc"), {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    with llama_server([*arguments, "--parallel", "1"]) as url:
        model = ConfidentModel(run, upstream=url)
        rows = [
            model.rater.encode(record) for record in model.read([("", {"messages": m}) for m in (later[:-2], later)])
        ]
        alone, _, after = model.served.tuned_levels([rows[1], *rows], model.rater.levels)
    assert after["mean"] == pytest.approx(alone["mean"], abs=1e-5)


def test_an_adapter_that_was_trained_on_nf4_is_served_on_the_rounded_weights(tmp_path):
    run, arguments = exported(tmp_path, "llama", "rater", "--load_in_4bit")
    assert {path.name for path in (tmp_path / "gguf").iterdir()} == {
        "model.gguf",
        "adapter.gguf",
        "chat_template.jinja",
    }
    rows = [{"messages": chat(i)} for i in range(4)]
    with llama_server(arguments) as url:
        served = ConfidentModel(run, upstream=url).predict(rows)
    same = [a["response"] == b["response"] for a, b in zip(served, ConfidentModel(run).predict(rows), strict=True)]
    assert sum(same) >= 3  # 16 bits can turn a near tie


@pytest.mark.parametrize(
    ("fault", "message"),
    [("no adapter", "has 0 adapters"), ("template", "another chat template"), ("ratings", "doesn't give this model's")],
)
def test_a_server_that_was_started_wrongly_is_refused(activated, fault, message, tmp_path):
    run, arguments = activated
    (tmp_path / "other.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    changed = {
        "no adapter": arguments[:-2],
        "template": [*arguments, "--chat-template-file", tmp_path / "other.jinja"],
        "ratings": [*arguments, "--override-kv", "granite.residual_scale=float:0.1"],
    }
    with llama_server(changed[fault]) as url, pytest.raises(ConfTunerError, match=message):
        ConfidentModel(run, upstream=url).check_upstream(tolerance=0.02)


def test_a_plain_adapter_rates_as_in_peft(tmp_path):
    run, arguments = exported(tmp_path, "llama", "smollm2", "--learning_rate", "0.002")
    with llama_server(arguments) as url:
        model = ConfidentModel(run, upstream=url)
        model.check_upstream(tolerance=0.02)
        with running(model) as client, running(ConfidentModel(run)) as embedded:
            theirs, ours = (ask(server, chat(1)).choices[0] for server in (client, embedded))
    assert theirs.message.content == ours.message.content and theirs.rating == pytest.approx(ours.rating, abs=0.02)


def test_a_verifier_rates_each_sentence_as_in_peft(tmp_path):
    run, arguments = exported(tmp_path, "granitemoehybrid", "verifier", **GRANITE)
    messages = chat(1, "It is sugar. It is 3.5 operas.\n- And more")
    with llama_server(arguments) as url:
        model = ConfidentModel(run, upstream=url)
        model.check_upstream(tolerance=0.05)
        theirs, ours = ([s["calibrated"] for s in m.rate(messages)["sentences"]] for m in (model, ConfidentModel(run)))
    assert len(ours) == 3 and theirs == pytest.approx(ours, abs=0.02)
