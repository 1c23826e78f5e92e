"""The model card: what the model is, how well it did, and how to use it without this package."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData, metadata_load
from jinja2 import Environment, PackageLoader, StrictUndefined
from transformers.utils import cached_file

from conftuner_trl.data.tasks import TASKS
from conftuner_trl.evaluation.bare import bare_finding
from conftuner_trl.evaluation.figures import save_reliability
from conftuner_trl.evaluation.formatting import metrics_table, set_title, summary_table
from conftuner_trl.evaluation.overview import overall_verdict, task_means
from conftuner_trl.evaluation.preserved import preserved_finding
from conftuner_trl.evaluation.report import verdicts
from conftuner_trl.evaluation.scores import columns, complete
from conftuner_trl.hub.calibration_file import read_calibration
from conftuner_trl.hub.metadata import read_metadata, spec_of
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.prompting.scales import CUE
from conftuner_trl.storage import read_json, read_own_records, write_text

DIAGRAM = "reliability.png"
# What is said of a run besides its metrics, by the name of the records that it is said from.
FINDINGS: dict[str, Callable[[Any], str]] = {"bare": bare_finding, "preserved": preserved_finding}
_VISION_CLASS = "AutoModelForImageTextToText"
_METRICS = {"accuracy": "Accuracy", "ece": "Expected calibration error", "auroc": "AUROC", "brier": "Brier score"}
# They may hold a token, or say where things lie on the user's machine or network.
_PRIVATE = re.compile(
    r".*(_dir|_url|_key_env|_options|_config|_init_kwargs|_token)|hub_.*|deepspeed|push_to_hub|resume_from_checkpoint|run_name|only_rows|only_labels"
)


def results_of(run: Path) -> dict[str, Any]:
    """The `metrics` by set and method, and any `verdicts`, `tasks` and `FINDINGS`, of a run or a model."""
    folder = RunFolder(str(run))
    if not ((manifest := folder.read()) and (run / "metrics.json").exists()):
        return read_metadata(str(run)).get("results", {})
    metrics = read_json(run / "metrics.json")
    paths = {name: {method: folder.records_path(f"{name}/{method}") for method in metrics[name]} for name in metrics}
    records = {
        name: {method: read_own_records(path) for method, path in files.items()}
        for name, files in paths.items()
        if all(path.exists() for path in files.values())
    }
    found = {"metrics": metrics, "verdicts": verdicts(records), "tasks": manifest.get("tasks", {})}
    return found | findings_in(folder)


def findings_in(folder: RunFolder) -> dict[str, str]:
    """Each of the `FINDINGS` that the run has records for."""
    paths = {name: folder.records_path(name) for name in FINDINGS}
    return {name: FINDINGS[name](read_own_records(path)) for name, path in paths.items() if path.exists()}


def write_card(target: Path, run: Path, name: str) -> None:
    """Write README.md into `target`, which holds the adapter's file, with any results that the folder `run` has."""
    saved, folder = read_metadata(str(target)), RunFolder(str(run))
    manifest = folder.read() or {}
    found = results_of(run)
    results = found.get("metrics", {})
    base = saved["base_model"]
    on_hub = not Path(base["model_name_or_path"]).is_absolute() and not base.get("is_local")
    licence, is_vision_only = _licence(base), base.get("auto_class") == _VISION_CLASS
    recipe = {
        key: _public(key, value) for key, value in manifest.get("recipe", {}).items() if not _PRIVATE.fullmatch(key)
    }
    if recipe and on_hub:
        recipe["model_name_or_path"] = base["model_name_or_path"]
    metadata = ModelCardData(
        model_name=name.split("/")[-1],
        base_model=base["model_name_or_path"] if on_hub else None,
        library_name="peft" if saved["is_adapter"] else "transformers",
        pipeline_tag="text-generation",
        tags=["conftuner", "trl", "calibration"],
        eval_results=_eval_results(results, found.get("tasks", {})) or None,
        **licence,
    )
    templates = Environment(
        loader=PackageLoader(__package__), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters |= {
        "literal": repr,
        "text": lambda value: re.sub(r"([^\w ./-])", r"\\\1", " ".join(value.split())),
    }
    card = templates.get_template("card.md").render(
        metadata=metadata.to_yaml(),
        name=name,
        saved=saved,
        base=base,
        base_name=base["model_name_or_path"] if on_hub else Path(base["model_name_or_path"]).name,
        on_hub=on_hub,
        licence=licence.get("license_name") or licence.get("license"),
        method=manifest.get("recipe", {}).get("method", "ConfTuner"),
        black_box=saved["black_box"],
        tables={set_title(set_name, methods): metrics_table(methods) for set_name, methods in results.items()},
        verdicts=[found.get("verdicts", {}).get(set_name) for set_name in results],
        findings=[found[name] for name in FINDINGS if name in found],
        auto_class=_VISION_CLASS if is_vision_only else "AutoModelForCausalLM",
        means=summary_table(means) if (means := task_means(results)) else None,
        overall_verdict=overall_verdict(results),
        unchecked=None if getattr(read_calibration(str(target)), "is_checked", True) else spec_of(saved).without_labels,
        is_general=spec_of(saved).states_confidence and not saved["opening_messages"],
        has_rivals=any(len(methods) > 1 for methods in results.values()),
        diagram=DIAGRAM if _draw(target / DIAGRAM, folder, next(iter(results), None)) else None,
        recipe={key: json.dumps(value) for key, value in recipe.items()},
        remote_code=bool(manifest.get("resolved_recipe", {}).get("trust_remote_code")),
        cue=CUE,
        own_prompt="levels" in saved,
        verifier=saved["rated_parts"] == "sentences",
        invocation=saved.get("invocation"),
        levels={tuple(level["tokens"]): level["value"] for level in saved.get("levels", ())},
        limit=saved["max_new_tokens"],
    )
    write_text(target / "README.md", card)


def _licence(base: dict[str, Any]) -> dict[str, Any]:
    """What the base model's own card declares, if that can be read."""
    if base.get("is_local"):
        return {}
    try:
        card = cached_file(base["model_name_or_path"], "README.md", revision=base["model_revision"])
        declared = (metadata_load(card) if card else None) or {}
    except (OSError, ValueError):
        return {}
    found = {key: declared[key] for key in ("license", "license_name") if isinstance(declared.get(key), str)}
    link = declared.get("license_link")
    return found | ({"license_link": link} if str(link).startswith("https://") else {})


def _eval_results(results: dict[str, Any], tasks: dict[str, str | None]) -> list[EvalResult]:
    return [
        EvalResult(
            task_type="question-answering",
            dataset_type=(TASKS[task].dataset if (task := tasks.get(name)) else None) or "custom",
            dataset_name=name,
            metric_type=key,
            metric_name=title,
            metric_value=round(methods["tuned"][key], 4),
        )
        for name, methods in results.items()
        for key, title in _METRICS.items()
        if methods["tuned"][key] is not None
    ]


def _draw(path: Path, folder: RunFolder, set_name: str | None) -> bool:
    records = {method: folder.records_path(f"{set_name}/{method}") for method in ("base", "tuned")}
    if not all(file.exists() for file in records.values()):
        return False
    save_reliability(path, {method: complete(*columns(read_own_records(file))) for method, file in records.items()})
    return True


def _public(key: str, value: Any) -> Any:
    """A file or folder by its name alone."""
    if isinstance(value, list):
        return [_public(key, item) for item in value]
    if isinstance(value, dict):
        return {name: _public(name, item) for name, item in value.items() if not _PRIVATE.fullmatch(name)}
    if not isinstance(value, str) or key in ("system_prompt", "examples", "user_template"):
        return value
    if key.endswith("_data") and value.startswith("{"):
        return _public(key, json.loads(value))
    task, _, rest = value.partition(":")
    if task in TASKS and rest:
        return f"{task}:{Path(rest).name}"
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.:@-]+", value) and not re.search(
        r"\.(jsonl?|[ct]sv|xlsx|parquet|py)\b", value
    )
    is_local = key == "model_name_or_path" or os.path.exists(value)
    return value if (is_hub_id and not is_local) or value.startswith("{") else Path(value).name
