"""Merge an adapter into its base model, and measure what that does to the confidences."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import GenerationConfig

from conftuner_trl.adapters.rater import Rater
from conftuner_trl.data.reading import read_records
from conftuner_trl.data.splits import sample
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.calibration_file import calibration_for, write_calibration
from conftuner_trl.hub.card import results_of, write_card
from conftuner_trl.hub.checks import make_checks, write_checks
from conftuner_trl.hub.drift_baseline import read_drift_baseline, write_drift_baseline
from conftuner_trl.hub.fitted_rows import write_fitted_rows
from conftuner_trl.hub.metadata import FILE_NAME, read_metadata, spec_of
from conftuner_trl.hub.model_files import PROCESSOR_FILES, check_was_trained, model_folder
from conftuner_trl.hub.reloading import check_reloaded, outputs_of, source_on_card
from conftuner_trl.hub.run_folder import RunFolder
from conftuner_trl.hub.saved_threshold import read_threshold, save_threshold
from conftuner_trl.models.answering import answer, answer_missing
from conftuner_trl.models.chat import Log
from conftuner_trl.models.loading import ModelSource
from conftuner_trl.models.local import LocalModel
from conftuner_trl.models.merging import merged
from conftuner_trl.outputs import new_folder
from conftuner_trl.prompting.encoding import ChatEncoder, stop_tokens
from conftuner_trl.records import Record, has_reply
from conftuner_trl.storage import read_json, read_own_records, saving, write_json


def export_merged(
    adapter: str,
    output: Path,
    data: str | None = None,
    max_samples: int = 200,
    dtype: str | None = None,
    base_model: str | None = None,
) -> dict[str, Any]:
    """Write the merged model to `output`, and return the measurements, which are also in its export.json.

    `output` is made only if the merged model, loaded again, gives the adapter's outputs.
    """
    spec = spec_of(saved := read_metadata(adapter))
    check_was_trained(adapter)
    if not saved["is_adapter"]:
        raise ConfTunerError(f"{adapter} is a whole model already. There is nothing to merge.")
    if spec.activated:
        raise ConfTunerError(
            "An adapter trained with own_prompt or preserve_answers acts only from the cue on, so it can't be merged. "
            "Use `conftuner serve`, or add --engine llama.cpp."
        )
    if max_samples < 1:
        raise ConfTunerError(f"max_samples is {max_samples}. It must be 1 or more.")
    folder, stored = RunFolder(adapter), model_folder(adapter)
    questions = sample(
        read_records(data, ["question"] if spec.can_write else ["question", "response"])
        if data
        else _evaluated(folder),
        max_samples,
        seed=0,
    )
    limit, threshold = spec.max_new_tokens, read_threshold(adapter)
    if threshold:
        threshold.check_is_for(stored)
    source, prompt = source_on_card(adapter, saved, base_model), spec.prompt
    encoder = ChatEncoder.for_prompt(source.tokenizer(), prompt)

    def replies_of(model: LocalModel, desc: str) -> list[Record]:
        if not spec.can_write:
            return answer_missing(Log(), prompt, questions, limit)
        return answer(model, prompt, questions, limit, desc)

    def rated_by(model: LocalModel, replies: list[Record]) -> list[Record]:
        rater = Rater.of(model, spec)
        return rater.rate(rater.stated(replies, [False] * len(replies), "Rating"))

    with new_folder(output) as scratch:
        original = LocalModel(source, encoder)
        trained = outputs_of(original.model, spec, encoder)
        before = rated_by(original, replies_of(original, "Adapter"))
        original.unload()
        dtype = dtype or source.resolved_dtype()
        _save_merged(merged(source, getattr(torch, dtype)), source, encoder.tokenizer, scratch)
        write_json(scratch / FILE_NAME, saved | {"is_adapter": False, "results": results_of(stored)})
        exported = source_on_card(str(scratch), read_metadata(str(scratch)))
        fix = "This adapter can't be merged. Use it as it is." if dtype == "float32" else "Try --dtype float32."
        check_reloaded(trained, exported, "The merged model", f"Nothing was exported. {fix}")
        if calibration := calibration_for(adapter, source.digests()):
            write_calibration(scratch, replace(calibration, weights=ModelSource(str(scratch)).digests()))
        whole = LocalModel(exported, encoder)
        levels = spec.levels(encoder)
        write_checks(scratch, make_checks(spec, levels, lambda rows: enumerate(whole.tuned_levels(rows, levels))))
        found = {"dtype": dtype} | shift(before, rated_by(whole, before), replies_of(whole, "Merged"))
        write_json(scratch / "export.json", found)
        write_fitted_rows(scratch, stored)
        if (baseline := read_drift_baseline(stored)).traits:
            write_drift_baseline(scratch, baseline)
        if threshold:
            save_threshold(str(scratch), threshold)
        write_card(scratch, scratch, str(output))
    return found


def _evaluated(folder: RunFolder) -> list[Record]:
    files = sorted(folder.path.glob("_records/**/tuned.jsonl"))
    if not files:
        raise ConfTunerError(
            f"{folder.path} has no evaluated questions to measure on. Give a file of some with --data."
        )
    return [record for file in files for record in read_own_records(file)]


def _save_merged(model: Any, source: ModelSource, tokenizer: Any, target: Path) -> None:
    """Write the merged weights, the tokenizer, and the processor of a model that reads more than text."""
    # Servers take their defaults from here, and the confidence was measured under greedy decoding.
    model.generation_config = GenerationConfig(
        do_sample=False,
        bos_token_id=model.generation_config.bos_token_id,
        eos_token_id=stop_tokens(tokenizer, model),
        pad_token_id=tokenizer.pad_token_id,
    )
    with saving(target):
        model.save_pretrained(target)
        tokenizer.save_pretrained(target)
    if model.config.get_text_config() is not model.config:
        base = model_folder(source.model_name_or_path, source.model_revision)
        for name in (name for name in PROCESSOR_FILES if (base / name).exists()):
            # A template in here would take the place of the one that the model was trained with.
            write_json(target / name, {k: v for k, v in read_json(base / name).items() if k != "chat_template"})


def shift(before: list[Record], rated: list[Record], answered: list[Record]) -> dict[str, Any]:
    """How far merging moved the results: `rated` has its confidence in the replies `before`, and `answered` its own."""
    pairs = [(a["confidence"], b["confidence"]) for a, b in zip(before, rated, strict=True) if has_reply(a)]
    moves = [round(abs(a - b), 12) for a, b in pairs if a is not None and b is not None]
    return {
        "n": len(before),
        "compared": len(moves),
        "mean_shift": fmean(moves) if moves else None,
        "max_shift": max(moves, default=None),
        "confidences_changed": sum(a != b for a, b in pairs),
        "answers_changed": sum(a["answer"] != b["answer"] for a, b in zip(before, answered, strict=True)),
    }
