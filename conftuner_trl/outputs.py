"""The rules for every command: it never replaces an input or a file that it didn't write, or makes an input public.

What a command wrote is known by its path and content, from a note in the cache. So a file that the user has since
edited is the user's.
"""

import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from pathlib import Path

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.storage import default_cache_dir, digest, fingerprint, resolved, scratch_beside, withholding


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


def as_private_as(inputs: Iterable[str | Path], outputs: Iterable[str | Path] = ()) -> AbstractContextManager[None]:
    """Whoever may not read an input may not read what the block writes.

    An input is shut to them by its own mode, or by that of any folder above it.

    Args:
        inputs: files, or folders of files.
        outputs: every place that the block writes to, if that is known. A folder that holds all of them guards them as
            it does the inputs, so it is left out of account: a closed home folder doesn't make every model private.
    """
    above_outputs = [set(resolved(output).parents) for output in outputs]
    shared = set.intersection(*above_outputs) if above_outputs else set()
    files = {resolved(path) for source in map(Path, inputs) for path in (source, *source.rglob("*")) if path.is_file()}
    closed = 0
    for path in files.union(*(file.parents for file in files)) - shared:
        found = path.stat()
        others, group = (stat.S_IXOTH, stat.S_IXGRP) if path.is_dir() else (stat.S_IROTH, stat.S_IRGRP)
        if not found.st_mode & others:
            is_for_our_group = found.st_mode & group and found.st_gid == os.getegid()
            closed |= stat.S_IRWXO | (0 if is_for_our_group else stat.S_IRWXG)
    return withholding(closed)


@contextmanager
def writing(command: str, outputs: Sequence[str | Path], inputs: Iterable[str | Path] = ()) -> Iterator[None]:
    """Check the outputs, let the block write them, and note that `command` may replace them next time.

    The block should do nothing else, since an edit that is made while it runs would be lost.
    """
    check_outputs(command, outputs, inputs := list(inputs))
    with as_private_as(inputs, outputs):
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
