"""A recipe's settings, parsed into the config classes of this package and of TRL."""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from peft import LoraConfig
from transformers import HfArgumentParser
from trl import ModelConfig, get_peft_config

from conftuner_trl.adapters.spec import Spec
from conftuner_trl.data.tasks import Task
from conftuner_trl.engine.layers import decoder_layers, linear_modules, target_pattern
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.migrations import REMOVED_KEYS
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.models.precision import device, mixed_precision, sharded_storage
from conftuner_trl.options import nested
from conftuner_trl.prompting.encoding import end_of_turn
from conftuner_trl.prompting.prompts import OwnPrompt, Prompt, read_examples
from conftuner_trl.records import Record
from conftuner_trl.run.config import RunConfig
from conftuner_trl.run.recipe_file import Settings, read_command_line
from conftuner_trl.trainer.config import ConfTunerConfig
from conftuner_trl.wings import MissingWingError, find

CONFIG_CLASSES: list[Any] = [RunConfig, ConfTunerConfig, ModelConfig]
# Names that TRL and transformers have changed.
_RENAMED = {"torch_dtype": "dtype", "max_seq_length": "max_length", "warmup_ratio": "warmup_steps"}
# Every linear module of a Llama layer. In a family that has others, a recipe with these names gets those.
_LLAMA_MODULES = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
# The usual reply under an application's own prompt, unless a task says.
APPLICATION_TOKENS = 256
logger = logging.getLogger(__name__)


@dataclass
class Recipe:
    """All the settings of a job. docs/keys.md lists them.

    Attributes:
        run: the data, the prompt, the grader and the other models.
        training: the trainer's settings.
        model: TRL's settings of the base model and its adapter.
        given: the keys that the recipe and the command line set, with their parsed values.
        paper: the paper wing's `PaperConfig`, if the recipe names a baseline or has any of its keys.
        asks_for_confidence: whether our request and examples go with `system_prompt`, as a stored model's may need.
    """

    run: RunConfig
    training: ConfTunerConfig
    model: ModelConfig
    given: dict[str, Any]
    paper: Any = None
    asks_for_confidence: bool = False

    def resolved(self) -> dict[str, Any]:
        """Every key with its value, defaults included."""
        paper = asdict(self.paper) if self.paper else {}
        return asdict(self.run) | paper | asdict(self.model) | self.training.to_dict()

    def source(self) -> ModelSource:
        """How to load the base model."""
        options = {key: value for key, value in asdict(self.model).items() if key in ModelSource.__dataclass_fields__}
        source = ModelSource(
            **options,
            trust_remote_code=self.training.trust_remote_code,
            model_init_kwargs=dict(self.training.model_init_kwargs or {}),
        ).behind_any_adapter()
        mixed = self.training.compute_dtype
        if mixed and not source.dtype and device().type == "cuda":
            source = replace(source, dtype=mixed)
        if source.load_in_4bit and self.training.shards_weights:
            source = replace(source, bnb_4bit_quant_storage=sharded_storage(mixed, source.bnb_4bit_quant_storage))
        return source

    @cached_property
    def _base_revision(self) -> str | None:
        return self.source().model_revision

    def spec(self, task: Task, records: Sequence[Record] = (), max_new_tokens: int | None = None) -> Spec:
        """How those records of a task are asked and rated. Nothing after this reads the keys that decide it."""
        spec = self.training.spec(self.prompt(task.prompt, is_task=bool(task.dataset)))
        has_fields = spec.prompt.from_application and any("expected" in record for record in records)
        return replace(
            spec,
            writes=spec.writes and not self.run.black_box,
            parts=spec.parts or ("fields" if has_fields else None),
            max_new_tokens=max_new_tokens or self.run.max_new_tokens or task.longest_reply,
            base_revision=self._base_revision,
            columns=self.run.remembered(),
        )

    def first_limit(self, task: Task) -> int:
        """The tokens that a reply is given at first."""
        is_application = self.training.own_prompt and task == Task(closed_book=False)
        return self.run.max_new_tokens or (APPLICATION_TOKENS if is_application else task.usual_reply)

    def prompt(self, usual: Prompt, is_task: bool = False) -> Prompt:
        """The `usual` prompt, with what the recipe changes in it."""
        if self.training.own_prompt and not usual.from_application:
            usual = OwnPrompt(usual.instruction if is_task else "")
        prompt = replace(usual, scale=self.training.confidence_scale)
        if self.run.system_prompt == "none":
            prompt = replace(prompt, instruction=None, examples=(), verbatim=False)
        elif self.run.system_prompt is not None and (prompt.from_application or self.asks_for_confidence):
            prompt = replace(prompt, instruction=self.run.system_prompt, verbatim=False)
        elif self.run.system_prompt is not None:
            prompt = replace(prompt, instruction=self.run.system_prompt, examples=(), verbatim=True)
        if isinstance(prompt, OwnPrompt):
            prompt = replace(prompt, template=self.run.user_template or prompt.template)
        elif self.run.examples is not None:
            prompt = replace(prompt, examples=read_examples(nested("examples", self.run.examples, list)))
        if self.run.chat_template_kwargs is not None:
            options = nested("chat_template_kwargs", self.run.chat_template_kwargs, dict)
            prompt = replace(prompt, chat_template_kwargs=options)
        return self.paper.prompt(prompt) if self.paper else prompt

    def tokenizer(self) -> Any:
        """The adapter's tokenizer, or else the model's with the recipe's chat template and its end token."""
        tokenizer = replace(self.source(), adapter=self.run.adapter).tokenizer()
        if (template := self.training.chat_template_path) and not self.run.adapter:
            if not Path(template).is_file():
                raise ConfTunerError(
                    f"There is no file {template}. In a recipe, chat_template_path names a .jinja file."
                )
            tokenizer.chat_template = Path(template).read_text(encoding="utf-8-sig")
        if not self.run.adapter:
            tokenizer.eos_token = end_of_turn(tokenizer)
        tokenizer.eos_token = self.training.eos_token or tokenizer.eos_token
        return tokenizer

    def lowest_adapted_layer(self, skeleton: Any) -> int:
        """The index of the first layer that gets the adapter."""
        count = len(decoder_layers(skeleton))
        return count - max(1, round(count * self.run.lora_layer_share))

    def peft_config(self, skeleton: Any) -> LoraConfig:
        """The adapter, checked against the model's architecture."""
        config = get_peft_config(self.model)
        assert isinstance(config, LoraConfig)
        top = range(self.lowest_adapted_layer(skeleton), len(decoder_layers(skeleton)))
        targets, linear = config.target_modules, linear_modules(skeleton, top)
        short_names = {name.rpartition(".")[2] for name in linear}
        if targets == "all-linear" or (targets == _LLAMA_MODULES and short_names != targets):
            targets = config.target_modules = set(linear)
        if isinstance(targets, str) and top.start:
            raise ConfTunerError("lora_layer_share needs lora_target_modules as all-linear or a list of names.")
        names = [name for name, _ in skeleton.named_modules()]
        for target in targets if isinstance(targets, set) else ():
            if not any(name.endswith(f".{target}") for name in names):
                raise ConfTunerError(
                    f"lora_target_modules has {target!r}, which the model lacks. "
                    f"It has: {', '.join(sorted(short_names))}."
                )
        if isinstance(targets, set) and skeleton.config.get_text_config() is not skeleton.config:
            chosen = (name for name in linear if any(f".{name}".endswith(f".{target}") for target in targets))
            config.target_modules = target_pattern(skeleton, top, chosen)
        elif self.run.lora_layer_share < 1:
            config.layers_to_transform = list(top)
        return config


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfTunerError(f"Bad setting: {message}. Correct it in the recipe or on the command line.")


def parse_recipe(words: Sequence[str]) -> Recipe:
    """The recipe of a command line: a path, a bundled name or `--config FILE`, and `--key value` words, which win."""
    if {"-h", "--help"}.intersection(words):
        raise SystemExit(find("cli:main")(["run", "--help"]))
    name, settings = read_command_line(words)
    return recipe_of(settings, name)


def recipe_of(settings: Settings, name: str) -> Recipe:
    """Check the settings' keys, types and choices. `name` gives the default `output_dir`."""
    classes = list(CONFIG_CLASSES)
    if settings.keys() - {*_keys_of(classes), "env"} or settings.get("method", "conftuner") != "conftuner":
        with suppress(MissingWingError):  # its keys are then unknown
            classes.append(find("paper.config:PaperConfig"))
    keys = _keys_of(classes)
    if unknown := [key for key in settings if key not in keys and key != "env"]:
        close = [_RENAMED[unknown[0]]] if unknown[0] in _RENAMED else get_close_matches(str(unknown[0]), keys, 1)
        fix = f"Did you mean {close[0]!r}?" if close and unknown[0] not in REMOVED_KEYS else "Remove it."
        raise ConfTunerError(f"Unknown key {unknown[0]!r} in {name} or on the command line. {fix}")
    env = settings.get("env") or {}
    env = env if isinstance(env, dict) else nested("env", str(env), dict)
    os.environ.update({str(key): str(value) for key, value in env.items()})
    settings = {key: value for key, value in settings.items() if key != "env"}

    # YAML's values go through the command-line parser too, which checks their types and choices.
    parser = _Parser(classes, allow_abbrev=False)
    parser.set_defaults(dtype=None, use_peft=True, output_dir=f"runs/{Path(name).stem}")
    parser.set_defaults(**_unset(settings, keys))
    if settings.get("dtype") and not {"bf16", "fp16"}.intersection(settings):  # the trainer doesn't see that key
        use_cpu = str(settings.get("use_cpu")).lower() == "true"
        mixed = mixed_precision(None, False, use_cpu, settings["dtype"])
        parser.set_defaults(bf16=mixed == "bfloat16", fp16=mixed == "float16")
    words = [word for key, value in settings.items() for word in _as_words(key, value)]
    try:
        run, training, model, *paper = parser.parse_args_into_dataclasses(words, look_for_args_file=False)
    except ValueError as error:
        raise ConfTunerError(str(error)) from error
    if not model.model_name_or_path:
        raise ConfTunerError("model_name_or_path is not set. Name a model on the Hub, or a folder.")
    if not model.use_peft:
        raise ConfTunerError("A recipe trains an adapter, so use_peft must be true. ConfTunerTrainer can do without.")
    for wing_keys in paper:
        wing_keys.check(run, training)
    if run.varied_prompt_share and (training.own_prompt or run.method != "conftuner"):
        logger.warning("Prompts are not varied for a baseline or with own_prompt, so varied_prompt_share is not used.")
        run = replace(run, varied_prompt_share=0.0)
    if run.user_template and not training.own_prompt:
        raise ConfTunerError("user_template builds an application's own prompt. Add own_prompt: true.")
    if training.resume_from_checkpoint and not Path(training.resume_from_checkpoint).is_dir():
        raise ConfTunerError("resume_from_checkpoint is not a folder. Remove it, and the run resumes by itself.")
    parsed = vars(parser.parse_args(words))
    given = {key: parsed[key] for key in sorted(settings) if key != "hub_token"}
    return Recipe(run, training, model, given, *paper)


def _keys_of(classes: Sequence[Any]) -> dict[str, Any]:
    return {key.name: key for config in classes for key in fields(config) if key.init}


def _unset(settings: Settings, keys: dict[str, Any]) -> dict[str, None]:
    """The keys given as null, each of which must allow that."""
    unset = {key: None for key, value in settings.items() if value is None}
    for key in unset:
        if keys[key].default is not None and "None" not in str(keys[key].type):
            raise ConfTunerError(f"{key} has no value. Give it one, or remove the key.")
    return unset


def _as_words(key: str, value: Any) -> list[str]:
    """A setting as it would be written on the command line."""
    if isinstance(value, dict) or (key == "examples" and isinstance(value, list)):
        return [f"--{key}={json.dumps(value, default=str)}"]
    if isinstance(value, list):
        items = [json.dumps(item, default=str) if isinstance(item, dict) else str(item) for item in value]
        return [f"--{key}", *items] if value else []
    # YAML reads a bare `no`, as in `save_strategy: no`, as false.
    return [] if value is None else [f"--{key}={'no' if value is False else value}"]
