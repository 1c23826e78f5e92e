"""Read a recipe and its command-line overrides into checked settings."""

import difflib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NoReturn

import yaml
from peft import LoraConfig
from transformers import HfArgumentParser
from trl import ModelConfig, get_peft_config

from .baselines.config import BaselineConfig
from .bundled import find
from .config import ConfTunerConfig
from .errors import ConfTunerError
from .generation.roles import ROLES
from .models import ModelSource
from .options import nested
from .prompts import Prompt, ProsePrompt, read_examples
from .run_config import RunConfig

_RENAMED = {"torch_dtype": "dtype", "max_seq_length": "max_length", "warmup_ratio": "warmup_steps"}


@dataclass
class Recipe:
    """`given` holds the keys that the recipe and the command line set, with their parsed values."""

    run: RunConfig
    training: ConfTunerConfig
    model: ModelConfig
    baseline: BaselineConfig
    given: dict[str, Any]

    @property
    def trains(self) -> bool:
        return not self.run.adapter and self.run.method != "ensemble"

    def resolved(self) -> dict[str, Any]:
        """Every key with its value, defaults included."""
        return asdict(self.run) | asdict(self.baseline) | asdict(self.model) | self.training.to_dict()

    def source(self) -> ModelSource:
        options = {key: value for key, value in asdict(self.model).items() if key in ModelSource.__dataclass_fields__}
        source = ModelSource(
            **options,
            trust_remote_code=self.training.trust_remote_code,
            model_init_kwargs=dict(self.training.model_init_kwargs or {}),
        )
        if source.load_in_4bit and self.training.shards_weights and not source.bnb_4bit_quant_storage:
            # Weights stored as integers are not sharded. With float16, the storage must be float32.
            storage = "bfloat16" if source.resolved_dtype() == "bfloat16" else "float32"
            source = replace(source, bnb_4bit_quant_storage=storage)
        return source

    def prompt(self, usual: Prompt) -> Prompt:
        prompt = replace(usual, scale=self.training.confidence_scale)
        if self.run.system_prompt is not None:
            prompt = replace(prompt, instruction=self.run.system_prompt)
        if self.run.examples is not None:
            prompt = replace(prompt, examples=read_examples(nested("examples", self.run.examples, list)))
        if self.run.chat_template_kwargs is not None:
            options = nested("chat_template_kwargs", self.run.chat_template_kwargs, dict)
            prompt = replace(prompt, chat_template_kwargs=options)
        return ProsePrompt.like(prompt) if self.run.implicit_confidence else prompt

    def peft_config(self, skeleton: Any) -> LoraConfig:
        """The adapter, checked against the model's architecture."""
        config = get_peft_config(self.model)
        assert isinstance(config, LoraConfig)
        layers = skeleton.config.get_text_config().num_hidden_layers
        if self.run.lora_layer_share < 1:
            if isinstance(config.target_modules, str):
                raise ConfTunerError("lora_layer_share needs lora_target_modules as a list of names. List them.")
            config.layers_to_transform = list(range(layers - max(1, round(layers * self.run.lora_layer_share)), layers))
        names = [name for name, _ in skeleton.named_modules()]
        for target in config.target_modules if isinstance(config.target_modules, set) else ():
            if not any(name.endswith(f".{target}") for name in names):
                linear = {n.rpartition(".")[2] for n, m in skeleton.get_decoder().named_modules() if hasattr(m, "bias")}
                raise ConfTunerError(
                    f"lora_target_modules has {target!r}, which the model lacks. It has: {', '.join(sorted(linear))}."
                )
        return config


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfTunerError(f"Bad setting: {message}. Correct it in the recipe or on the command line.")


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a path or a bundled recipe; `overrides` are `--key value` words, which win."""
    return parse_settings(_read_yaml(find("recipes", name)), overrides, name)


def parse_settings(settings: dict[str, Any], overrides: Sequence[str], name: str) -> Recipe:
    changes = _read_overrides(overrides)
    # A key was named for one endpoint, so it doesn't follow the role to another.
    moved = {key for key in changes if changes[key] != settings.get(key)}
    stale = {f"{role}_key_env" for role in ROLES if f"{role}_url" in moved and settings.get(f"{role}_url")}
    if "model_name_or_path" in moved:  # nor does a revision follow to another model
        stale.add("model_revision")
    settings = {key: value for key, value in settings.items() if key not in stale} | changes
    env = settings.pop("env", None) or {}
    env = env if isinstance(env, dict) else nested("env", str(env), dict)
    os.environ.update({str(key): str(value) for key, value in env.items()})
    kinds: list[Any] = [RunConfig, ConfTunerConfig, ModelConfig, BaselineConfig]
    known = {option.name: option for kind in kinds for option in fields(kind) if option.init}
    for key in settings:
        if key not in known:
            close = [_RENAMED[key]] if key in _RENAMED else difflib.get_close_matches(str(key), known, 1)
            fix = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise ConfTunerError(f"Unknown key {key!r} in {name} or on the command line. {fix}")

    # YAML's values go through the command-line parser too, which checks their types and choices.
    parser = _Parser(kinds, allow_abbrev=False)
    parser.set_defaults(dtype=None, use_peft=True, output_dir=f"runs/{Path(name).stem}")
    words = []
    for key, value in settings.items():
        if value is None:
            if known[key].default is not None and "None" not in str(known[key].type):
                raise ConfTunerError(f"{key} has no value. Give it one, or remove the key.")
            parser.set_defaults(**{key: None})
        elif isinstance(value, dict) or (key == "examples" and isinstance(value, list)):
            words.append(f"--{key}={json.dumps(value, default=str)}")
        elif isinstance(value, list):
            words += [f"--{key}", *map(str, value)] if value else []
        else:  # YAML reads a bare `no`, as in `save_strategy: no`, as false
            words.append(f"--{key}={'no' if value is False else value}")
    try:
        run, training, model, baseline = parser.parse_args_into_dataclasses(words, look_for_args_file=False)
    except ValueError as error:
        raise ConfTunerError(str(error)) from error
    if not model.model_name_or_path:
        raise ConfTunerError("model_name_or_path is not set. Name a model on the Hub, or a folder.")
    if not model.use_peft:
        raise ConfTunerError("A recipe trains an adapter, so use_peft must be true. ConfTunerTrainer can do without.")
    if training.push_to_hub and (run.adapter or run.method == "ensemble"):
        raise ConfTunerError("This job trains no adapter to upload. Remove push_to_hub, or use `conftuner push`.")
    if training.preserve_answers and (run.method != "conftuner" or run.implicit_confidence):
        raise ConfTunerError("preserve_answers acts only after the cue, so it rules out baselines and prose.")
    if training.resume_from_checkpoint and not Path(training.resume_from_checkpoint).is_dir():
        raise ConfTunerError("resume_from_checkpoint is not a folder. Remove it, and the run resumes by itself.")
    parsed = vars(parser.parse_args(words))
    return Recipe(run, training, model, baseline, {key: parsed[key] for key in sorted(settings) if key != "hub_token"})


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ConfTunerError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise ConfTunerError(f"{path} must hold one `key: value` on each line.")
    keys = [key.value for key, _ in getattr(yaml.compose(path.read_bytes()), "value", ())]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ConfTunerError(f"{path} sets {repeated[0]} twice. Keep one.")
    return settings


def _read_overrides(words: Sequence[str]) -> dict[str, Any]:
    given: dict[str, list[str]] = {}
    values = None
    for word in words:
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            values = given[key.replace("-", "_")] = [value] if equals else []
        elif values is None:
            raise ConfTunerError(f"Unexpected {word!r} after the recipe. Settings are written --key value.")
        else:
            values.append(word)
    return {
        key: True if not values else None if values == ["null"] else values[0] if len(values) == 1 else values
        for key, values in given.items()
    }
