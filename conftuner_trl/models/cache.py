"""Results on disk, appended as they come, so that a run that is killed or repeated reuses them."""

import json
import logging
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from conftuner_trl.storage import fingerprint, write_error

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1


def cached(
    root: Path | None,
    settings: Any,
    requests: Sequence[Any],
    compute: Callable[[list[Any]], Iterable[tuple[int, Any]]],
    label: str | None = None,
    lasting: Callable[[Any], bool] = lambda _: True,
) -> list[Any]:
    """One result per request. `compute` gets those not yet known and yields (index, result) in any order.

    `settings` must cover everything else that the results depend on. Only `lasting` results are stored,
    and with no `root`, none.
    """
    folder = root / "answers" / fingerprint([FORMAT_VERSION, settings]) if root else None
    keys = [fingerprint(request) for request in requests]
    known = _read(folder, set(keys)) if folder else {}
    missing = {key: request for key, request in zip(keys, requests, strict=True) if key not in known}
    if label and known:
        logger.info(f"{label}: reusing {sum(key in known for key in keys)} of {len(keys)} from the cache.")
    if missing:
        order = list(missing)
        own_file = folder / f"{uuid.uuid4().hex}.jsonl" if folder else None  # so that no two processes share one
        results = compute(list(missing.values()))
        for index, result in tqdm(results, desc=label, total=len(missing), disable=not label, mininterval=1):
            known[order[index]] = result
            if own_file and lasting(result):
                _append(own_file, json.dumps({"key": order[index], "result": result}))
    return [known[key] for key in keys]


def _read(folder: Path, keys: set[str]) -> dict[str, Any]:
    known = {}
    for path in sorted(folder.glob("*.jsonl")):
        with path.open("rb") as lines:
            for line in lines:
                try:
                    entry = json.loads(line)
                except ValueError:
                    logger.warning(f"Skipping a half-written entry in {path}; it is computed again if needed.")
                    continue
                if entry["key"] in keys:
                    known[entry["key"]] = entry["result"]
    return known


def _append(path: Path, line: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
    except OSError as error:
        raise write_error(path, error) from error
