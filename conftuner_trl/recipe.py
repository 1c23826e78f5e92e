"""Read a recipe and its command-line overrides into checked settings."""

import difflib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NoReturn

import yaml
from peft import LoraConfig
from transformers import HfArgumentParser
from trl import ModelConfig, get_peft_config

from .bundled import find_recipe
from .config import ConfTunerConfig
from .errors import ConfTunerError
from .generation.cache import default_cache_dir
from .models import ModelSource
from .prompts import Prompt, read_examples
from .tasks.catalog import Task
from .tasks.columns import Columns

_RENAMED = {"torch_dtype": "dtype", "max_seq_length": "max_length", "warmup_ratio": "warmup_steps"}


def _option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class RunConfig(Columns):
    """What a run needs besides the model and the trainer."""

    train_data: list[str] | None = _option(None, "Files, task names, task:file or Hub datasets to train on.")
    eval_data: list[str] | None = _option(None, "The same, to evaluate on. By default, part of train_data.")
    eval_share: float = _option(0.2, "The share of questions held out when there is no eval_data.")
    max_train_samples: int | None = _option(None, "Train on a random sample of this many rows of each set.")
    max_eval_samples: int | None = _option(None, "Evaluate on a random sample of this many rows of each set.")
    drop_overlap: bool = _option(False, "Leave evaluated questions out of training, instead of stopping.")
    grader: str | None = _option(None, "auto, match, number, yesno or file.py:function. By default, the task's.")
    system_prompt: str | None = _option(None, "Replaces the task's instruction.")
    examples: str | None = _option(None, "Replaces the task's examples: question, answer, confidence, reasoning.")
    chat_template_kwargs: str | None = _option(None, "A mapping passed to the chat template.")
    max_new_tokens: int | None = _option(None, "The longest reply. By default, the task's.")
    generation_batch_size: int = _option(128, "The most questions answered at once.")
    p_true: bool = _option(True, "Also evaluate untrained P(True).")
    lora_layer_share: float = _option(1.0, "The share of layers, from the top, that get the adapter.")
    cache_dir: str | None = _option(None, "Where answers are cached. By default, in the Hugging Face cache.")
    overwrite_output_dir: bool = _option(False, "Replace the run that output_dir holds.")

    def __post_init__(self) -> None:
        if not self.train_data:
            raise ConfTunerError("train_data is not set. Add --train_data with a file, a task name or a Hub dataset.")
        for name in ("max_train_samples", "max_eval_samples", "max_new_tokens", "generation_batch_size"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise ConfTunerError(f"{name} is {getattr(self, name)}. It must be 1 or more.")
        for name in ("eval_share", "lora_layer_share"):
            if not 0 < getattr(self, name) <= 1:
                raise ConfTunerError(f"{name} is {getattr(self, name)}. It must be above 0 and at most 1.")


@dataclass
class Recipe:
    """`given` holds the keys that the recipe and the command line set, with their parsed values."""

    run: RunConfig
    training: ConfTunerConfig
    model: ModelConfig
    given: dict[str, Any]

    def source(self) -> ModelSource:
        options = {key: value for key, value in asdict(self.model).items() if key in ModelSource.__dataclass_fields__}
        return ModelSource(
            **options,
            trust_remote_code=self.training.trust_remote_code,
            model_init_kwargs=dict(self.training.model_init_kwargs or {}),
        )

    def cache_dir(self) -> Path:
        return Path(self.run.cache_dir).expanduser() if self.run.cache_dir else default_cache_dir()

    def prompt(self, task: Task) -> Prompt:
        prompt = replace(task.prompt, scale=self.training.confidence_scale)
        if self.run.system_prompt is not None:
            prompt = replace(prompt, instruction=self.run.system_prompt)
        if self.run.examples is not None:
            prompt = replace(prompt, examples=read_examples(_nested("examples", self.run.examples, list)))
        if self.run.chat_template_kwargs is not None:
            options = _nested("chat_template_kwargs", self.run.chat_template_kwargs, dict)
            prompt = replace(prompt, chat_template_kwargs=options)
        return prompt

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


def _nested(key: str, text: str, kind: type) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, kind):
        raise ConfTunerError(f"{key} must be a {'list' if kind is list else 'mapping'}; on the command line, as JSON.")
    return value


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfTunerError(f"Bad setting: {message}. Correct it in the recipe or on the command line.")


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a path or a bundled recipe; `overrides` are `--key value` words, which win."""
    settings = _read_yaml(find_recipe(name)) | _read_overrides(overrides)
    os.environ.update({key: str(value) for key, value in (settings.pop("env", None) or {}).items()})
    kinds: list[Any] = [RunConfig, ConfTunerConfig, ModelConfig]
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
        run, training, model = parser.parse_args_into_dataclasses(words, look_for_args_file=False)
    except ValueError as error:
        raise ConfTunerError(str(error)) from error
    if not model.model_name_or_path:
        raise ConfTunerError("model_name_or_path is not set. Name a model on the Hub, or a folder.")
    if not model.use_peft:
        raise ConfTunerError("A recipe trains an adapter, so use_peft must be true. ConfTunerTrainer can do without.")
    if training.push_to_hub:
        raise ConfTunerError("A recipe can't upload. Remove push_to_hub; the saved adapter can be uploaded by hand.")
    if training.resume_from_checkpoint and not Path(training.resume_from_checkpoint).is_dir():
        raise ConfTunerError("resume_from_checkpoint is not a folder. Remove it, and the run resumes by itself.")
    parsed = vars(parser.parse_args(words))
    return Recipe(run, training, model, {key: parsed[key] for key in sorted(settings) if key != "hub_token"})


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
