"""The rules for every command: it never replaces an input or a file that it didn't write, or makes an input public.

What a command wrote is known by its path and content, from a note in the cache. So a file that the user has since
edited is the user's.
"""

import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.storage import default_cache_dir, digest, fingerprint, resolved, scratch_beside


def check_outputs(command: str, outputs: Iterable[str | Path], inputs: Iterable[str | Path] = ()) -> None:
    """Refuse, before any work is done, an output that `command` may not write."""
    existing = [source for source in map(resolved, inputs) if source.is_file()]
    for name in outputs:
        path = resolved(name)
        if path.exists() and not path.is_file():
            raise ConfTunerError(f"{name} is a folder or a device. Give the name of a file to write.")
        if path.exists() and any(path.samefile(source) for source in existing):
            raise ConfTunerError(f"{name} is also an input, and would be replaced. Choose another output.")
        if path.exists() and not _note(command, path).exists():
            raise ConfTunerError(
                f"{name} exists, and is not as `conftuner {command}` left it. Choose another output, or delete it."
            )


@contextmanager
def as_private_as(inputs: Iterable[str | Path]) -> Iterator[int]:
    """Whoever may not read an input may not read what the block writes. Yields the mode bits that it clears."""
    closed = 0
    for found in (path.stat() for path in map(Path, inputs) if path.is_file()):
        if not found.st_mode & stat.S_IROTH:
            is_for_our_group = found.st_mode & stat.S_IRGRP and found.st_gid == os.getegid()
            closed |= stat.S_IRWXO | (0 if is_for_our_group else stat.S_IRWXG)
    usual = os.umask(0o077)
    os.umask(usual | closed)
    try:
        yield closed
    finally:
        os.umask(usual)


@contextmanager
def writing(command: str, outputs: Sequence[str | Path], inputs: Iterable[str | Path] = ()) -> Iterator[None]:
    """Check the outputs, let the block write them, and note that `command` may replace them next time.

    The block should do nothing else, since an edit that is made while it runs would be lost.
    """
    check_outputs(command, outputs, inputs := list(inputs))
    with as_private_as(inputs) as closed:
        for path in filter(Path.exists, map(resolved, outputs)):  # a file that is replaced keeps its mode
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~closed)
        yield
    for note in (_note(command, resolved(path)) for path in outputs):
        with suppress(OSError):  # without its note, a file is only refused next time
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def set_aside(command: str, paths: Sequence[Path], inputs: Iterable[str | Path]) -> None:
    """Keep the results that `command` wrote before, by moving them into a new `earlier-N` folder beside them."""
    check_outputs(command, paths, inputs)
    paths = [resolved(path.parent) / path.name for path in paths]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    folder = next(root / f"earlier-{n}" for n in count(1) if not (root / f"earlier-{n}").exists())
    for path in filter(Path.exists, paths):
        os.renames(path, folder / path.relative_to(root))


def write_output(command: str, path: Path, write: Callable[[Path], None]) -> None:
    """`writing`, for one file and the function that writes it."""
    with writing(command, [path]):
        write(path)


def _note(command: str, path: Path) -> Path:
    return default_cache_dir() / "written" / fingerprint([command, str(path), digest(path)])


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder to fill. It becomes `path`, which must be new or empty, once the block has finished."""
    target = resolved(path)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfTunerError(f"{path} is not empty. Choose another --output, or delete it.")
    scratch = scratch_beside(target)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
