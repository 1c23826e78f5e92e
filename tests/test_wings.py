"""The core does its whole job with both wings' folders removed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from conftest import metrics, weights
from servers import Hub, free_port, serving

ROOT = Path(__file__).parents[1]
PROGRAM = """
import contextlib, io, json, runpy, sys

import conftuner_trl
from conftuner_trl.cli import main


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            status = main(words)
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), err.getvalue()


runpy.run_path("recipes/run.py")["main"](conftuner_trl.parse_recipe(["quickstart", *sys.argv[1:]]))
done = {
    "export": command("export", "run", "--output", "merged"),
    "push": command("push", "run", "--hub_model_id", "org/pushed"),
    "ask": command("ask", "run", "Why?", "--json"),
    "tables": command("tables", "run", "--output", "tables"),
    "serve": command("serve", "--help"),
}
files = [module.__file__ for name, module in sys.modules.items() if name.startswith("conftuner_trl")]
with open("done.json", "w") as file:
    json.dump([done, files], file)
"""


def test_without_the_wings_a_model_is_trained_evaluated_exported_uploaded_and_asked(flags, tmp_path):
    package = tmp_path / "conftuner_trl"
    shutil.copytree(ROOT / package.name, package, ignore=shutil.ignore_patterns("paper", "traffic", "__pycache__"))
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    hub = Hub(f"http://127.0.0.1:{(port := free_port())}")
    online = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "hf_writer", "HF_HOME": str(tmp_path / "hf")}
    command = [sys.executable, "-c", PROGRAM, *flags, "--push_to_hub", "--hub_model_id", "org/tuned"]
    with serving(hub, port):
        process = subprocess.run(command, cwd=tmp_path, env=os.environ | online, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    done, files = json.loads((tmp_path / "done.json").read_text())
    assert all(Path(file).is_relative_to(package) for file in files)

    assert weights(tmp_path / "run").any() and metrics(tmp_path / "run")["test"]["tuned"]["n"] == 5
    assert [done[name][0] for name in ("export", "push", "ask")] == [0, 0, 0], done
    assert (tmp_path / "merged/model.safetensors").exists()
    adapter = (tmp_path / "run/adapter_model.safetensors").read_bytes()
    assert [hub.repos[repo]["adapter_model.safetensors"] for repo in ("org/tuned", "org/pushed")] == [adapter] * 2
    assert "Confidence: " in json.loads(done["ask"][1])["response"]
    for name, wing in (("tables", "paper"), ("serve", "traffic")):
        status, _, error = done[name]
        (line,) = error.splitlines()
        assert status == 1 and line.startswith(f"Error: conftuner {name} needs conftuner_trl/{wing}/")
