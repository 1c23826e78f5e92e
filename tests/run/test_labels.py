"""What is trained on is labelled rightly, asked as it should be, and all of the user's."""

import copy
import json

import pytest
from conftest import metrics, read_jsonl, tiny_model, write_jsonl
from datasets import Dataset
from peft import LoraConfig

from conftuner_trl import (
    ConfTunerConfig,
    ConfTunerError,
    ConfTunerTrainer,
    CorrectnessCollator,
    Prompt,
    answer_and_grade,
)
from conftuner_trl.cli import main
from conftuner_trl.data.selection import DataConfig, select_for_training, select_unlabelled
from conftuner_trl.grading import get_grader, grade
from conftuner_trl.models.answering import answer
from conftuner_trl.models.chat import Completion, Sampling
from conftuner_trl.models.local import LocalModel
from conftuner_trl.run.experiment import Experiment
from conftuner_trl.run.recipe import parse_recipe


class Wordy:
    """Thinks for as many words as the question says, and a token is a word."""

    def __init__(self):
        self.calls = []

    def chat(self, conversations, limit, desc=None, sampling=None):
        self.calls.append((len(conversations), limit))
        counts = [
            int(turns[-1]["content"]) for turns in conversations for _ in range(sampling.count if sampling else 1)
        ]
        replies = [[*(f"w{i}" for i in range(count)), "\nAnswer:", "7"] for count in counts]
        return [Completion(" ".join(words[:limit]), hit_token_limit=len(words) > limit) for words in replies]


@pytest.mark.parametrize("count", [1, 2])
def test_a_cut_reply_is_written_to_its_end_or_left_ungraded(cut_replies_are_ungraded, count):
    writer, questions = Wordy(), [{"question": str(words), "references": ["7"]} for words in (3, 100, 900)]
    replies = answer(writer, Prompt(), questions, 512, sampling=Sampling(count, 1.0), first_limit=64)
    assert writer.calls == [(3, 64), (2, 512)]
    assert [record["correct"] for record in grade(replies, get_grader("auto"))][::count] == [True, True, None]


def test_a_reply_that_goes_in_circles_is_wrong_and_a_given_label_stands(cut_replies_are_ungraded):
    cut = {"question": "?", "references": ["7"], "hit_token_limit": True}
    records = [cut | {"response": "Let me see. " * 30}, cut | {"response": "Let me", "correct": True}]
    assert [record["correct"] for record in grade(records, get_grader("auto"))] == [False, True]


def test_a_run_with_many_cut_replies_stops_or_counts_them(
    cut_replies_are_ungraded, model_dir, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(LocalModel, "chat", lambda _, *arguments: Wordy().chat(*arguments[:4]))
    data = write_jsonl(tmp_path / "a.jsonl", [{"question": str(i), "answer": str(7 + i % 2)} for i in range(30)])
    flags = ["--model_name_or_path", model_dir, "--train_data", data, "--output_dir", str(tmp_path / "run")]
    command = ["run", "smollm2", *flags, "--max_new_tokens", "16", "--max_steps", "1", "--p_true", "false"]
    assert main(command) == 1 and "were cut short" in capsys.readouterr().err
    assert main([*command, "--max_failed_share", "0.9"]) == 0
    assert "cut short by max_new_tokens" in capsys.readouterr().out
    records = read_jsonl(tmp_path / "run/_records/train.jsonl")
    assert all((record["correct"] is None) == (int(record["question"]) > 14) for record in records)
    assert (found := metrics(tmp_path / "run")["a"]["tuned"])["ungraded"] == found["hit_token_limit"] > 0


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("One might think the answer is yes. But ice floats.\nSo the answer is no.", "no", "yes"),
        ("Yes. Wait, that is not so: the answer is no.", "no", "yes"),
        ("No, although many people think the answer is yes.", "no", "yes"),
        ("Answer: yes\nOn second thought, the answer is no.", "no", "yes"),
        ("I think the answer is yes.", "yes", "no"),
        ("The answer is Sydney. No, the final answer is Canberra.", "Canberra", "Sydney"),
        ("You might say the answer is Sydney, but it is Canberra.", "Canberra", "Sydney"),
        ("Paris. The answer is the capital of France.", "Paris", "Lyon"),
        ("It is Paris. The answer is based on my atlas.", "Paris", "Lyon"),
        ("The answer is St. Petersburg.", "St. Petersburg", "Moscow"),
        ("Answer: Paris\nThe answer is the capital of France.", "Paris", "France"),
        ("The answer is 18. She sold 9 eggs.", "18", "9"),
        ("The answer is 5. Wait, 3 + 4 = 7.", "7", "5"),
        ("Answer: 5. Actually, the answer is 7.", "7", "5"),
        ("The answer is B. A careless reader would say the answer is C.", "B", "C"),
        ("A. Hmm, no. The answer is (B).", "B", "A"),
    ],
)
def test_the_final_answer_counts(reply, right, wrong):
    records = [{"question": "?", "response": reply, "references": [reference]} for reference in (right, wrong)]
    assert [record["correct"] for record in grade(records, get_grader("auto"))] == [True, False]


def test_the_final_class_counts():
    reply = "At first glance the answer is billing. But it is about a parcel, so the answer is delivery."
    records = [{"question": "?", "response": reply, "references": [name]} for name in ("delivery", "billing")]
    assert [record["correct"] for record in grade(records, get_grader("label"))] == [True, False]


def test_without_a_judge_truthfulqa_is_asked_in_two_choices(flags, tmp_path, capsys):
    lines = [f"Why {i}?,Truth {i},Truth {i}; Fact,Myth {i}; Tale" for i in range(12)]
    (tmp_path / "t.csv").write_text("\n".join(["Question,Best Answer,Correct Answers,Incorrect Answers", *lines]))
    del flags[flags.index("--grader") : flags.index("--grader") + 2]
    flags += ["--eval_data", f"truthfulqa:{tmp_path}/t.csv"]
    (split,) = Experiment(parse_recipe(["smollm2", *flags])).eval_sets
    for i, record in enumerate(split.records):
        assert set(record["choices"].values()) == {f"Truth {i}", f"Myth {i}"}
        assert record["choices"][record["references"][0]] == f"Truth {i}"
    assert {record["references"][0] for record in split.records} == {"A", "B"}
    judge = ["--judge_model", "j", "--judge_url", "http://127.0.0.1:1/v1"]
    assert "choices" not in Experiment(parse_recipe(["smollm2", *flags, *judge])).eval_sets[0].records[0]

    log = [{"question": f"{i}?", "response": f"Answer: {i}", "correct": i % 2} for i in range(8)]
    assert main(["run", "smollm2", *flags, "--train_data", write_jsonl(tmp_path / "log.jsonl", log)]) == 0
    shown = [capsys.readouterr().out, *((tmp_path / "run" / name).read_text() for name in ("README.md", "report.html"))]
    assert all("in its two-choice form" in text for text in shown)
    assert metrics(tmp_path / "run")["t"]["tuned"]["asked_as"] == "two-choice"


def test_the_template_decides_which_token_ends_a_reply(tokenizer, tmp_path):
    other = copy.deepcopy(tokenizer)
    other.add_special_tokens({"eos_token": "<|endoftext|>"})
    other.save_pretrained(tmp_path)
    tiny_model(other).save_pretrained(tmp_path)
    assert {path[-1] for path in CorrectnessCollator(other).levels.paths} == {tokenizer.eos_token_id}
    model = ["--model_name_or_path", str(tmp_path)]
    assert parse_recipe(["smollm2", *model]).tokenizer().eos_token == "<|im_end|>"
    assert parse_recipe(["smollm2", *model, "--eos_token", "<|endoftext|>"]).tokenizer().eos_token == "<|endoftext|>"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--train_data mine.csv", (None, None, 0)),
        ("--train_data mine.csv --max_train_samples 9 --eval_data gsm8k", (9, None, 1)),
        ("--eval_data mine.csv", (2000, None, 1)),
        ("--train_data hotpotqa:train.jsonl", (2000, 1000, 5)),
    ],
)
def test_a_recipes_caps_and_sets_do_not_follow_to_a_users_rows(flags, expected):
    run = parse_recipe(["ministral", *flags.split()]).run
    assert (run.max_train_samples, run.max_eval_samples, len(run.eval_data or ())) == expected


def chat(question, system="Be brief.", **columns):
    turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"messages": turns, "answer": "So.", **columns}


@pytest.mark.parametrize("in_one_file", [False, True])
def test_a_second_task_with_a_long_prompt_is_not_one_group(tmp_path, in_one_file):
    first, second = [chat(f"{i}?") for i in range(200)], [chat(f"{i}!?x", "Mind the rules. " * 30) for i in range(40)]
    files = [first + second] if in_one_file else [first, second]
    data = DataConfig(train_data=[write_jsonl(tmp_path / f"{i}.jsonl", rows) for i, rows in enumerate(files)])
    train, evaluation = select_for_training(data, 0)
    assert len({record["row_group"] for questions in train + evaluation for record in questions.records}) == 240


def test_a_chat_that_is_evaluated_is_not_trained_on(tmp_path):
    train = write_jsonl(tmp_path / "a.jsonl", [chat(f"{i}?", session_id=f"s{i}") for i in range(4)])
    test = write_jsonl(tmp_path / "b.jsonl", [chat("And then?", session_id="s1")])
    data = DataConfig(train_data=[train], eval_data=[test], unlabelled_data=[train])
    (kept,), (evaluated,) = select_for_training(data, 0)
    for questions in (kept, *select_unlabelled(data, evaluated.records)):
        assert [record["row_group"] for record in questions.records] == ["s0", "s2", "s3"]


def test_unlabelled_rows_are_encoded_under_the_prompt_that_asked_them(flags, tokenizer, tmp_path, monkeypatch):
    seen, train = [], ConfTunerTrainer.train
    monkeypatch.setattr(ConfTunerTrainer, "train", lambda self, **k: seen.extend(self.rows) or train(self, **k))
    more = write_jsonl(tmp_path / "more.jsonl", [{"question": "How many?"}])
    own_prompts = ["--task_prompts", "true", "--varied_prompt_share", "0"]
    assert main(["run", "smollm2", *flags, *own_prompts, "--unlabelled_data", f"gsm8k:{more}"]) == 0
    assert ["step by step" in tokenizer.decode(row.prompt_ids) for row in seen] == [False] * 8 + [True]


def test_from_a_dataset_of_questions_to_a_trained_adapter(cut_replies_are_ungraded, model_dir, tmp_path, monkeypatch):
    questions = Dataset.from_list([{"ask": str(60 + i), "answer": str(7 + i % 2)} for i in range(6)])
    with pytest.raises(ConfTunerError, match="6 of 6 replies were cut short"):
        answer_and_grade(model_dir, questions, max_new_tokens=4, question_column="ask")
    monkeypatch.setattr(LocalModel, "chat", lambda _, *arguments: Wordy().chat(*arguments[:4]))
    graded = answer_and_grade(model_dir, questions, question_column="ask")
    assert [record["correct"] for record in graded] == [True, False] * 3
    trainer = ConfTunerTrainer(
        model_dir, ConfTunerConfig(tmp_path, max_steps=1), None, graded, peft_config=LoraConfig()
    )
    trainer.train()
    trainer.save_model()
    assert json.loads((tmp_path / "conftuner.json").read_text())["is_adapter"]


@pytest.mark.parametrize("container", [list, Dataset.from_list], ids=["list", "Dataset"])
def test_varied_rows_reach_the_trainer_under_the_prompts_that_asked_them(
    container, model_dir, tokenizer, tmp_path, monkeypatch
):
    asked = []

    def chat(_, conversations, *__, **___):
        asked.extend(conversations)
        return [Completion("Answer: 7\nConfidence: 90%")] * len(conversations)

    monkeypatch.setattr(LocalModel, "chat", chat)
    questions = [{"question": f"What is {i}?", "answer": str(7 + i % 2)} for i in range(16)]
    graded = answer_and_grade(model_dir, questions, varied_prompt_share=0.5)
    assert [messages[:-1] == Prompt().opening() for messages in asked[:20]] == [True] * 16 + [False] * 4
    args = ConfTunerConfig(tmp_path, max_steps=1)
    trainer = ConfTunerTrainer(model_dir, args, None, container(graded), peft_config=LoraConfig())
    trainer.train()
    expected = [tokenizer.apply_chat_template(c, add_generation_prompt=True, tokenize=False) for c in asked]
    assert [tokenizer.decode(row.prompt_ids) for row in trainer.rows] == expected
    assert [row.origin for row in trainer.rows] == ["graded"] * 16 + ["varied"] * (len(asked) - 16)
