"""Write a model in the form that llama.cpp or vLLM loads, and give the command that serves it."""

import shlex
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from conftuner_trl.engine.layers import layers_name
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.gguf import check_converters, convert, fill_for_converter
from conftuner_trl.hub.model_files import model_folder
from conftuner_trl.hub.reloading import check_reloaded, open_trained, outputs_of_saved
from conftuner_trl.outputs import new_folder
from conftuner_trl.storage import read_json, saving, write_json, write_text
from conftuner_trl.traffic.serving.dialects import llama_cpp_invocation

_CONFIG, _WEIGHTS, _TEMPLATE = "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"
# The values that vLLM's --max-lora-rank takes, from its default up.
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)


def export_llama_cpp(model: str, output: Path, llama_cpp: Path, base_model: str | None = None) -> str:
    """Write 16-bit GGUF files, with the converters in that clone of llama.cpp. Returns llama-server's command."""
    check_converters(llama_cpp)
    source, spec = open_trained(model, base_model)
    command = ["llama-server", "--model", output / "model.gguf", "--jinja", "--chat-template-file", output / _TEMPLATE]
    with new_folder(output) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        base = fill_for_converter(source, spec, Path(scratch, "model"))
        if source.adapter:
            adapter = _for_converter(model_folder(source.adapter), base, source.config(), Path(scratch))
            convert(llama_cpp / "convert_lora_to_gguf.py", folder / "adapter.gguf", "f32", adapter, "--base", adapter)
            command += ["--lora", output / "adapter.gguf"]
        convert(llama_cpp / "convert_hf_to_gguf.py", folder / "model.gguf", "f16", base)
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


def export_vllm(model: str, output: Path, base_model: str | None = None) -> str:
    """Write the adapter under the names that vLLM looks for. Returns vLLM's command."""
    source, spec = open_trained(model, base_model)
    if not source.adapter:
        raise ConfTunerError(f"{model} is a whole model, which vLLM loads as it is.")
    if spec.activated:
        raise ConfTunerError(
            "An adapter trained with own_prompt or preserve_answers acts only from the cue on, and vLLM would apply it "
            "to every token. Serve it embedded, or through llama.cpp."
        )
    if source.is_quantized:
        raise ConfTunerError(
            f"{model} was trained on a quantised base model, and vLLM would put it on the original weights. Export it "
            "without --engine, which merges it into the rounded weights, and give vLLM that folder."
        )
    # We may load only the text model of the checkpoint's own architecture, which is the one that vLLM builds.
    adapter, architecture = model_folder(model), getattr(transformers, source.config().architectures[0])
    with torch.device("meta"):
        ours, theirs = layers_name(source.skeleton()), layers_name(architecture(source.config()))
    settings = read_json(adapter / _CONFIG)
    with new_folder(output) as folder:
        weights = {name.replace(ours, theirs, 1): value for name, value in load_file(adapter / _WEIGHTS).items()}
        with saving(output):
            save_file(weights, folder / _WEIGHTS)
            source.tokenizer().save_pretrained(folder)
        targets = {name.partition(".lora_")[0].rpartition(".")[2] for name in weights if ".lora_" in name}
        write_json(folder / _CONFIG, settings | {"target_modules": sorted(targets)})
        write_text(folder / _TEMPLATE, source.tokenizer().get_chat_template())
        advice = "Nothing was exported. Export it without --engine, and give vLLM the merged model."
        exported = replace(source, adapter=str(folder))
        check_reloaded(outputs_of_saved(source, spec), exported, "The adapter for vLLM", advice, architecture)
    rank = next((rank for rank in _VLLM_RANKS if rank >= settings["r"]), settings["r"])
    command = ["vllm", "serve", source.model_name_or_path, "--chat-template", output / _TEMPLATE, "--port", 8080]
    # Otherwise the checkpoint's sampling defaults apply, and for Mistral a tokenizer that ignores the template.
    command += ["--generation-config", "vllm", "--tokenizer-mode", "hf"]
    command += ["--tokenizer", output]  # its end token is the one that the template closes a turn with
    command += ["--revision", source.model_revision] if source.model_revision else []
    command += ["--enable-lora", "--max-lora-rank", rank, "--lora-modules", f"tuned={output}"]
    return shlex.join(map(str, command))
