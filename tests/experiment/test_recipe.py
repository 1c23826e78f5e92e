import json
import subprocess
import sys

import pytest
from conftest import write_jsonl

from conftuner_trl.cli import main
from conftuner_trl.run.recipe import parse_recipe


@pytest.mark.parametrize(
    ("key", "fix"), [("lerning_rate", "learning_rate"), ("torch_dtype", "'dtype'"), ("state_cache_gb", "Unknown key")]
)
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
