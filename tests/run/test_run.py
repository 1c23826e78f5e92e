"""Whole runs, on a tiny model."""

import json
import shutil

import pytest
import torch
from conftest import TEMPLATES, metrics, read_jsonl, tiny_model, weights, write_jsonl
from huggingface_hub.errors import GatedRepoError
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from conftuner_trl import Prompt
from conftuner_trl.adapters import rater
from conftuner_trl.bundled import bundled
from conftuner_trl.cli import main
from conftuner_trl.data.tasks import TASKS
from conftuner_trl.engine.decoding import Continuation
from conftuner_trl.hub import confident_model as ask
from conftuner_trl.models import loading as models
from conftuner_trl.models import local
from conftuner_trl.prompting.encoding import ChatEncoder
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.recipe import parse_recipe
from conftuner_trl.run.saved_recipe import load_saved

RECIPES = bundled("recipes")


@pytest.fixture
def loaded(monkeypatch):
    """Every model whose weights get loaded."""
    found, load = [], models.ModelSource.load
    monkeypatch.setattr(models.ModelSource, "load", lambda *given: found.append(load(*given)) or found[-1])
    return found


@pytest.mark.parametrize(
    "name", [name for name in RECIPES if not name.startswith(("baselines/", "black_box", "rater", "verifier"))]
)
def test_every_recipe_trains_two_steps(name, flags, loaded, tmp_path, capsys):
    assert main(["run", name, *flags]) == 0
    quantized = any(type(module).__name__ == "Linear4bit" for module in loaded[0].modules())
    assert quantized != (name in ("quickstart", "smollm2", "qwen3.5", "gpt-oss") or name.startswith("paper/"))
    assert weights(tmp_path / "run").any()
    results, printed = metrics(tmp_path / "run")["test"], capsys.readouterr().out
    for method in ("base", "tuned", "constant", "logprob"):
        assert results[method]["n"] == 5 and f"| {method} " in printed
    assert "p_true" not in results
    assert printed.splitlines()[-2].startswith("test: Not fit to ship: there are too few")
    assert printed.splitlines()[-1] == "Next: give more questions as eval_data."
    assert results["constant"]["levels"] == 1 and results["constant"]["auroc"] == 0.5
    assert (results["base"]["cue_added_share"], results["tuned"]["cue_added_share"]) == (1, 0)


def test_replies_that_reach_the_token_limit_are_marked_and_counted(flags, tmp_path):
    assert main(["run", "smollm2", *flags]) == 0
    assert [record["hit_token_limit"] for record in read_jsonl(tmp_path / "run/_records/train.jsonl")] == [True] * 8
    assert metrics(tmp_path / "run")["test"]["base"]["hit_token_limit"] == 5


def test_p_true_is_measured_when_it_is_asked_for(flags, tmp_path, capsys):
    assert main(["run", "smollm2", *flags, "--p_true"]) == 0
    assert metrics(tmp_path / "run")["test"]["p_true"]["n"] == 5 and "| p_true " in capsys.readouterr().out


def test_a_reply_that_ends_itself_is_not_marked(model_dir, tokenizer):
    model = local.LocalModel(models.ModelSource(model_dir), ChatEncoder(tokenizer))
    replies = ([5] * 9, [5] * 8 + [tokenizer.eos_token_id], [5], (tokenizer.encode("<think>") + [5] * 9)[:9])
    model.generate = lambda *_, **__: [Continuation(0, tokens) for tokens in replies]
    found = [(completion.hit_token_limit, completion.failure) for completion in model.chat([], 9)]
    assert found == [(True, None), (False, None), (False, None), (False, "cut_off")]


def test_a_plain_file_is_asked_the_way_that_the_adapter_is_trained(flags, tmp_path):
    flags = [*flags, "--max_new_tokens", "null", "--train_data", f"gsm8k:{tmp_path}/train.jsonl"]
    (work,) = Experiment(parse_recipe(["smollm2", *flags])).eval_sets
    assert (work.prompt, work.first_limit, work.max_new_tokens) == (TASKS["gsm8k"].prompt, 320, 1024)


def test_a_thinking_model_with_linear_attention_is_trained_on_finished_thoughts(flags, tokenizer, tmp_path):
    layers = {"layer_types": ["linear_attention", "full_attention"] * 2, "linear_num_key_heads": 2}
    sizes = {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 32}
    tiny_model(tokenizer, "qwen3_5_text", hidden_size=64, **layers, **sizes).save_pretrained(tmp_path / "thinker")
    tokenizer.save_pretrained(tmp_path / "thinker")
    shutil.copy(TEMPLATES / "qwen3_5_think.jinja", tmp_path / "thinker/chat_template.jinja")
    log = [
        {"question": f"{i}?", "response": "<think>\nHm.\n</think>\n\n" * (i > 0) + "Answer: a", "correct": i % 2}
        for i in range(4)
    ]
    data = ["--train_data", write_jsonl(tmp_path / "log.jsonl", log), "--model_name_or_path", str(tmp_path / "thinker")]
    assert main(["run", "qwen3.5-thinking", *flags, *data, "--p_true", "false"]) == 0
    tuned = metrics(tmp_path / "run")["test"]["tuned"]
    encoder = ChatEncoder(AutoTokenizer.from_pretrained(tmp_path / "run"))
    assert encoder.decode(encoder.body("Answer: a")) == "<think>\n\n</think>\n\nAnswer: a\n"
    assert weights(tmp_path / "run").any() and (tuned["accuracy"], tuned["failures"]) == (None, {"cut_off": 5})


def test_tuned_is_what_plain_generate_writes(flags, model_dir, tokenizer, tmp_path):
    assert main(["run", "smollm2", *flags, "--learning_rate", "0.05", "--eval_strategy", "epoch"]) == 0
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_dir), tmp_path / "run")
    saved = json.loads((tmp_path / "run/conftuner.json").read_text())
    assert Prompt.from_dict(saved["prompt"]) == Prompt()
    for record in read_jsonl(tmp_path / "run/_records/test/tuned.jsonl"):
        messages = [*saved["opening_messages"], {"role": "user", "content": record["question"]}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(written, skip_special_tokens=True) == record["response"]


def test_preserving_mode_keeps_the_answers(flags, tmp_path):
    assert main(["run", "qwen", *flags, "--preserve_answers", "--learning_rate", "0.05"]) == 0
    base, tuned = (read_jsonl(tmp_path / f"run/_records/test/{name}.jsonl") for name in ("base", "tuned"))
    assert [r["answer"] for r in base] == [r["answer"] for r in tuned] and base != tuned


def test_a_graded_log_is_trained_on_as_it_is(flags, tmp_path):
    log = [{"question": f"Who is {i}?", "answer": "me", "correct": ["yes", "no", ""][i % 3]} for i in range(9)]
    assert main(["run", "smollm2", *flags, "--train_data", write_jsonl(tmp_path / "log.jsonl", log)]) == 0
    records = read_jsonl(tmp_path / "run/_records/train.jsonl")
    assert [(r["response"], r["correct"]) for r in records] == [("me", True), ("me", False), ("me", None)] * 3


def test_one_graded_log_without_accepted_answers_is_split_and_rated(flags, tmp_path):
    log = [{"question": f"Who is {i}?", "response": "me", "correct": i % 2, "confidence": "85%"} for i in range(10)]
    data = ["--train_data", write_jsonl(tmp_path / "log.jsonl", log), "--eval_data", "null"]
    assert main(["run", "smollm2", *flags, *data]) == 0
    base, tuned = (read_jsonl(tmp_path / f"run/_records/log/{name}.jsonl") for name in ("base", "tuned"))
    assert [record["confidence"] for record in base] == [0.85, 0.85] != [record["confidence"] for record in tuned]
    assert [(r["answer"], r["correct"]) for r in base] == [(r["answer"], r["correct"]) for r in tuned]
    assert "Verdict on tuned" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("options", [[], ["--preserve_answers", "--load_in_4bit"]])
def test_ask_repeats_the_evaluated_reply_and_abstains(flags, options, tmp_path, capsys, monkeypatch):
    assert main(["run", "smollm2", *flags, "--system_prompt", "Be brief.", *options]) == 0
    record = read_jsonl(tmp_path / f"run/_records/test/{'tuned' if options else 'tuned_cued'}.jsonl")[0]
    capsys.readouterr()
    assert main(["ask", str(tmp_path / "run"), record["question"], "--max_new_tokens", "4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["response"] == record["response"]
    stated = {"answer": "4", "confidence": 0.8, "response": "Answer: 4"}
    monkeypatch.setattr(rater, "state_confidence", lambda model, prompt, records, desc: [records[0] | stated])
    answers = [ask.ConfidentModel(tmp_path / "run", threshold, 4).ask("2 + 2?").answer for threshold in (0.8, 0.81)]
    assert answers == ["4", None]


def test_answers_are_reused_only_for_the_same_model_prompt_and_settings(flags, tmp_path, monkeypatch):
    asked, decode = [], local.decode
    monkeypatch.setattr(
        local,
        "decode",
        lambda m, prompts, *rest, **named: asked.append(len(prompts)) or decode(m, prompts, *rest, **named),
    )

    def answers_training_set(*changes):
        asked.clear()
        assert main(["run", "smollm2", *flags, "--overwrite_output_dir", "--varied_prompt_share", "0", *changes]) == 0
        return 6 in asked  # the trial has answered the other two

    assert answers_training_set()
    assert not answers_training_set("--learning_rate", "0.1")
    for change in (["--system_prompt", "Be brief."], ["--max_new_tokens", "3"], ["--load_in_4bit"]):
        assert answers_training_set(*change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--lerning_rate", "1"], "Did you mean 'learning_rate'"),
        (["--max_seq_length", "1"], "Did you mean 'max_length'"),
        (["--learning_rate", "fast"], "learning_rate"),
        (["--train_data", "missing.jsonl"], "no file missing.jsonl"),
        (["--train_data", "hotpot"], "The tasks are"),
        (["--train_data", "null"], "train_data is not set"),
        (["--eval_data", "TRAIN"], "in both the training and the evaluation data"),
        (["--model_name_or_path", "nobody/nothing"], "Could not load the model"),
        (["--lora_target_modules", "query"], "q_proj"),
        (["--resume_from_checkpoint", "nowhere"], "not a folder"),
        (["--grader", "judge"], "Set judge_model"),
        (["--black_box"], "Set answerer_model"),
        (["--env", "A=b"], "env must be a mapping"),
        (["--method", "lacy", "--varied_prompt_share", "0"], "Unknown method"),
        (["--grader", "mtach"], "Unknown grader"),
        (["--max_length", "50"], "Raise max_length"),
        (["--examples", '[{"question": "Why?"}]'], "Example 1"),
    ],
)
def test_mistakes_get_one_line_before_weights_load(flags, loaded, change, message, tmp_path, capsys):
    change = [word.replace("TRAIN", str(tmp_path / "train.jsonl")) for word in change]
    assert main(["run", "smollm2", *flags, *change]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not loaded and not (tmp_path / "run").exists()


def test_too_little_memory(flags, loaded, monkeypatch, capsys):
    monkeypatch.setattr(models.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 1000}))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 1000))
    assert main(["run", "smollm2", *flags]) == 1
    assert "Set load_in_4bit" in capsys.readouterr().err and not loaded


def test_a_gated_model(flags, monkeypatch, capsys):
    def refuse(*args, **kwargs):
        raise OSError("You are trying to access a gated repo.") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(models.AutoConfig, "from_pretrained", refuse)
    assert main(["run", "llama", *flags]) == 1 and "Accept its licence" in capsys.readouterr().err


def test_labels_that_are_all_alike_stop_the_run_with_examples(flags, tmp_path, capsys):
    assert main(["run", "smollm2", *flags, "--grader", "match"]) == 1
    assert "All 8 training answers are graded wrong" in (error := capsys.readouterr().err) and "What is 0 + 1?" in error


def test_the_rivals_are_fitted_on_replies_under_the_evaluations_prompt(flags, tmp_path):
    experiment = Experiment(parse_recipe(["smollm2", *flags]))
    usual = [{"correct": correct, "logprob": -1.0} for correct in (True, True, True, False)]
    varied = [{"correct": False, "logprob": -90.0, "row_opening": []}] * 4
    with_varied, without = (
        experiment.evaluator.untuned(experiment.eval_sets[0], t, False) for t in (usual + varied, usual)
    )
    assert with_varied["constant"][0]["confidence"] == 0.75
    assert [r["confidence"] for r in with_varied["logprob"]] == [r["confidence"] for r in without["logprob"]]


def test_a_system_prompt_is_sent_as_it_is_and_the_run_is_judged_bare_too(flags, tmp_path, capsys):
    assert main(["run", "smollm2", *flags, "--system_prompt", "You are Marlow."]) == 0
    printed, run, system = capsys.readouterr().out, tmp_path / "run", {"role": "system", "content": "You are Marlow."}
    assert "system: You are Marlow.\n    user: What is 0 + 1?\n" in printed
    assert json.loads((run / "conftuner.json").read_text())["opening_messages"] == [system]
    assert ask.ConfidentModel(run).prompt.opening() == [system]
    for scale, is_asked in (("percent", False), ("0-9", True)):
        (opening,) = Experiment(load_saved(str(run), ["--confidence_scale", scale], "job")).spec.prompt.opening()
        assert opening["content"].startswith("You are Marlow.") and (opening != system) == is_asked
    assert [record["row_opening"] for record in read_jsonl(run / "_records/bare.jsonl")] == [[]] * 5
    assert all(
        "Asked bare" in text for text in (printed, *((run / n).read_text() for n in ("README.md", "report.html")))
    )


def test_the_users_rows_and_their_targets_are_those_of_a_run_under_one_prompt(flags, tmp_path):
    for share in ("0", "1"):
        places = ["--output_dir", str(tmp_path / share), "--cache_dir", str(tmp_path / f"cache{share}")]
        assert main(["run", "smollm2", *flags, *places, "--varied_prompt_share", share]) == 0
    assert read_jsonl(tmp_path / "0/_records/train.jsonl") == read_jsonl(tmp_path / "1/_records/train.jsonl")
    alone, beside = (
        next(
            found
            for path in tmp_path.glob(f"cache{share}/studies/*/*.pt")
            if isinstance(found := torch.load(path), list)
        )
        for share in "01"
    )
    assert len(alone) == 8 < len(beside)
    torch.testing.assert_close(alone, beside[:8], atol=1e-3, rtol=1e-3)
