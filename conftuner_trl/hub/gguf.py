"""Prepare a model for llama.cpp's converters, and run them."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
from accelerate.utils.memory import clear_device_cache

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.model_files import model_folder
from conftuner_trl.hub.reloading import check_reloaded, outputs_of_saved
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.models.merging import expanded_base, merged
from conftuner_trl.storage import read_json, saving, write_json


def check_converters(llama_cpp: Path) -> None:
    """Refuse a folder that is not a clone of llama.cpp."""
    if not (llama_cpp / "convert_lora_to_gguf.py").is_file():
        raise ConfTunerError(f"{llama_cpp} has no convert_lora_to_gguf.py. Give a clone of llama.cpp as --llama_cpp.")


def fill_for_converter(source: ModelSource, spec: Spec, folder: Path, merge: bool = False) -> Path:
    """Fill `folder` with the base model as it was trained on: with any rounding, our end token, and no sampling.

    With `merge`, the adapter is added into its weights.
    """
    base = model_folder(source.model_name_or_path, source.model_revision)
    config = read_json(base / "config.json")
    left_out = {"config.json", "tokenizer_config.json", "generation_config.json"}
    folder.mkdir()
    if (merge := merge and bool(source.adapter)) or source.is_quantized:
        trained = outputs_of_saved(source, spec)
        clear_device_cache(garbage_collection=True)
        model = merged(source, getattr(torch, source.resolved_dtype())) if merge else expanded_base(source)
        with saving(folder):
            model.save_pretrained(folder)
        config["tie_word_embeddings"] = model.config.tie_word_embeddings
        del model
        whole = replace(source, model_name_or_path=str(folder), load_in_4bit=False, load_in_8bit=False)
        what = "The merged model" if merge else "The adapter on its expanded base model"
        advice = "Nothing was exported. Serve it embedded."
        source.tokenizer().save_pretrained(folder)
        check_reloaded(trained, replace(whole, adapter=None) if merge else whole, what, advice)
        for path in (path for path in folder.iterdir() if ".safetensors" not in path.suffixes):
            path.unlink()  # the converters know the base model's own files best
        config.pop("quantization_config", None)
        left_out |= {path.name for path in base.iterdir() if {".safetensors", ".bin"} & set(path.suffixes)}
    for path in base.iterdir():
        if path.name not in left_out:
            (folder / path.name).symlink_to(path.resolve())
    write_json(folder / "config.json", config)
    ending = {"eos_token": source.tokenizer().eos_token}
    write_json(folder / "tokenizer_config.json", read_json(base / "tokenizer_config.json") | ending)
    return folder


def convert(script: Path, output: Path, dtype: str, *arguments: str | Path) -> None:
    """Run one of the converters."""
    command = [sys.executable, script, *arguments, "--outfile", output, "--outtype", dtype]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ConfTunerError(f"llama.cpp's {script.name} failed: {done.stderr.strip().splitlines()[-1:]}")
