"""Bring what an earlier release stored up to the present formats. Each function takes a file's content as it was read.

Two more things exist only for stored data: `config.py`, the path that early checkpoints pickled, and the `wording`
weights of a verifier's calibration.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from conftuner_trl.records import Record, shown_question

Stored = dict[str, Any]
# A run.json that lacks one of these settings was made with this value, which is no longer what a recipe gives.
UNRECORDED_SETTINGS = {"varied_prompt_share": 0.0, "task_prompts": True}
REMOVED_KEYS = ("state_cache_gb", "words_weight", "made_up_share")


def upgraded_manifest(manifest: Stored) -> Stored:
    """run.json, with the `method` and the CPU's `dtype` that releases left out, and without keys that are gone."""
    settings = manifest["resolved_recipe"]
    name, samples = settings.get("method", "conftuner"), settings.get("num_samples")
    each, replies = {"conftuner": (1, 1), "ensemble": (0, samples)}.get(name, (samples, 1))
    method = {"name": name, "training_samples_each": each, "replies_per_question": replies}
    recipe = {key: value for key, value in manifest["recipe"].items() if key not in REMOVED_KEYS}
    return {"method": method, "dtype": "float32"} | manifest | {"recipe": recipe}


def stored_prompt_variants(training_records: Iterable[Record]) -> dict[str, Any]:
    """By question, the prompt variants of a run.json of version 1. They took the place of the usual prompt."""
    return {shown_question(record): record["row_opening"] for record in training_records if "row_opening" in record}


def with_stored_variants(records: Iterable[Record], stored: Mapping[str, Any]) -> list[Record]:
    """The training records as such a run asked them."""
    variants = ((r, stored.get(shown_question(r)) if r.get("response") is None else None) for r in records)
    return [record if variant is None else record | {"row_opening": variant} for record, variant in variants]


def kept_settings(manifest: Stored) -> Stored:
    """The settings that a stored run goes on with, since today's recipes would give it others."""
    settings = manifest["resolved_recipe"]
    kept = {key: value for key, value in UNRECORDED_SETTINGS.items() if key not in settings}
    if manifest["format_version"] == 1 and (share := settings.get("varied_prompt_share")):
        kept["varied_prompt_share"] = share
    return kept


def upgraded_metadata(saved: Stored) -> Stored:
    """conftuner.json, with what earlier versions leave out."""
    parts = "fields" if saved.get("rates_fields") else None
    usual: Stored = {"is_adapter": True, "black_box": False, "max_new_tokens": 512, "rated_parts": parts, "columns": {}}
    return usual | {"knows_small_talk": False, "has_starting_adapter": False} | saved


def upgraded_calibration(saved: Stored) -> Stored:
    """calibration.json. Version 1 lacks the weight of `copied`, and versions 5 and 6 a verifier's later signs."""
    if saved["format_version"] == 1:
        saved |= {
            key: saved[key] | {"weights": [*saved[key]["weights"], 0.0]} for key in ("reply", "field") if saved[key]
        }
    if "conflict_weights" in saved:
        saved["sign_weights"] = [*saved["conflict_weights"], 0.0, 0.0]
    if "sign_weights" in saved and saved["format_version"] < 7:
        saved["sign_weights"] = [*saved["sign_weights"], 0.0]
    return saved


def is_baseline_partial(saved: Stored) -> bool:
    """Whether reference.json has only one reply of each group, as in version 1, so that test rows are better."""
    return saved["format_version"] < 2


def is_unlisted_diagram(name: str, listed: Iterable[str]) -> bool:
    """Whether a file may be the card's diagram, which releases up to 1a750c6 wrote without listing it in run.json."""
    return name == "reliability.png" and name not in listed and "README.md" in listed
