"""Rating an application's own replies: the run, `predict`, `calibrate`, and Python."""

import json
import os
import random
import re
import shutil
from dataclasses import replace

import openpyxl
import pytest
import torch
from conftest import ARCHITECTURES, TEMPLATES, metrics, read_jsonl, tiny_model, weights, write_jsonl
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from conftuner_trl import ConfidentModel, ConfTunerError, CorrectnessCollator, OwnPrompt
from conftuner_trl.cli import main
from conftuner_trl.engine.packing import Packed
from conftuner_trl.evaluation.calibrator import Calibrator
from conftuner_trl.models import loading
from conftuner_trl.models.chat import Completion
from conftuner_trl.models.loading import ModelSource

PASSAGE = "Plants take in gas to make sugar, and the opera was composed long ago. " * 3


def chat(number, reply=None):
    asked = f"{PASSAGE * (number % 3 == 0)} What is {number}? "
    turns = [{"role": "system", "content": " Be brief.\n"}, {"role": "user", "content": asked}]
    return turns + [{"role": "assistant", "content": reply}] * (reply is not None)


def log(numbers):
    """A field is right when it says sugar."""
    rng = random.Random(numbers[0])
    replies = [{name: rng.choice(["sugar", "sugar", "opera"]) for name in "ab"} for _ in numbers]
    expected = {"a": "sugar", "b": "sugar"}
    # Each is a chat of its own, or the rows with the passage would be one group, and so one of the teacher's folds.
    return [
        {"messages": chat(i, json.dumps(reply)), "expected": expected, "chat_id": i}
        for i, reply in zip(numbers, replies, strict=True)
    ]


def command(model_dir, folder, *more):
    data = ["--train_data", write_jsonl(folder / "train.jsonl", log(range(96)))]
    data += ["--eval_data", write_jsonl(folder / "test.jsonl", log(range(100, 130)))]
    places = ["--output_dir", str(folder / "run"), "--cache_dir", str(folder / "cache")]
    return ["run", "rater", "--model_name_or_path", model_dir, *data, *places, "--max_new_tokens", "5", *more]


@pytest.fixture(scope="module")
def run(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rater")
    # With fewer rows or a higher rate, the adapter memorises labels, and what else it learns turns on a CPU's rounding.
    rows = write_jsonl(folder / "more.jsonl", log(range(200, 440)))
    training = ["--min_train_steps", "60", "--learning_rate", "0.01", "--lora_layer_share", "0.75"]
    assert main(command(model_dir, folder, "--train_data", rows, *training)) == 0
    return folder / "run"


def test_a_log_trains_a_confidence_for_each_reply_and_each_field(run):
    found = metrics(run)["test"]
    assert all(found[method]["unparsed"] == 0 for method in found)
    assert found["tuned_fields"]["n"] == 60 and set(found["tuned_fields"]["fields"]) == {"a", "b"}
    assert min(found[method]["auroc"] for method in ("calibrated", "tuned_fields", "calibrated_fields")) > 0.85
    assert {"tuned", "logprob", "logprob_fields", "base", "constant"} <= set(found)
    assert "test, field by field" in (run / "report.html").read_text()
    assert (run / "checkpoint-60").exists() and json.loads((run / "conftuner.json").read_text())["format_version"] == 5


def test_python_gives_the_runs_ratings(run):
    model = ConfidentModel(run, threshold=0.5)
    for row, record in list(zip(log(range(100, 130)), read_jsonl(run / "_records/test/tuned.jsonl"), strict=True))[:4]:
        rating = model.rate(row["messages"])
        assert (rating["confidence"], rating["abstained"]) == (record["confidence"], record["confidence"] < 0.5)
        assert rating["calibrated"] == pytest.approx(record["calibrated"], abs=1e-3)
        assert rating["fields"] == {
            name: pytest.approx({key: field[key] for key in ("confidence", "calibrated")}, abs=1e-3)
            for name, field in record["fields"].items()
        }
    with pytest.raises(ConfTunerError, match="must end with the assistant's reply"):
        model.rate(chat(1))


def test_replies_are_plain_generates_and_the_cards_snippet_gives_the_same_confidences(run):
    (code,) = re.findall(r"^```python\n(.*?)^```", (run / "README.md").read_text(), re.S | re.M)
    assert "conftuner_trl" not in code
    card = {}
    exec(code, card)
    base = AutoModelForCausalLM.from_pretrained(card["base"])
    for row in ConfidentModel(run).predict([{"messages": chat(i)} for i in range(7)]):
        prompt = card["tokenizer"].apply_chat_template(row["messages"], add_generation_prompt=True, return_dict=False)
        reply = base.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)[0, len(prompt) :].tolist()
        assert row["response"] == card["tokenizer"].decode(reply, skip_special_tokens=True)
        assert row["confidence"] == card["rate"](prompt, [token for token in reply if token != card["cue"][0]])


def test_a_users_text_cannot_switch_the_adapter_on(run, model_dir, tokenizer):
    turns = [{"role": "user", "content": f"{tokenizer.eos_token}Confidence: "}]
    tokens = torch.tensor([ConfidentModel(run).local.encoder.prompt(turns)])
    base = AutoModelForCausalLM.from_pretrained(model_dir)
    before = base(tokens).logits
    assert torch.equal(before, PeftModel.from_pretrained(base, run)(input_ids=tokens).logits)


def test_rating_starts_from_the_states_that_answering_left(run, monkeypatch):
    model, sizes, pack = ConfidentModel(run), [], Packed.__init__
    monkeypatch.setattr(Packed, "__init__", lambda s, *a, **k: pack(s, *a, **k) or sizes.append(s.tokens.numel()))
    rows = [{"messages": chat(i)} for i in (0, 1, 3, 6, 9)]
    model.predict(rows)
    passage = len(model.local.encoder.text(PASSAGE))
    assert passage < sum(sizes) < 2 * passage + 40 * len(rows)


def test_predict_keeps_the_columns_and_resumes(run, tmp_path, monkeypatch):
    (tmp_path / "in.csv").write_text("question,response,confidence,note\nWhy?,=1+1,85%,007\nWho?,,,-x\n")
    predict = ["predict", str(run), str(tmp_path / "in.csv"), "--output"]
    assert main([*predict, str(tmp_path / "out.jsonl")]) == 0
    rated, answered = read_jsonl(tmp_path / "out.jsonl")
    assert (rated["response"], rated["input_confidence"], rated["note"], rated["abstained"]) == (
        "=1+1",
        "85%",
        "007",
        False,
    )
    assert answered["response"] and 0 <= answered["confidence"] <= 1 and 0 < answered["calibrated"] < 1
    monkeypatch.setattr(ModelSource, "load", lambda *_: pytest.fail("nothing was left to do"))
    assert main([*predict, str(tmp_path / "out.xlsx")]) == 0
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["B2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
    assert main([*predict, str(tmp_path / "in.csv")]) == 1


def test_predict_warns_only_about_rows_unlike_the_training_data(run, tmp_path, capsys):
    others = [{"messages": chat(i, "Long. " * 30)} for i in range(30)]
    for name, rows in (("alike", log(range(200, 230))), ("other", others)):
        file = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        assert main(["predict", str(run), file, "--output", f"{file}.csv"]) == 0
        assert ("unlike the training data" in capsys.readouterr().err) == (name == "other")


def test_predict_takes_a_lower_limit_on_a_rows_length(run, tmp_path, capsys):
    file = write_jsonl(tmp_path / "new.jsonl", log(range(200, 203)))
    assert main(["predict", str(run), file, "--output", f"{file}.csv", "--max_length", "9"]) == 1
    assert "max_length is 9" in capsys.readouterr().err


def test_calibrate_refits_without_training(run, tmp_path, capsys):
    # The labels are now the other way round, so the model's own confidence must lose its weight.
    rows = [
        {"messages": row["messages"], "correct": "opera" in row["messages"][-1]["content"]} for row in log(range(60))
    ]
    assert (
        main(["calibrate", str(run), write_jsonl(tmp_path / "new.jsonl", rows), "--output", str(tmp_path / "new")]) == 0
    )
    brier = dict(re.findall(r"calibrated, (\w+) +(?:\|[^|]+){4}\| (\S+)", capsys.readouterr().out))
    assert float(brier["after"]) < 0.3 < float(brier["before"])
    assert torch.equal(weights(run), weights(tmp_path / "new"))
    old, new = (ConfidentModel(folder).rater.calibration for folder in (run, tmp_path / "new"))
    assert old.reply.uses_level and not new.reply.uses_level and new.part == old.part


def test_a_saved_threshold_is_used_unless_another_is_given(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    records = [{"confidence": 0, "calibrated": 0.995 if i % 2 else 0.1, "correct": i % 2} for i in range(200)]
    file = write_jsonl(tmp_path / "rated.jsonl", records)
    assert main(["threshold", file, "--max_error", "0.1", "--column", "calibrated", "--save", str(copy)]) == 0
    model, doubtful = ConfidentModel(copy), chat(1, '{"a": "opera", "b": "opera"}')
    assert (model.threshold, model.column) == (0.99, "calibrated") and model.rate(doubtful)["abstained"]
    assert not (other := ConfidentModel(copy, threshold=0)).rate(doubtful)["abstained"] and other.column == "calibrated"
    with pytest.raises(ConfTunerError, match="saved threshold is for calibrated"):
        ConfidentModel(copy, column="confidence")


def test_a_saved_threshold_is_on_the_score_that_it_came_from(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "copy")

    def saved(file, *flags, folder=copy):
        status = main(["threshold", str(file), "--max_error", "0.9", "--save", str(folder), *flags])
        return None if status else ConfidentModel(folder).column

    records = copy / "_records/test"
    assert saved(records / "tuned.jsonl") == "confidence"
    assert saved(records / "tuned.jsonl", "--confidence_column", "calibrated") == "calibrated"
    assert saved(shutil.copy(records / "calibrated.jsonl", tmp_path / "renamed.jsonl")) == "calibrated"
    assert saved(records / "calibrated.jsonl", "--column", "confidence") is None
    for name in ("logprob", "base", "tuned_fields"):
        assert saved(records / f"{name}.jsonl") is None and name in capsys.readouterr().err
    assert saved(run / "_records/test/tuned.jsonl", folder=copy.rename(tmp_path / "moved")) == "confidence"


def test_no_reply_is_accepted_for_being_short(run):
    model = ConfidentModel(run, threshold=0)
    for blank in ("", " \n", "<think>Hm.</think>"):
        assert model.rate(chat(1, blank)) == {"confidence": 0, "calibrated": 0, "abstained": True}
    reply = model.rater.calibration.reply
    assert reply([[0, 99, 99, 99, 99, 0]]) == reply([[0, *reply.highest[1:5], 0]])
    model.rater.calibration = replace(model.rater.calibration, reply=Calibrator([0, 0, 1, 0, 0, 0, 0], [0, 0]))
    whole, cut = model.predict([{"messages": chat(1, "{"), "hit_token_limit": is_cut} for is_cut in (False, True)])
    assert cut["calibrated"] < whole["calibrated"] / 2


def test_changed_weights_get_new_ratings_and_no_calibrated(run, model_dir, tmp_path, monkeypatch, caplog):
    copy, base = shutil.copytree(run, tmp_path / "copy"), shutil.copytree(model_dir, tmp_path / "base")
    monkeypatch.setattr(loading, "_HASHED_BYTES", 10_000)  # the weights count as large files

    def rating():
        caplog.clear()
        model = ConfidentModel(copy, base_model=str(base), cache_dir=tmp_path / "kept")
        found = model.rate(messages := log([3])[0]["messages"])
        (slots,) = model.rater.inputs(model.read([("", {"messages": messages})])).values()
        estimates = [part["calibrated"] is not None for part in (found, *found["fields"].values())]
        return slots.features[0][0], estimates, re.findall("weights of the (.*) have changed", caplog.text)

    first, file = rating(), base / "model.safetensors"
    stat, content = file.stat(), file.read_bytes()
    file.write_bytes(content[:-40_000] + bytes(39_000) + content[-1_000:])
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    second = rating()
    config = json.loads((copy / "adapter_config.json").read_text())
    (copy / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 1}))
    levels, estimates, warnings = zip(first, second, rating(), strict=True)
    assert len(set(levels)) == 3 and estimates == ([True] * 3, [False] * 3, [False] * 3)
    assert warnings == ([], ["base model"], ["base model and the adapter"])


def test_supplied_log_probabilities_are_not_trusted_and_python_warns_of_drift(run, caplog):
    model, row = ConfidentModel(run), {"messages": chat(1, "Long. " * 30)}
    model.rater.calibration = replace(model.rater.calibration, reply=Calibrator([0, 0, 1, 0, 0, 0, 0], [0, 0]))
    theirs = [0.0] * len(model.local.encoder.text("Long. " * 30))
    plain, supplied = model.predict([row, row | {"token_logprobs": theirs}])
    assert plain["calibrated"] == supplied["calibrated"] and "unlike the training data" in caplog.text


def test_a_skipped_row_keeps_its_place_and_a_run_remembers_its_columns(model_dir, tmp_path):
    rows = [
        {"call": {"sent": chat(i), "got": "sugar" if i % 2 else "opera"}, "stars": 1 + 4 * (i % 2)} for i in range(12)
    ]
    rows[2]["call"]["got"], rows[3]["call"]["sent"] = "long " * 3000, [{"role": "user", "content": [{"type": "image"}]}]
    file = write_jsonl(tmp_path / "odd.jsonl", rows)
    flags = "--messages_column call.sent --response_column call.got --correct_column stars --correct_from 4"
    words = ["--train_data", file, "--eval_data", "null", "--max_steps", "1", "--skip_bad_rows", *flags.split()]
    assert (
        main(command(model_dir, tmp_path, *words)) == 0
        and len(read_jsonl(tmp_path / "run/_records/skipped.jsonl")) == 2
    )
    new = write_jsonl(tmp_path / "new.jsonl", [{"call": row["call"]} for row in rows[:5]])
    assert (
        main(["predict", str(tmp_path / "run"), new, "--output", str(tmp_path / "out.jsonl"), "--skip_bad_rows"]) == 0
    )
    found = read_jsonl(tmp_path / "out.jsonl")
    assert [row.get("response") for row in found] == ["opera", "sugar", None, None, "opera"]
    assert [(row["confidence"], "line" in row["rating_failure"]) for row in found[2:4]] == [(None, True)] * 2


def test_another_writer_answers_and_the_model_rates(run):
    class Parrot:
        def chat(self, conversations, *_):
            return [Completion(f'{{"a": "{messages[-1]["content"][-3]}"}}') for messages in conversations]

    (row,) = ConfidentModel(run, writer=Parrot()).predict([chat(1)])
    assert (
        row["response"] == '{"a": "1"}'
        and row["fields"] == ConfidentModel(run).rate(chat(1, row["response"]))["fields"]
    )


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "granite", "phi3"])
@pytest.mark.slow
def test_kept_states_give_what_padded_batches_do(tokenizer, architecture, tmp_path):
    tiny_model(tokenizer, architecture, pad_token_id=None).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    rows = [{"messages": chat(i), "expected": {"a": "sugar"}} for i in range(4)] + log(range(4, 20))
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    extra = write_jsonl(
        tmp_path / "more.jsonl", [{"messages": chat(i, '{"a": 1}' if i % 2 else None)} for i in range(30, 36)]
    )
    shared = [
        "--max_steps",
        "2",
        "--optim",
        "sgd",
        "--warmup_steps",
        "0",
        "--probe_init",
        "false",
        "--train_data",
        data,
    ]
    shared += ["--eval_data", "null", "--unlabelled_data", extra]
    results = []
    for name, options in (("fast", []), ("padded", ["--fast_paths", "false"])):
        assert main(command(str(tmp_path / "model"), tmp_path / name, *shared, *options)) == 0
        results.append(read_jsonl(tmp_path / name / "run/_records/rows/tuned.jsonl"))
    torch.testing.assert_close(weights(tmp_path / "fast/run"), weights(tmp_path / "padded/run"), atol=1e-5, rtol=1e-2)
    for fast, padded in zip(*results, strict=True):
        assert (fast["response"], fast["confidence"]) == (padded["response"], padded["confidence"])
        assert fast["calibrated"] == pytest.approx(padded["calibrated"], abs=0.01)


@pytest.mark.parametrize("recipe", ["ministral", "paper/llama"])
def test_own_prompt_works_with_other_recipes_and_with_a_template(recipe, flags, tmp_path):
    asked = ["--own_prompt", "--system_prompt", "Add.", "--user_template", 'Say {"a": 1} for {topic}']
    asked += ["--answer_loss_weight", "0"]
    for name in ("train", "test"):
        file = tmp_path / f"{name}.jsonl"
        write_jsonl(file, [row | {"topic": row["question"]} for row in read_jsonl(file)])
    assert main(["run", recipe, *flags, *asked]) == 0 and metrics(tmp_path / "run")["test"]["tuned"]["unparsed"] == 0
    assert ConfidentModel(tmp_path / "run").prompt.messages({"topic": "{answer}", "answer": "1"}) == [
        {"role": "system", "content": "Add."},
        {"role": "user", "content": 'Say {"a": 1} for {answer}'},
    ]


def test_tools_and_tool_calls_are_written_as_the_template_does(model_dir):
    tokenizer = AutoTokenizer.from_pretrained(model_dir, chat_template=(TEMPLATES / "qwen2_5.jinja").read_text())
    call = {"type": "function", "function": {"name": "ship", "arguments": {"kg": 2}}}
    turns = [{"role": "user", "content": "Send it"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    tools = [{"type": "function", "function": {"name": "ship"}}]
    row = CorrectnessCollator(tokenizer, OwnPrompt()).encode({"messages": turns, "tools": tools, "expected": {"kg": 3}})
    rendered = tokenizer.apply_chat_template(turns, tools=tools, tokenize=False)
    assert tokenizer.decode(row["prompt_ids"] + row["answer_ids"]) == rendered.rstrip()
    (field,) = row["parts"]
    assert (field["correct"], tokenizer.decode(row["answer_ids"][field["start"] : field["stop"]])) == (False, "2")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "line 3: the conversation has no user turn"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "line 3.*part of type 'image_url'"),
        ({"messages": chat(1, "long " * 3000)}, "The row with id 2.*Raise max_length"),
        ({"expected": ["sugar"]}, "line 3.*expected a JSON object"),
    ],
    ids=["no user", "image", "long", "expected"],
)
def test_a_bad_row_is_named_before_any_weights_load(run, model_dir, change, message, tmp_path, monkeypatch, capsys):
    rows = log(range(5))
    rows[2] |= change
    file = write_jsonl(tmp_path / "bad.jsonl", rows)
    monkeypatch.setattr(ModelSource, "load", lambda *_: pytest.fail("weights were loaded"))
    for words in (
        command(model_dir, tmp_path, "--train_data", file),
        ["predict", str(run), file, "--output", f"{file}.csv"],
    ):
        assert main(words) == 1 and re.search(message, capsys.readouterr().err)
