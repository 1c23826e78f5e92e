"""Keep the import paths of the first release working.

Programs import from them, and each `training_args.bin` names `conftuner_trl.config.ConfTunerConfig`.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_PREFIX = "conftuner_trl."
# For each old module, the modules that hold its names now.
MOVED = {
    "actions": ["cli.commands"],
    "adapter_file": ["artifacts.metadata"],
    "ask": ["workflows.ask"],
    "baselines": ["methods"],
    "baselines.config": ["experiment.baseline_config"],
    "baselines.ensemble": ["methods.ensemble"],
    "baselines.lacie": ["methods.lacie"],
    "baselines.samples": ["methods.samples"],
    "baselines.sayself": ["methods.sayself"],
    "baselines.sayself_targets": ["methods.sayself_targets"],
    "cascade": ["workflows.cascade"],
    "checkpoints": ["trainer.checkpoints"],
    "collator": ["trainer.collator"],
    "config": ["trainer.config"],
    "data.columns": ["data.column_finding"],
    "diagnosis": ["metrics.diagnosis"],
    "encoding": ["prompting.encoding"],
    "evaluate_metric": ["metrics.evaluate_metric"],
    "export": ["workflows.export"],
    "generation": ["models.chat"],
    "generation.answering": ["models.answering"],
    "generation.cache": ["models.cache", "storage"],
    "generation.endpoint": ["models.endpoint"],
    "generation.local": ["models.local"],
    "generation.roles": ["models.roles"],
    "hub": ["artifacts.upload"],
    "hub.card": ["artifacts.card"],
    "levels": ["prompting.levels"],
    "loss": ["trainer.loss"],
    "metrics": ["metrics.scores", "metrics.formatting"],
    "models": ["models.loading"],
    "models.engines": ["models.dialects"],
    "pipeline": ["workflows.run"],
    "prompts": ["prompting.prompts"],
    "published": ["workflows.published"],
    "recipe": ["experiment.recipe"],
    "records": ["storage", "groups"],
    "replies": ["prompting.replies"],
    "report": ["artifacts.report"],
    "report.comparison": ["metrics.comparison", "artifacts.verdict"],
    "report.figures": ["artifacts.figures"],
    "routing": ["metrics.routing"],
    "run_config": ["experiment.run_config"],
    "run_folder": ["artifacts.run_folder"],
    "saved_recipe": ["experiment.saved_recipe"],
    "scale": ["prompting.scales"],
    "self_correction": ["workflows.self_correction"],
    "tables": ["workflows.tables"],
    "tasks": ["data"],
    "tasks.catalog": ["data.tasks"],
    "tasks.cells": ["data.cells", "data.conversations"],
    "tasks.columns": ["data.columns", "data.column_finding", "data.reading"],
    "tasks.files": ["data.files"],
    "tasks.quickstart": ["data.quickstart"],
    "tasks.sources": ["data.sources"],
    "tasks.splits": ["data.splits"],
    "teacher": ["trainer.teacher", "metrics.platt"],
    "threshold": ["metrics.threshold"],
    "trainer": ["trainer.trainer"],
}
_RENAMED = {
    "bell": "binomial_over_levels",
    "coarse_kl": "top_k_kl",
    "one_per_question": "one_per_group",
    "read_adapter_file": "read_metadata",
    "write_adapter_file": "write_metadata",
}


def moved_names(module: str) -> Callable[[str], Any]:
    """A module-level `__getattr__` that finds the names which have moved out of `module`."""

    def find(name: str) -> Any:
        # `from package import submodule` asks here first, and must not pay for importing the new homes.
        is_submodule = PathFinder.find_spec(name, vars(sys.modules[module]).get("__path__", []))
        if not is_submodule and (name == "__file__" or not name.startswith("__")):
            for home in MOVED[module.removeprefix(_PREFIX)]:
                if (current := _RENAMED.get(name, name)) in (names := vars(import_module(_PREFIX + home))):
                    return names[current]
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class _OldPathImporter(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        is_old = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MOVED
        return ModuleSpec(name, self, is_package=True) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = moved_names(module.__name__)


def install() -> None:
    """Let the old paths be imported. The importer comes last, so a module that exists always wins."""
    sys.meta_path.append(_OldPathImporter())
