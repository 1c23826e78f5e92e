"""Results on disk, appended as they come, so that a run that is killed or repeated reuses them."""

import json
import logging
import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from conftuner_trl.storage import fingerprint, withheld, write_error

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1


def cached(
    root: Path | None,
    settings: Any,
    requests: Sequence[Any],
    compute: Callable[[list[Any]], Iterable[tuple[int, Any]]],
    desc: str | None = None,
    lasting: Callable[[Any], bool] = lambda _: True,
    usable: Callable[[Any], bool] = lambda _: True,
) -> list[Any]:
    """One result per request. `compute` gets those not yet known and yields (index, result) in any order.

    `settings` must cover everything else that the results depend on. Only `lasting` results are stored,
    and with no `root`, none. A stored result that is not `usable` is computed again.
    """
    folder = root / "answers" / fingerprint([FORMAT_VERSION, settings]) if root else None
    keys = [fingerprint(request) for request in requests]
    entries = _entries(folder.absolute(), os.getpid(), withheld()) if folder else None
    known = entries.read(keys, usable) if entries else {}
    missing = {key: request for key, request in zip(keys, requests, strict=True) if key not in known}
    if desc and known:
        logger.info(f"{desc}: reusing {sum(key in known for key in keys)} of {len(keys)} from the cache.")
    if missing:
        order = list(missing)
        results = compute(list(missing.values()))
        for index, result in tqdm(results, desc=desc, total=len(missing), disable=not desc, mininterval=1):
            known[order[index]] = result
            if entries and lasting(result):
                entries.append(order[index], result)
    return [known[key] for key in keys]


class _Entries:
    """The files in one folder of the cache. Each line is scanned once, and after that found by its place."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._own_file: Path | None = None
        self._scanned: dict[Path, int] = {}
        self._places: dict[str, list[tuple[Path, int]]] = {}

    def read(self, keys: Iterable[str], usable: Callable[[Any], bool]) -> dict[str, Any]:
        """The `usable` results that are stored under any of the keys, by this process or by another."""
        # In a cache that several users share, those made from another's private rows are shut to us.
        sizes = {path: path.stat().st_size for path in sorted(self.folder.glob("*.jsonl")) if os.access(path, os.R_OK)}
        if any(sizes.get(path, 0) < scanned for path, scanned in self._scanned.items()):  # a file was cut or deleted
            self._own_file, self._scanned, self._places = None, {}, {}
        for path, size in sizes.items():
            if size > self._scanned.get(path, 0):
                self._scan(path)
        known = {}
        places = sorted(place for key in set(keys) for place in self._places.get(key, ()))
        for path, in_file in groupby(places, key=itemgetter(0)):
            with path.open("rb") as file:
                for _, offset in in_file:
                    file.seek(offset)
                    entry = json.loads(file.readline())
                    if usable(entry["result"]):
                        known[entry["key"]] = entry["result"]
        return known

    def _scan(self, path: Path) -> None:
        offset = self._scanned.get(path, 0)
        with path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):  # it is being written, or its writer was killed
                    self._own_file = None if path == self._own_file else self._own_file
                    break
                try:
                    self._places.setdefault(json.loads(line)["key"], []).append((path, offset))
                except ValueError:
                    logger.warning(f"Skipping a damaged entry in {path}; it is computed again if needed.")
                offset += len(line)
        self._scanned[path] = offset

    def append(self, key: str, result: Any) -> None:
        """Store a result, in a file that no other process writes to."""
        path = self._own_file = self._own_file or self.folder / f"{uuid.uuid4().hex}.jsonl"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"key": key, "result": result}) + "\n")
        except OSError as error:
            raise write_error(path, error) from error


@lru_cache(maxsize=16)
def _entries(folder: Path, process: int, withheld_bits: int) -> _Entries:
    """A cache folder's index: one per process, and apart for private rows, which mustn't go in a shared file."""
    return _Entries(folder)
