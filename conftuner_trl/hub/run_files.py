"""Which files in a run's folder are the run's own, and so may be replaced or deleted."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from conftuner_trl.migrations import is_unlisted_diagram
from conftuner_trl.storage import digest

# Every path that a run may write, relative to its folder.
_MODEL_FILES = (
    r"README\.md|adapter_config\.json|adapter_model\.safetensors|training_args\.bin|"
    r"(conftuner|calibration|checks|threshold)\.json|"
    r"(tokenizer|spiece|sentencepiece(\.bpe)?)\.model|(merges|vocab)\.txt|"
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken)\.json|"
    r"(pre|video_pre)?processor_config\.json|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
_RESULTS = (
    r"(metrics|reference)\.json|report\.html|reliability\.png|"
    r"_records/(train|samples|varied|bare|preserved|unlabelled|skipped|(lacie|sayself|sayself_rl)(_tokens)?)\.jsonl"
)
_CHECKPOINTS = r"(checkpoint-\d+|_sft)/.+"
_IN_CHECKPOINTS = rf"{_MODEL_FILES}|.*\.(pt|pth|bin|distcp)|trainer_state\.json|latest|zero_to_fp32\.py|[._].*"
# A pattern that our own files with these common names always hold.
_MARKS = {
    "README.md": b"library_name: peft",
    "report.html": b"Confidence report",
    "metrics.json": rb'"unparsed_share"|\A\{\}\s*\Z',  # a run with no labels has no figures
    "reference.json": b'"traits"',
    # The header of an image of 884 by 442 pixels, straight from Matplotlib.
    "reliability.png": rb"(?s)IHDR\0\0\x03\x74\0\0\x01\xba.{13}tEXtSoftware\0Matplotlib",
}
_METHODS = "base|tuned_cued|ensemble|p_true|(tuned|calibrated|logprob|constant|overlap|tfidf)(_fields|_sentences)?"


def run_paths(folder: Path, set_names: Collection[str]) -> list[str]:
    """The folder's files that lie where a run with those evaluation sets writes, whoever wrote them."""
    records = [rf"_records/{re.escape(name)}/({_METHODS})\.jsonl" for name in set_names]
    pattern = re.compile("|".join([_MODEL_FILES, _RESULTS, _CHECKPOINTS, *records]))
    globs = ("*", "additional_chat_templates/*", "_records/**/*", "checkpoint-*/**/*", "_sft/**/*")
    found = (path for glob in globs for path in folder.glob(glob))
    names = (path.relative_to(folder).as_posix() for path in found if path.is_file())
    return sorted(filter(pattern.fullmatch, names))


def digests(folder: Path, set_names: Collection[str]) -> dict[str, str]:
    """What the manifest records of the run's files, so that a later edit or addition is known to be the user's."""
    return {name: digest(folder / name) for name in run_paths(folder, set_names)}


def own_files(folder: Path, manifest: dict[str, Any]) -> list[str]:
    """The files that the run with this manifest wrote. Where it was stopped before it listed them, by their names."""
    listed, is_complete = manifest.get("files", {}), "files" in manifest and manifest["stage"] == "finished"

    def has_mark(name: str) -> bool:
        return bool(re.search(_MARKS[name], (folder / name).read_bytes()))

    def is_own(name: str) -> bool:
        if is_complete and is_unlisted_diagram(name, listed):
            return has_mark(name)
        if is_complete or (name in listed and re.fullmatch(_MODEL_FILES, name)):
            return listed.get(name) == digest(folder / name)
        if re.fullmatch(_CHECKPOINTS, name):
            is_training = "files" not in manifest or manifest["stage"] == "started"
            return name in listed or (is_training and bool(re.fullmatch(_IN_CHECKPOINTS, Path(name).name)))
        if name in _MARKS:
            return has_mark(name)
        # The model's other files are saved after the adapter, so without one they are someone else's.
        return not re.fullmatch(_MODEL_FILES, name) or any(folder.glob("adapter_*"))

    return list(filter(is_own, run_paths(folder, manifest.get("tasks", ()))))
