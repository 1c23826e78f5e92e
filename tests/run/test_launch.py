"""The accelerate configs, with real processes on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from conftest import read_jsonl, weights
from safetensors.torch import load_file
from servers import free_port

from conftuner_trl import ConfTunerConfig
from conftuner_trl.bundled import bundled
from conftuner_trl.cli import main
from conftuner_trl.run.recipe import parse_recipe

ROOT = Path(__file__).parents[2]
CONFIGS = bundled("accelerate_configs")
GPUS = torch.cuda.device_count()
# On a CPU, DeepSpeed would spend a minute compiling an extension that only its inference uses.
WITHOUT_COMPILING = "import deepspeed; deepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False\n"
# Accelerate enables FSDP only on GPUs, though PyTorch runs it on CPUs too.
AS_IF_ON_GPUS = """import accelerate, torch, torch.distributed as group
group.init_process_group("gloo")
accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_GPU)
accelerate.PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
group.barrier = lambda wait=group.barrier, async_op=False, **_: wait(async_op=async_op)
"""
# Exit handlers run in reverse order, so this one runs after ours.
FAILS_IF_LEFT_OPEN = """import atexit, os, torch.distributed as group
atexit.register(lambda: group.is_initialized() and os._exit(3))
"""


def launch(launcher, flags, tmp_path, script="recipes/run.py", recipe="smollm2"):
    environment = os.environ | {"CONFTUNER_CACHE": str(tmp_path / "other"), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", *map(str, launcher), script, f"recipes/{recipe}.yaml", *flags]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, "\n".join(re.findall(r"(?m)^(?:\[rank0\]|Error).*", done.stderr)) or done.stderr
    assert done.stdout.count("| tuned ") == 1
    return json.loads((tmp_path / "run/run.json").read_text())["launch"] | {
        "resumed": "Resuming training" in done.stdout
    }


def assert_resumes(config, flags, tmp_path):
    """Put the finished run back to where a kill after its first step would have left it, and launch it again."""
    run = tmp_path / "run"
    finished, manifest = weights(run), json.loads((run / "run.json").read_text())
    shutil.rmtree(run / "checkpoint-2")
    for name in [name for name in manifest["files"] if "/" not in name]:
        (run / name).unlink()
    (run / "run.json").write_text(json.dumps(manifest | {"stage": "started", "files": {}}))
    assert launch(accelerate(config), flags, tmp_path, tmp_path / "run.py")["resumed"]
    torch.testing.assert_close(weights(run), finished, atol=1e-6, rtol=1e-3)


def accelerate(config):
    return ["accelerate.commands.launch", "--config_file", CONFIGS[config], "--main_process_port", free_port()]


def assert_same_run(one, two):
    assert (weights(one) - weights(two)).norm() < 0.01 * weights(one).norm()
    assert len({frozenset(load_file(folder / "adapter_model.safetensors")) for folder in (one, two)}) == 1
    for method in ("base", "calibrated"):
        ours, theirs = (read_jsonl(folder / f"_records/test/{method}.jsonl") for folder in (one, two))
        assert [(r["id"], r["response"]) for r in ours] == [(r["id"], r["response"]) for r in theirs]


@pytest.fixture
def one_process(flags, tmp_path):
    """The flags for two processes, once one process has run the same global batch."""

    def run(*options, recipe="smollm2"):
        shared = [*flags, *options, "--dtype", "float32", "--bf16", "false", "--per_device_train_batch_size"]
        assert main(["run", recipe, *shared, "4", "--output_dir", str(tmp_path / "one")]) == 0
        return [*shared, "2"]

    return run


def test_accelerate_reads_every_config_and_each_can_be_printed(capsys):
    kinds = {name: load_config_from_file(str(path)).distributed_type.value for name, path in CONFIGS.items()}
    assert kinds == {
        "cpu": "NO",
        "single_gpu": "NO",
        "multi_gpu": "MULTI_GPU",
        "deepspeed_zero2": "DEEPSPEED",
        "deepspeed_zero3": "DEEPSPEED",
        "fsdp": "FSDP",
    }
    assert main(["configs", "fsdp"]) == 0 and capsys.readouterr().out == CONFIGS["fsdp"].read_text()


@pytest.mark.parametrize("recipe", ["smollm2", "rater"])
def test_two_processes_give_the_result_of_one(one_process, recipe, tmp_path):
    torchrun = [
        "torch.distributed.run",
        "--nproc_per_node",
        2,
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
    ]
    flags = one_process("--optim", "sgd", recipe=recipe)
    (tmp_path / "run.py").write_text(FAILS_IF_LEFT_OPEN + (ROOT / "recipes/run.py").read_text())
    assert launch(torchrun, flags, tmp_path, tmp_path / "run.py", recipe)["processes"] == 2
    assert_same_run(tmp_path / "one", tmp_path / "run")


@pytest.mark.parametrize(("processes", "rows_each", "warns"), [(4, 16, True), (4, 4, False), (1, 64, False)])
def test_a_batch_that_grows_with_the_processes_is_warned_of(processes, rows_each, warns, flags, monkeypatch, capsys):
    monkeypatch.setattr(ConfTunerConfig, "world_size", processes)
    assert main(["run", "smollm2", *flags, "--per_device_train_batch_size", str(rows_each)]) == 0
    assert ("processes make a batch of" in capsys.readouterr().out) == warns


@pytest.mark.parametrize(("stage", "options"), [(2, []), (3, ["--load_in_4bit"])], ids=["zero2", "zero3-4bit"])
def test_deepspeed_gives_the_result_of_one_process(one_process, stage, options, tmp_path, monkeypatch):
    pytest.importorskip("deepspeed")
    flags = one_process("--adam_epsilon", "1e-3", "--save_steps", "1", *options)
    if not GPUS:
        monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    (tmp_path / "run.py").write_text(WITHOUT_COMPILING + (ROOT / "recipes/run.py").read_text())
    launched = launch(accelerate(f"deepspeed_zero{stage}"), flags, tmp_path, tmp_path / "run.py")
    assert (launched["type"], launched["processes"]) == ("DEEPSPEED", 2)
    # Only the DeepSpeed engine writes these.
    shards = sorted((tmp_path / "run/checkpoint-2/global_step2").glob("*optim_states.pt"))
    assert [torch.load(shard, weights_only=False)["optimizer_state_dict"]["zero_stage"] for shard in shards] == [
        stage
    ] * 2
    assert_same_run(tmp_path / "one", tmp_path / "run")
    if stage == 3:
        assert_resumes("deepspeed_zero3", flags, tmp_path)


@pytest.mark.skipif(GPUS > 0, reason="test_qlora_on_gpus runs it unpatched")
def test_fsdp_on_cpus_gives_the_result_of_one_process(one_process, tmp_path):
    flags = one_process("--adam_epsilon", "1e-3", "--save_steps", "1", "--load_in_4bit", "--activation_checkpointing")
    (tmp_path / "run.py").write_text(AS_IF_ON_GPUS + (ROOT / "recipes/run.py").read_text())
    launch(accelerate("fsdp"), flags, tmp_path, tmp_path / "run.py")
    assert list((tmp_path / "run/checkpoint-2").glob("pytorch_model_fsdp*"))
    assert_same_run(tmp_path / "one", tmp_path / "run")
    assert_resumes("fsdp", flags, tmp_path)


@pytest.mark.parametrize(
    ("config", "needed"), [("single_gpu", 1), ("multi_gpu", 2), ("fsdp", 2), ("deepspeed_zero3", 2)]
)
def test_qlora_on_gpus(flags, config, needed, tmp_path):
    if needed > GPUS:
        pytest.skip(f"needs {needed} GPU(s)")
    launched = launch(accelerate(config), [*flags, "--load_in_4bit"], tmp_path)
    assert (launched["device"], launched["processes"]) == ("cuda", needed)
    assert weights(tmp_path / "run").any() and weights(tmp_path / "run").isfinite().all()


@pytest.mark.parametrize(("bf16", "storage"), [("true", "bfloat16"), ("false", "float32")])
def test_4bit_weights_are_stored_as_floats_only_for_sharding(bf16, storage, monkeypatch):
    recipe = parse_recipe(["ministral", "--bf16", bf16])
    assert recipe.source().bnb_4bit_quant_storage is None
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    assert recipe.source().bnb_4bit_quant_storage == storage
