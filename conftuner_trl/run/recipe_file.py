"""Read a recipe and its command-line overrides, and check what can be checked before torch is imported."""

import logging
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from conftuner_trl.bundled import find_bundled
from conftuner_trl.data.columns import Columns
from conftuner_trl.data.entries import Entry
from conftuner_trl.data.mixtures import GENERAL
from conftuner_trl.data.sources import load_log, load_questions
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.models.roles import ROLES

logger = logging.getLogger(__name__)
Settings = dict[str, Any]
# The keys of TRL's `DatasetMixtureConfig`, and ours that they stand for.
_TRLS_KEYS = {"datasets": "train_data", "test_split_size": "eval_share"}
_DATASET_KEYS = {"dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split"}


def read_command_line(words: Sequence[str]) -> tuple[str, Settings]:
    """The name of the recipe that the words give first or as `--config`, and its settings after their overrides."""
    named = [word for word in words[:1] if not word.startswith("--")]
    changes = _read_overrides(words[len(named) :])
    named += [str(changes.pop("config"))] if "config" in changes else []
    if len(named) > 1 or not words:
        raise ConfTunerError("Give one recipe: first, or as --config FILE. `conftuner recipes` lists the bundled ones.")
    settings = _read_yaml(find_bundled("recipes", named[0])) if named else {}
    if _DATASET_KEYS & changes.keys():  # a split that is given here is of the recipe's dataset_name
        changes = {key: settings[key] for key in _DATASET_KEYS & settings.keys()} | changes
    return next(iter(named), "run"), _overridden(_with_our_keys(settings), changes)


def _with_our_keys(settings: Settings) -> Settings:
    """The settings with our keys in place of those that TRL's scripts name a dataset by."""
    if given := {key: settings[key] for key in _DATASET_KEYS if settings.get(key) is not None}:
        if "dataset_name" not in given or {"datasets", "train_data"} & settings.keys():
            raise ConfTunerError(f"{min(given)} needs dataset_name, which takes the place of train_data and datasets.")
        entry = {"path": given["dataset_name"], "name": given.get("dataset_config")}
        train = {key: value for key, value in (entry | {"split": given.get("dataset_train_split")}).items() if value}
        test = {"eval_data": [entry | {"split": given["dataset_test_split"]}]} if "dataset_test_split" in given else {}
        settings = {"train_data": [train] if len(train) > 1 else train["path"]} | test | settings
    for theirs, ours in _TRLS_KEYS.items():
        if theirs in settings and ours in settings:
            raise ConfTunerError(f"{theirs} is another name for {ours}. Keep one.")
    return {_TRLS_KEYS.get(key, key): value for key, value in settings.items() if key not in _DATASET_KEYS}


def overridden(settings: Settings, overrides: Sequence[str]) -> Settings:
    """The settings, after the `--key value` words of a command line."""
    return _overridden(settings, _read_overrides(overrides))


def _overridden(settings: Settings, changes: Settings) -> Settings:
    changes = _with_our_keys(changes)
    # A key was named for one endpoint, so it doesn't follow the role to another.
    moved = {key for key in changes if changes[key] != settings.get(key)}
    stale = {f"{role}_key_env" for role in ROLES if f"{role}_url" in moved and settings.get(f"{role}_url")}
    if "model_name_or_path" in moved:  # nor does a revision follow to another model
        stale.add("model_revision")
    # A recipe's caps and evaluation sets were chosen for its named tasks, and don't follow to a user's own rows.
    for_tasks = set()
    for key, cap in (("train_data", "max_train_samples"), ("eval_data", "max_eval_samples")):
        if key in moved and changes[key] and _are_tasks(settings.get(key)) and not _are_tasks(changes[key]):
            for_tasks.add(cap)
            if key == "train_data" and _are_tasks(settings.get("eval_data")):
                for_tasks |= {"eval_data", "max_eval_samples"}
    if unused := sorted(for_tasks.intersection(settings) - set(changes)):
        logger.info(f"The recipe's {', '.join(unused)}: not used, since they are for its tasks and not for your rows.")
    stale |= for_tasks
    return {key: value for key, value in settings.items() if key not in stale} | changes


def _are_tasks(sources: Any) -> bool:
    """Whether each is a named task, the built-in mixture, or a mapping for a public set."""
    entries = [(Entry.of(given), str(given).startswith("{")) for given in _listed(sources)]
    return bool(entries) and all(
        entry.known_task or entry.path == GENERAL or (is_mapping and not entry.files()) for entry, is_mapping in entries
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def check_files(settings: Settings) -> None:
    """Read the data files that the settings name, so that a wrong path or column is reported at once."""
    named: dict[str, Any] = {
        key.name: str(settings[key.name]) for key in fields(Columns) if settings.get(key.name) is not None
    }
    try:
        named |= {"correct_from": float(named["correct_from"])} if "correct_from" in named else {}
    except ValueError:
        raise ConfTunerError(f"correct_from is {named['correct_from']!r}. Give a number, such as 4.") from None
    for flag in ("skip_bad_rows", "replies_are_answers"):
        named[flag] = named.get(flag, "no").lower() in ("true", "yes", "1", "t", "y")
    for key in ("eval_data",) if settings.get("adapter") else ("train_data", "eval_data", "unlabelled_data"):
        for given in _listed(settings.get(key)):
            if key == "train_data" and settings.get("rated_parts") and Entry.of(given).file:
                load_log(given, Columns(**named))
            elif Entry.of(given).file:
                is_ungraded = key == "unlabelled_data" or (key == "train_data" and Entry.of(given).preserve)
                load_questions(given, key != "eval_data", Columns(**named), labelled=not is_ungraded)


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
