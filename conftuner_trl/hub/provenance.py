"""What a rating belongs to. It is known without loading the model."""

from pathlib import Path

from conftuner_trl.storage import digest, fingerprint, read_json


def rater_name(folder: Path) -> str:
    """A name that changes with the adapter's weights, its prompt or its calibration. Ratings carry it as `rated_by`."""
    adapter, calibration = folder / "adapter_model.safetensors", folder / "calibration.json"
    parts = [
        read_json(folder / "conftuner.json").get("prompt"),
        digest(adapter) if adapter.exists() else None,
        read_json(calibration) if calibration.exists() else None,
    ]
    return f"rater-{fingerprint(parts)[:16]}"
