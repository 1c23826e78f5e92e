"""An upstream that follows vLLM's protocol. It is a stand-in: vLLM itself has not been run."""

import json
import re

import openai
import pytest
import torch
from families import tiny_family
from peft import PeftModel
from running import ask, chat, running, train
from safetensors.torch import load_file
from servers import serving
from transformers import AutoModelForCausalLM, AutoTokenizer

from conftuner_trl import ConfidentModel, ConfTunerError
from conftuner_trl.cli import main
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.traffic.serving.served import ServedModel


class Vllm:
    """Like vLLM, it lets an adapter act on every token."""

    def __init__(self, model_dir, run, engine="vllm"):
        self.engine = engine
        self.tokenizer, self.requests, self.fault = AutoTokenizer.from_pretrained(run), [], None
        self.model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_dir), run)
        self.base = AutoModelForCausalLM.from_pretrained(model_dir)

    def next_logprobs(self, name, tokens):
        activated = self.model.peft_config["default"].alora_invocation_tokens
        options = {"alora_offsets": [len(tokens)]} if activated and name == "tuned" else {}
        model = self.model if name == "tuned" else self.base
        return model(input_ids=torch.tensor([tokens]), **options).logits[0, -1].log_softmax(-1)

    def __call__(self, method, path, headers, body):
        if path == "/v1/models":
            return 200, {
                "data": [{"id": "base", "parent": None}, {"id": "tuned", "parent": "base", "owned_by": self.engine}]
            }
        self.requests.append((request := json.loads(body), str(headers)))
        if self.fault:
            return self.fault
        if path == "/v1/completions":
            prompts = request["prompt"] if isinstance(request["prompt"][0], list) else [request["prompt"]]
            found = (self.next_logprobs(request["model"], prompt) for prompt in prompts)
            tops = ({f"token_id:{token}": row[token].item() for token in request["logprob_token_ids"]} for row in found)
            return 200, {
                "choices": [{"index": i, "logprobs": {"top_logprobs": [top]}} for i, top in enumerate(tops)][::-1]
            }
        if len(request.get("stop", ())) > 4:
            return 400, {"error": {"message": "At most four stop strings."}}
        prompt = self.tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, return_dict=False)
        reply = self.tokenizer.encode("Answer: a\nConfidence:")  # the stop text is cut from the reply, but is counted
        entries = [
            {"logprob": self.next_logprobs(request["model"], prompt + reply[:i])[token].item()}
            for i, token in enumerate(reply)
        ]
        choice = {"index": 0, "message": {"content": "Answer: a"}, "logprobs": {"content": entries}}
        return 200, {
            "choices": [choice | {"finish_reason": "stop", "stop_reason": "\nConfidence:"}],
            "usage": {"prompt_tokens": len(prompt)},
        }


def test_a_plain_adapter_is_served_and_failures_stay_with_their_request(model_dir, tmp_path, monkeypatch):
    run = train("smollm2", model_dir, tmp_path, steps=2)
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-openai")
    with serving(vllm := Vllm(model_dir, run)) as url:
        model = ConfidentModel(run, upstream=f"{url}/v1")
        model.check_upstream(tolerance=0.01)
        with running(model, api_key="meant-for-us") as client:
            for vllm.fault, status in [((400, {"error": {"message": "No."}}), 400), ((500, {}), 502), ((200, {}), 502)]:
                with pytest.raises(openai.APIStatusError) as raised:
                    ask(client, chat(1))
                assert raised.value.status_code == status
            vllm.fault, vllm.requests = None, []
            (choice,) = ask(client, chat(1), stop=list("wxyz"), extra_body={"min_p": 0.1}).choices
        with pytest.raises(ConfTunerError, match="has none"):
            ConfidentModel(run, upstream=url, upstream_model="base")
    embedded = ConfidentModel(run)
    embedded.rater.states_level = True
    assert choice.rating == pytest.approx(embedded.rate(chat(1, "Answer: a")), abs=0.01)
    assert (vllm.requests[0][0]["min_p"], vllm.requests[0][0]["model"]) == (0.1, "tuned")
    assert "meant-for" not in str(vllm.requests)


def test_an_engine_that_ignores_activation_is_refused(model_dir, tmp_path, capsys):
    run = train("rater", model_dir, tmp_path)
    with serving(Vllm(model_dir, run)) as url:
        assert main(["serve", str(run), "--upstream", url]) == 1
    assert "applies it to every token" in capsys.readouterr().err
    assert main(["export", str(run), "--engine", "vllm", "--output", str(tmp_path / "out")]) == 1


@pytest.mark.slow
def test_an_exported_adapter_has_the_checkpoints_names_and_its_rank_in_the_command(tokenizer, tmp_path, capsys):
    tiny_family("qwen3_5", tokenizer).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    run = train("smollm2", tmp_path / "base", tmp_path, "--lora_r", 20, "--lora_target_modules", "all-linear", steps=1)
    assert main(["export", str(run), "--engine", "vllm", "--output", str(tmp_path / "out")]) == 0
    assert re.search("--generation-config vllm --tokenizer-mode hf .*--max-lora-rank 32", capsys.readouterr().out)
    names = load_file(tmp_path / "out/adapter_model.safetensors")
    assert all(name.startswith("base_model.model.model.language_model.layers.") for name in names)


@pytest.mark.parametrize(
    ("message", "spelled", "text", "has_logprobs"),
    [
        ({"content": "Rome"}, "Rome", "Rome", True),
        ({"content": "Rome", "reasoning_content": "Hm."}, "Hm.Rome", "<think>\nHm.\n</think>\n\nRome", False),
        ({"content": "Roma é"}, "Roma ", "Roma é", False),
        ({"tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}, "", '{"name": "f", "arguments": {}}', False),
    ],
    ids=["whole", "thought without tags", "lost token", "tool call"],
)
def test_an_engines_tokens_count_only_if_they_spell_its_reply(tokenizer, message, spelled, text, has_logprobs):
    with serving(lambda *_: (200, {"data": [{"id": "m"}]})) as url:
        served = ServedModel(url, ChatEncoder(tokenizer), [])
    entries = [{"id": token, "logprob": -1.0} for token in tokenizer.encode(spelled)]
    found = served.completion({"message": message, "logprobs": {"content": entries}})
    assert (found.text, bool(found.logprobs), bool(found.tool_calls)) == (text, has_logprobs, "tool_calls" in message)
