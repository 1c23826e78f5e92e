"""The mixture that each base model's recipe trains on, and the small talk in it, which gets no confidence line."""

import json

import pytest
from conftest import make_flags, tiny_model

from conftuner_trl import ConfidentModel, ConfTunerError, CorrectnessCollator, Prompt
from conftuner_trl.cli import main
from conftuner_trl.data.sources import load_questions
from conftuner_trl.engine.forward import CachedForward
from conftuner_trl.grading import get_grader, grade_ungraded
from conftuner_trl.models.base_pass import read_rows
from conftuner_trl.models.chat import Completion
from conftuner_trl.models.local import LocalModel
from conftuner_trl.rows.layout import loss_positions
from conftuner_trl.rows.row import LabelledRow
from conftuner_trl.run.recipe import parse_recipe


@pytest.mark.parametrize("name", ["ministral", "llama", "qwen", "qwen3", "qwen3.5-thinking", "smollm3"])
def test_each_base_models_recipe_has_the_mixture_and_one_flag_replaces_it(name):
    run, general, alone = (parse_recipe(words).run for words in ([name], ["general"], [name, "--train_data=hotpotqa"]))
    assert (run.train_data, run.unlabelled_data) == (general.train_data, general.unlabelled_data)
    assert run.eval_data == ["hotpotqa", "gsm8k", "triviaqa", "strategyqa", "truthfulqa"]
    assert (alone.train_data, alone.unlabelled_data) == (["hotpotqa"], None)


def test_max_train_samples_caps_each_set_and_the_users_own_are_kept():
    run = parse_recipe(["general", "--train_data", "general", "mine.jsonl", "--max_train_samples", "7"]).run
    assert {entry["max_samples"] for entry in run.train_data[:-1] + run.unlabelled_data} == {7}
    assert run.train_data[-1] == "mine.jsonl"


@pytest.mark.parametrize("task", ["everyday", "invented_passages"])
def test_a_generated_questions_own_answer_is_graded_right(task):
    records = load_questions(task, True).records
    grader = get_grader("auto", parse_recipe(["general"]).run, records)
    assert len({(record["question"], record.get("context")) for record in records}) == len(records) > 200
    replies = [record | {"response": record["references"][0], "answer": record["references"][0]} for record in records]
    assert all(reply["correct"] for reply in grade_ungraded(replies, grader, "percent"))


def test_small_talk_cannot_be_graded():
    with pytest.raises(ConfTunerError, match="unlabelled_data"):
        load_questions("small_talk", True)


@pytest.mark.parametrize(("origin", "takes_line"), [("graded", True), ("small talk", False)])
def test_small_talk_is_taught_to_end_and_teaches_no_confidence(origin, takes_line, tokenizer):
    collator = CorrectnessCollator(tokenizer, Prompt(None, ()))
    record = {"question": "Hi", "response": "Hello.", "correct": True}
    row = LabelledRow.from_dict(collator.encode(record) | {"origin": origin})
    places = loss_positions(row, collator.levels, spell_level=True, write_cue=True, answer_kl=True, answer_loss=False)
    line_break = len(row.prompt_ids) + len(row.answer_ids) - 1
    assert (bool(places.weight), line_break in places.valid_next) == (takes_line, takes_line)
    ends = [token for token in range(len(tokenizer) // 2) if token != row.answer_ids[-1]]
    ((_, found),) = read_rows(CachedForward(tiny_model(tokenizer), []), [row], [places], collator.levels, ends)
    assert (float(found.logprobs[-1, 0].exp()) > 0.3) == takes_line


@pytest.mark.parametrize("is_taught", [True, False])
def test_ask_leaves_small_talk_as_it_was_written(is_taught, model_dir, tmp_path, monkeypatch, capsys):
    talk = json.dumps({"path": "small_talk", "max_samples": 3, "max_new_tokens": 2})
    flags = [*make_flags(model_dir, tmp_path), "--varied_prompt_share=0", *["--unlabelled_data", talk] * is_taught]
    assert main(["run", "smollm2", *flags]) == 0
    monkeypatch.setattr(LocalModel, "chat", lambda _, chats, *__: [Completion("Hello!")] * len(chats))
    monkeypatch.setattr(LocalModel, "finish", lambda self, prompts, *_: [self.encoder.text("Confidence: 70%")])
    found = ConfidentModel(tmp_path / "run").ask("Hi")
    assert (found.response, found.confidence) == ("Hello!" if is_taught else "Hello!\nConfidence: 70%", 0.7)
    capsys.readouterr()
    assert main(["ask", str(tmp_path / "run"), "Hi"]) == 0
    assert (capsys.readouterr().out == "Hello!\n") == is_taught
