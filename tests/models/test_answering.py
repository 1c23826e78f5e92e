"""Replies that outrun the first limit, the precision that they are written in, and an engine that writes them."""

import json
from contextlib import contextmanager

import pytest
import torch
from conftest import read_jsonl, tiny_model, weights
from servers import completion, serving

from conftuner_trl import Prompt
from conftuner_trl.cli import main
from conftuner_trl.models import local
from conftuner_trl.models.answering import answer
from conftuner_trl.models.chat import Sampling
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.prompting.encoding import ChatEncoder

QUESTIONS = [{"question": f"What is {i}?"} for i in range(5)]


@pytest.fixture
def writer(tokenizer):
    model = local.LocalModel(ModelSource("tiny"), ChatEncoder(tokenizer))
    model.model = tiny_model(tokenizer)
    return model


@pytest.mark.parametrize("sampling", [None, Sampling(2, 1.0)])
def test_a_cut_reply_is_continued_to_what_one_pass_writes(writer, sampling, monkeypatch):
    whole, limits, decode = answer(writer, Prompt(), QUESTIONS, 14, sampling=sampling), [], local.decode
    monkeypatch.setattr(local, "decode", lambda *given, **named: limits.append(given[3]) or decode(*given, **named))
    continued = answer(writer, Prompt(), QUESTIONS, 14, sampling=sampling, first_limit=4)
    assert [r["response_ids"] for r in continued] == [r["response_ids"] for r in whole] and limits == [4, 4, 6]
    assert [r["logprob"] for r in continued] == pytest.approx([r["logprob"] for r in whole], abs=1e-3)


def test_a_reply_that_starts_to_repeat_itself_is_not_written_to_the_limit(writer):
    with torch.no_grad():
        (letter,) = writer.encoder.text("z")
        writer.model.lm_head = torch.nn.Linear(32, writer.model.config.vocab_size)
        writer.model.lm_head.bias[letter] = 100
    (reply,) = answer(writer, Prompt(), QUESTIONS[:1], 1000, first_limit=50)
    assert reply["response"] == "z" * 200 and reply["hit_token_limit"]


@pytest.mark.parametrize(
    ("feature", "stored", "expected"),
    [("avx512_bf16", "bfloat16", "bfloat16"), ("amx_bf16", "bfloat16", "bfloat16")]
    + [("avx2", "bfloat16", "float32"), ("amx_bf16", "float32", "float32"), ("amx_bf16", "float16", "float32")],
)
def test_a_cpu_keeps_bfloat16_only_if_it_is_fast_in_it(tokenizer, feature, stored, expected, tmp_path, monkeypatch):
    tiny_model(tokenizer).to(getattr(torch, stored)).save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert ModelSource(str(tmp_path)).resolved_dtype() == expected


@contextmanager
def vllm(model):
    """A stand-in with the routes and fields of vLLM's source."""

    @torch.no_grad()
    def respond(method, path, headers, body):
        if method == "GET":
            return 200, {"data": [{"id": "served", "owned_by": "vllm"}]}
        if path.endswith("chat/completions"):
            return completion("Answer: 1")
        request, tokens = json.loads(body), []
        assert request["return_token_ids"] and (request["temperature"], request["repetition_penalty"]) == (0, 1)
        while len(tokens) < request["max_tokens"] and not set(tokens) & set(request["stop_token_ids"]):
            tokens.append(int(model(torch.tensor([request["prompt"] + tokens]), logits_to_keep=1).logits.argmax()))
        reason = "stop" if tokens[-1] in request["stop_token_ids"] else "length"
        return 200, {"choices": [{"token_ids": tokens, "finish_reason": reason}]}

    with serving(respond) as url:
        yield f"{url}/v1"


def test_an_engine_that_serves_the_base_model_gives_the_same_run(flags, model_dir, tmp_path, capsys):
    command = ["run", "smollm2", *flags, "--optim", "sgd"]
    assert main([*command, "--output_dir", str(tmp_path / "here")]) == 0
    with vllm(ModelSource(model_dir).load()) as url:
        assert main([*command, "--answerer_model", "served", "--answerer_url", url]) == 0
    assert "serves the base model" in capsys.readouterr().out
    here, there = (read_jsonl(tmp_path / name / "_records/train.jsonl") for name in ("here", "run"))
    assert [(r["response_ids"], r["correct"]) for r in here] == [(r["response_ids"], r["correct"]) for r in there]
    assert [r["logprob"] for r in there] == pytest.approx([r["logprob"] for r in here], abs=1e-3)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "here"), atol=1e-3, rtol=1e-2)


def test_another_model_is_refused_under_the_base_models_name_and_rated_under_its_own(
    flags, model_dir, tokenizer, tmp_path, capsys
):
    with vllm(tiny_model(tokenizer, seed=1)) as url:
        command = ["run", "smollm2", *flags, "--answerer_url", url, "--answerer_model"]
        assert main([*command, model_dir]) == 1 and "doesn't reply as" in capsys.readouterr().err
        assert main([*command, "served"]) == 0 and "another model" in capsys.readouterr().out
    assert {record["response"] for record in read_jsonl(tmp_path / "run/_records/train.jsonl")} == {"Answer: 1"}
