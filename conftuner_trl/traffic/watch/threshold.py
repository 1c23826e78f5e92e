"""Choose a threshold on a file of labelled replies, and store it with the model whose ratings it is for."""

from pathlib import Path

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.hub.metadata import read_metadata
from conftuner_trl.hub.saved_threshold import SavedThreshold, save_threshold
from conftuner_trl.records import Record
from conftuner_trl.traffic.watch.current_ratings import unseen, with_current_ratings
from conftuner_trl.traffic.watch.guarantee import Threshold, find_threshold


def choose_and_save(
    records: list[Record], model: str, column: str, max_error: float, probability: float, base_model: str | None = None
) -> Threshold:
    """Choose a threshold on records rated under `confidence`, and save it in the model's folder if one is found."""
    if not (folder := Path(model)).is_dir():
        raise ConfTunerError(f"{model} is not a folder. Give the output_dir of a run.")
    read_metadata(model)
    kept, is_biased = unseen(records, folder)
    if is_biased or (len(kept) < len(records) and all(record.get("correct") is None for record in kept)):
        raise ConfTunerError(
            f"{model} was fitted on replies of this sample, which would flatter it. Draw one from the replies that "
            "were logged since, with `conftuner sample LOG --last N`."
        )
    evidence = [record for record in kept if record.get("audit")] or kept
    if not any(record.get("volunteered") for record in evidence):  # otherwise there is no promise to rate them for
        evidence = with_current_ratings(evidence, folder, column, base_model)
    found = find_threshold(evidence, max_error, probability)
    if found.threshold is not None:
        save_threshold(model, SavedThreshold(found.threshold, column, max_error, probability, found.coverage, found.n))
    return found
