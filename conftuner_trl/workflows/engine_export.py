"""Write a model in the form that llama.cpp or vLLM loads, and give the command that serves it."""

import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from conftuner_trl.artifacts.metadata import read_metadata, source_of, spec_of
from conftuner_trl.artifacts.upload import model_folder
from conftuner_trl.engine.layers import layers_name
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.dialects import llama_cpp_invocation
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.outputs import new_folder
from conftuner_trl.storage import read_json, write_json, write_text

_CONFIG, _WEIGHTS, _TEMPLATE = "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"
# The values that vLLM's --max-lora-rank takes, from its default up.
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)


def export_llama_cpp(model: str, output: Path, llama_cpp: Path, base_model: str | None = None) -> str:
    """Write 16-bit GGUF files, with the converters in that clone of llama.cpp. Returns llama-server's command."""
    if not (llama_cpp / "convert_lora_to_gguf.py").is_file():
        raise ConfTunerError(f"{llama_cpp} has no convert_lora_to_gguf.py. Give a clone of llama.cpp as --llama_cpp.")
    source = source_of(model, read_metadata(model), base_model)
    command = ["llama-server", "--model", output / "model.gguf", "--jinja", "--chat-template-file", output / _TEMPLATE]
    with new_folder(output) as folder, tempfile.TemporaryDirectory() as scratch:
        base = model_folder(source.model_name_or_path, source.model_revision)
        if source.adapter:
            adapter = _for_converter(model_folder(source.adapter), base, source.config(), Path(scratch))
            _convert(llama_cpp / "convert_lora_to_gguf.py", folder / "adapter.gguf", "f32", adapter, "--base", adapter)
            command += ["--lora", output / "adapter.gguf"]
        _convert(llama_cpp / "convert_hf_to_gguf.py", folder / "model.gguf", "f16", base)
        write_text(folder / _TEMPLATE, source.tokenizer().get_chat_template())
    return shlex.join(map(str, command))


def _for_converter(adapter: Path, base: Path, loaded_config: Any, scratch: Path) -> Path:
    """A folder with the adapter and its base model's config, both as llama.cpp's converter needs them."""
    settings, config = read_json(adapter / _CONFIG), read_json(base / "config.json")
    if settings.get("alora_invocation_tokens"):
        settings["alora_invocation_tokens"] = llama_cpp_invocation(settings["alora_invocation_tokens"])
    if settings.get("use_rslora"):  # llama.cpp always scales by alpha / r
        settings["lora_alpha"] *= settings["r"] ** 0.5
    # transformers renames some kinds of layer as it loads a config. The converter then takes attention layers for
    # others, and leaves q and k unpermuted. Without a `model_type`, it reads the file as it is.
    if "layer_types" in config and config["layer_types"] != loaded_config.layer_types:
        del config["model_type"]
    write_json(scratch / _CONFIG, settings)
    write_json(scratch / "config.json", config)
    shutil.copyfile(adapter / _WEIGHTS, scratch / _WEIGHTS)
    return scratch


def _convert(script: Path, output: Path, dtype: str, *arguments: str | Path) -> None:
    command = [sys.executable, script, *arguments, "--outfile", output, "--outtype", dtype]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ConfTunerError(f"llama.cpp's {script.name} failed: {done.stderr.strip().splitlines()[-1:]}")


def export_vllm(model: str, output: Path, base_model: str | None = None) -> str:
    """Write the adapter under the names that vLLM looks for. Returns vLLM's command."""
    saved = read_metadata(model)
    if not saved["is_adapter"]:
        raise ConfTunerError(f"{model} is a whole model, which vLLM loads as it is.")
    if spec_of(saved).activated:
        raise ConfTunerError(
            "An adapter trained with own_prompt or preserve_answers acts only from the cue on, and vLLM would apply it "
            "to every token. Serve it embedded, or through llama.cpp."
        )
    source, adapter = source_of(model, saved, base_model), model_folder(model)
    settings, ours, theirs = read_json(adapter / _CONFIG), layers_name(source.skeleton()), _checkpoints_layers(source)
    with new_folder(output) as folder:
        weights = {name.replace(ours, theirs, 1): value for name, value in load_file(adapter / _WEIGHTS).items()}
        save_file(weights, folder / _WEIGHTS)
        write_json(folder / _CONFIG, settings | {"target_modules": sorted({name.split(".")[-3] for name in weights})})
        write_text(folder / _TEMPLATE, source.tokenizer().get_chat_template())
    rank = next((rank for rank in _VLLM_RANKS if rank >= settings["r"]), settings["r"])
    command = ["vllm", "serve", source.model_name_or_path, "--chat-template", output / _TEMPLATE, "--port", 8080]
    # Otherwise the checkpoint's sampling defaults apply, and for Mistral a tokenizer that ignores the template.
    command += ["--generation-config", "vllm", "--tokenizer-mode", "hf"]
    command += ["--revision", source.model_revision] if source.model_revision else []
    return shlex.join(
        map(str, [*command, "--enable-lora", "--max-lora-rank", rank, "--lora-modules", f"tuned={output}"])
    )


def _checkpoints_layers(source: ModelSource) -> str:
    """The name of the decoder layers in the checkpoint's own architecture, of which we may load only the text model."""
    config = source.config()
    with torch.device("meta"):
        return layers_name(getattr(transformers, config.architectures[0])(config))
