import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import write_jsonl

from conftuner_trl import ConfTunerError
from conftuner_trl.bundled import bundled
from conftuner_trl.cli import main
from conftuner_trl.run.recipe import parse_recipe
from conftuner_trl.run.sets import select_sets


@pytest.mark.parametrize(("key", "fix"), [("lerning_rate", "learning_rate"), ("torch_dtype", "'dtype'")])
def test_an_unknown_key_is_refused_with_the_nearest_one(key, fix):
    with pytest.raises(ValueError, match=fix):
        parse_recipe(["smollm2", f"--{key}", "1"])


def test_help_lists_the_common_keys(capsys):
    with pytest.raises(SystemExit):
        main(["run", "smollm2", "--help"])
    printed = capsys.readouterr().out
    assert all(f"--{key} " in printed for key in ("train_data", "answer_column", "learning_rate", "output_dir"))


def test_a_wrong_column_is_reported_before_torch_is_imported(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"question": "Why?", "answer": "So."}])
    command = ["run", "smollm2", "--train_data", data, "--answer_column", "x"]
    code = f"import sys, conftuner_trl.cli as c; assert c.main({command}) == 1 and 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "no column" in done.stderr


def test_yaml_values_are_checked_and_read_as_meant(tmp_path):
    path, start = tmp_path / "mine.yaml", "model_name_or_path: m\ntrain_data: a.csv\n"
    path.write_text(
        start + "learning_rate: 1e-4\nsave_strategy: no\nexamples: [{question: Q, answer: A, confidence: 1}]"
    )
    recipe = parse_recipe([str(path), "--train_data", "b.csv", "c.csv"])
    assert (recipe.training.learning_rate, recipe.training.save_strategy) == (1e-4, "no")
    assert recipe.run.train_data == ["b.csv", "c.csv"] and json.loads(recipe.run.examples)[0]["answer"] == "A"
    for line in ("lora_r: eight", "dtype: float8", "lora_r:", "lora_r: 1\nlora_r: 2", "lora_r: [1"):
        path.write_text(start + line)
        with pytest.raises(ValueError, match="lora_r|dtype"):
            parse_recipe([str(path)])


@pytest.mark.parametrize("key", ["words_weight", "state_cache_gb"])
def test_a_removed_key_is_refused_and_no_lookalike_is_offered(key, tmp_path):
    (path := tmp_path / "old.yaml").write_text(f"model_name_or_path: m\ntrain_data: a.csv\n{key}: 0.5")
    for words in ([str(path)], ["smollm2", f"--{key}", "0.5"]):
        with pytest.raises(ConfTunerError, match=f"'{key}'.*Remove it") as refusal:
            parse_recipe(words)
        assert "Did you mean" not in str(refusal.value)


@pytest.mark.parametrize("name", bundled("recipes"))
def test_the_command_at_the_top_of_a_recipe_starts_that_recipe(name, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    text = bundled("recipes")[name].read_text()
    script, *words = shlex.split(text.splitlines()[1].removeprefix("# accelerate launch "))
    assert Path(script).is_file() and Path(words[0]).samefile(bundled("recipes")[name])
    recipe = parse_recipe(words)
    assert recipe.run.train_data and recipe.model.model_name_or_path == yaml.safe_load(text)["model_name_or_path"]


def test_config_names_the_recipe_as_in_trl(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("model_name_or_path: m\ntrain_data: a.csv\nlora_r: 3\nmax_steps: 5")
    recipe = parse_recipe(["--max_steps", "7", "--config", str(path)])
    assert (recipe.model.lora_r, recipe.training.max_steps, recipe.training.output_dir) == (3, 7, "runs/mine")
    assert recipe.given == parse_recipe([str(path), "--max_steps", "7"]).given
    with pytest.raises(ConfTunerError, match="Give one recipe"):
        parse_recipe(["smollm2", "--config", str(path)])


def write_split(folder, split, count=20):
    return write_jsonl(folder / f"{split}.jsonl", [{"question": f"{split} {i}?", "answer": "a"} for i in range(count)])


def chosen_questions(*words):
    """The questions that a command line trains on, and those that it evaluates on."""
    sets = select_sets(parse_recipe(words), [], samples=False)
    return [[r["question"] for found in some for r in found.records] for some in (sets.train, sets.evaluation)]


@pytest.mark.parametrize("recipe", ["smollm2", "ministral"])
def test_dataset_name_takes_a_file_in_the_place_of_the_recipes_data(recipe, tmp_path):
    train, test = chosen_questions(recipe, "--dataset_name", write_split(tmp_path, "mine"))
    assert len(train) > len(test) > 0 and sorted(train + test) == sorted(f"mine {i}?" for i in range(20))


def test_dataset_name_takes_a_folder_and_its_splits(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    for split in ("train", "test", "validation"):
        write_split(tmp_path / "sums", split)

    def splits(*flags):
        found = chosen_questions("smollm2", "--dataset_name", str(tmp_path / "sums"), *flags)
        return [{question.split()[0] for question in questions} for questions in found]

    assert splits()[0] == {"train"}
    assert splits("--dataset_test_split", "test") == [{"train"}, {"test"}]
    assert splits("--dataset_train_split", "test", "--dataset_test_split", "validation") == [{"test"}, {"validation"}]


@pytest.mark.parametrize(
    "flags", [["--dataset_test_split", "test"], ["--dataset_name", "a.csv", "--train_data", "b.csv"]]
)
def test_a_split_needs_dataset_name_and_that_excludes_train_data(flags):
    with pytest.raises(ConfTunerError, match="dataset_name.* takes the place of train_data"):
        parse_recipe(["smollm2", *flags])
