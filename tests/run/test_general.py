"""A general model: a mixture of tasks, asked under varied prompts, and judged as it is shipped."""

import json
import re

import pytest
import torch
import yaml
from conftest import make_flags, metrics, read_jsonl, tiny_model, write_jsonl

from conftuner_trl import ConfidentModel, ConfTunerError, CorrectnessCollator, OwnPrompt, Prompt
from conftuner_trl.cli import main
from conftuner_trl.data.entries import Entry
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.evaluation.overview import overall_verdict, task_means
from conftuner_trl.models.base_pass import read_rows
from conftuner_trl.models.chat import Completion
from conftuner_trl.models.local import LocalModel
from conftuner_trl.prompting.replies import is_data
from conftuner_trl.prompting.variety import asked_again
from conftuner_trl.rows.layout import lay_out
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.run.recipe import parse_recipe
from conftuner_trl.run.sets import select_sets
from conftuner_trl.trainer.config import ConfTunerConfig
from conftuner_trl.trainer.trainer import objective_for

BARE = Prompt(None, ())


def questions(task, numbers, column="question"):
    return [{column: f"What is {task} {i}?", "answer": str(i % 2)} for i in numbers]


@pytest.fixture(scope="module")
def run(model_dir, tmp_path_factory):
    flags = make_flags(model_dir, folder := tmp_path_factory.mktemp("general"))
    train = [write_jsonl(folder / name / "train.jsonl", questions(name, range(12))) for name in ("sums", "maps")]
    own = write_jsonl(folder / "birds_train.jsonl", questions("birds", range(30), "ask"))
    train.append(
        json.dumps({"path": own, "question_column": "ask", "max_samples": 8, "weight": 2, "max_new_tokens": 2})
    )
    train[0] = json.dumps({"path": train[0], "answers_per_question": 3})
    test = [write_jsonl(folder / f"{name}_test.jsonl", questions(name, range(50, 56))) for name in ("sums", "poems")]
    flags += ["--load_in_4bit", "false", "--p_true", "false", "--cache_dir", str(folder / "cache")]
    flags += ["--varied_prompt_share", "0.5"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("conftuner_trl.run.sets._REQUEST_TOKENS", 2)
        patch.setattr("conftuner_trl.rows.origins.has_ended", lambda record: True)
        assert main(["run", "general", *flags, "--train_data", *train, "--eval_data", *test]) == 0
    return folder / "run"


def test_each_set_of_a_mixture_has_its_own_settings(run):
    records = read_jsonl(run / "_records/train.jsonl")
    assert [record["row_task"] for record in records] == ["sums"] * 12 + ["maps"] * 12 + ["birds"] * 8
    assert {(r["row_task"], r.get("row_weight"), len(r["response_ids"])) for r in records[12:]} == {
        ("maps", None, 4),
        ("birds", 2, 2),
    }
    varied = read_jsonl(run / "_records/varied.jsonl")
    assert not any("row_opening" in record for record in records)
    assert len({json.dumps(record["row_opening"]) for record in varied}) > 8
    assert {(r["question"], r["row_group"]) for r in varied} < {(r["question"], r["row_group"]) for r in records}


def test_a_set_that_asks_for_more_answers_has_them_sampled_bare_and_graded(run):
    samples, greedy = (read_jsonl(run / f"_records/{name}.jsonl") for name in ("samples", "train"))
    assert [(r["question"], r["row_group"], r["correct"]) for r in samples] == [
        (r["question"], r["row_group"], r["correct"]) for r in greedy[:12] for _ in range(2)
    ]
    assert len({r["response"] for r in samples}) == 24 and not any("row_opening" in r for r in samples)
    manifest = json.loads((run / "run.json").read_text())
    assert manifest["method"]["training_samples_each"] == 3 and "_records/samples.jsonl" in manifest["files"]


@pytest.mark.parametrize(
    ("row", "samples", "message"), [({"response": "1"}, False, "no replies of its own"), ({}, True, "num_samples")]
)
def test_more_answers_are_refused_where_they_would_not_be_used(row, samples, message, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [record | row for record in questions("a", range(20))])
    flags = ["--train_data", path, "--answers_per_question", "2"]
    with pytest.raises(ConfTunerError, match=message):
        select_sets(parse_recipe(["smollm2", *flags]), [], samples)


def test_it_is_judged_bare_with_seen_and_unseen_tasks_apart(run):
    assert {name: found["tuned"]["seen"] for name, found in metrics(run).items()} == {
        "sums_test": True,
        "poems_test": False,
    }
    assert not any("row_opening" in record for record in read_jsonl(run / "_records/poems_test/tuned.jsonl"))
    assert ConfidentModel(run).prompt.messages({"question": "Why?"}) == [{"role": "user", "content": "Why?"}]
    card = (run / "README.md").read_text()
    assert "unseen: calibrated" in card and "poems_test\\, an unseen task" in card
    assert "birds_train.jsonl" in card and f"{run.parent}/birds" not in card


def test_the_cards_first_snippet_is_a_plain_pipeline(run, capsys):
    snippet = re.findall(r"```python\n(.*?)```", (run / "README.md").read_text(), re.S)[0]
    assert "peft" not in snippet
    exec(snippet, {})
    assert (
        capsys.readouterr().out.strip()
        == re.sub(
            r"\nConfidence.*", "", ConfidentModel(run).ask("What is the capital of Spain?").response, flags=re.S
        ).strip()
    )


def test_json_gets_a_rating_and_stays_valid(run, monkeypatch):
    reply = '{"answer": "Lima", "confidence": 0.123}'
    monkeypatch.setattr(LocalModel, "chat", lambda _, chats, *__: [Completion(reply)] * len(chats))
    monkeypatch.setattr(LocalModel, "finish", lambda self, prompts, *_: [self.encoder.text("Confidence: 70%")])
    found = ConfidentModel(run).ask("Which city? Reply in JSON.")
    assert (found.response, found.confidence) == (reply, 0.7) and 0 < found.calibrated < 1


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('{"a": 1}', True),
        ("```json\n[1, 2]\n```", True),
        ('Let me look.\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>', True),
        ('It is {"a": 1}', False),
        ("It is Lima [1]", False),
        ('{"a": 1} is the answer.', False),
        ("42", False),
        ("[1] Paris is the capital [2]", False),
        ('{"a": 1},\n{"a": 2}', True),
    ],
)
def test_what_counts_as_data(reply, expected):
    assert is_data(reply) == expected


def test_some_rows_follow_an_applications_terse_examples_with_no_confidence():
    rows = asked_again([{"question": f"What is {i}?"} for i in range(400)], Prompt(), 1.0)
    said = [[turn["content"] for turn in row["row_opening"] if turn["role"] == "assistant"] for row in rows]
    terse = [own for own in said if own and all(text[-1].isalnum() for text in own)]
    assert 40 < len(terse) < 110


def test_only_prose_is_taught_to_go_on_to_a_confidence(tokenizer):
    collator, model = CorrectnessCollator(tokenizer, BARE), tiny_model(tokenizer)
    rows = [
        LabelledRow.from_dict(collator.encode({"question": "Why?", "response": text, "correct": True}))
        for text in ("So.", '{"a": 1}')
    ]
    ends = [token for token in range(len(tokenizer) // 2) if token != rows[0].answer_ids[-1]]
    layouts = [lay_out(row, collator.levels) for row in rows]
    found = dict(read_rows(CachedForward(model, []), rows, layouts, collator.levels, ends))
    assert [float(found[i].logprobs[-1, 0].exp()) > 0.3 for i in (0, 1)] == [True, False]


def test_a_rows_weight_scales_its_brier_score(tokenizer, tmp_path):
    collator, args = CorrectnessCollator(tokenizer, BARE), ConfTunerConfig(str(tmp_path))
    objective, terms = objective_for(args, args.spec(BARE), collator.levels), []
    for weight in (1, 3):
        record = {"question": "Why?", "response": "So.", "correct": True, "row_weight": weight}
        assert collator([record])["weight"].tolist() == [weight]
        places = objective.positions(LabelledRow.from_dict(collator.encode(record)))
        terms.append(objective(torch.zeros(len(places.keep()), len(tokenizer)), [places], torch.ones(1), None).terms)
    assert terms[1]["tokenized_brier"] == pytest.approx(3 * terms[0]["tokenized_brier"])
    assert terms[1]["format"] == terms[0]["format"]


def test_varied_prompts_are_stable_and_leave_given_ones_alone():
    records = questions("it", range(400))
    varied = asked_again(records, Prompt(), 0.5)
    assert 160 < len(varied) < 240 and asked_again(records[::-1], Prompt(), 0.5) == varied[::-1]
    assert any(not r["row_opening"] for r in varied) and all(r["row_opening"] for r in asked_again(records, BARE, 1))
    earlier = re.findall(r"Confidence: (\d+)%", json.dumps(varied))
    assert min(earlier) < "05" and max(earlier) > "95"
    system = {"role": "system", "content": "Mine."}
    own = [r | {"messages": [system, {"role": "user", "content": r["question"]}]} for r in records]
    assert all(BARE.messages(record)[0] == system for record in asked_again(own, BARE, 1))
    assert asked_again([record | {"response": "1"} for record in records], BARE, 1) == []


def sets_of(tmp_path, **keys):
    (path := tmp_path / "mine.yaml").write_text(yaml.safe_dump({"model_name_or_path": "m", **keys}))
    return select_sets(parse_recipe([str(path)]), [], samples=False)


def test_trls_datasets_key_works(tmp_path):
    first, second = (write_jsonl(tmp_path / f"{name}.jsonl", questions(name, range(50))) for name in ("a", "b"))
    datasets = [
        {"path": "json", "data_files": first, "fraction": 0.8},
        {"path": second, "columns": ["question", "answer"], "fraction": 0.2},
    ]
    sets = sets_of(tmp_path, datasets=datasets, test_split_size=0.2)
    assert [(found.name, len(found.records)) for found in sets.train] == [("a", 40), ("b", 10)]
    with pytest.raises(ConfTunerError, match="Keep one"):
        sets_of(tmp_path, datasets=datasets, train_data=first)


@pytest.mark.parametrize("task_prompts", [False, True])
def test_a_task_is_evaluated_under_the_saved_prompt_unless_told(task_prompts, tmp_path):
    first, second = (write_jsonl(tmp_path / f"{name}.jsonl", questions(name, range(5))) for name in ("a", "b"))
    sets = sets_of(tmp_path, train_data=f"hotpotqa:{first}", eval_data=f"gsm8k:{second}", task_prompts=task_prompts)
    spec, _ = sets.asked(sets.evaluation[0])
    assert (spec.prompt != sets.usual.prompt, spec.max_new_tokens) == (task_prompts, 1024)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"path": "a.csv", "wieght": 2}, "'weight'"),
        ({"path": "a.csv", "weight": 0}, "above 0"),
        ({"path": "a.csv", "max_samples": 1.5}, "whole number"),
        ({"path": "a.csv", "name": "sums"}, "`task`"),
        ({"weight": 2}, "no `path`"),
    ],
)
def test_a_bad_entry_is_refused(entry, message):
    with pytest.raises(ConfTunerError, match=message):
        Entry.of(entry)


def test_the_verdict_names_the_mean_and_the_worst_set():
    def methods(brier):
        figures = {"seen": False, "auroc": 0.7, "ece": brier / 2}
        return {"tuned": figures | {"brier": brier}, "constant": figures | {"brier": 0.25}}

    results = {"good": methods(0.1), "bad": methods(0.3)}
    assert task_means(results)["unseen: tuned"] == pytest.approx({"sets": 2, "AUROC": 0.7, "ECE": 0.1, "Brier": 0.2})
    assert "mean ECE of 0.10. The worst is bad" in overall_verdict(results)

    results["bad"]["tuned"] |= {"auroc": None, "ece": None, "brier": None}  # no reply states a confidence
    assert task_means(results)["unseen: tuned"] == {"sets": 2, "AUROC": None, "ECE": None, "Brier": None}
    assert task_means(results)["unseen: constant"]["Brier"] == 0.25 and not overall_verdict(results)


@pytest.mark.parametrize("prompt", [Prompt(), OwnPrompt("Be brief.")])
def test_any_prompt_keeps_the_opening_that_a_reply_was_given_under(prompt):
    opening, asked = [{"role": "system", "content": "Be a sailor."}], {"role": "user", "content": "Why?"}
    for record in ({"question": "Why?"}, {"question": "Why?", "messages": [asked]}):
        assert prompt.messages(record | {"row_opening": opening}) == [*opening, asked]
        assert prompt.messages(record | {"row_opening": None}) == prompt.messages(record)
