"""The recipes, their script and the accelerate configs that ship with the package."""

import runpy
from pathlib import Path
from typing import Any

from conftuner_trl.errors import ConfTunerError

_PACKAGE = Path(__file__).parent


def _folder(name: str) -> Path:
    """A wheel has these folders inside the package, and a checkout beside it."""
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name


def run_script(recipe: Any) -> Any:
    """Run a `Recipe` through recipes/run.py, and return its results."""
    return runpy.run_path(str(_folder("recipes") / "run.py"))["main"](recipe)


def purpose_of(path: Path) -> str:
    """What a bundled file is for, which the comment on its first line says."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def bundled(kind: str) -> dict[str, Path]:
    """The files in `recipes` or in `accelerate_configs`, by name."""
    folder = _folder(kind)
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.yaml"))}


def find_bundled(kind: str, name: str) -> Path:
    """The path of a recipe or an accelerate config, given as a path or as a bundled file's name."""
    if Path(name).is_file():
        return Path(name)
    known = bundled(kind)
    if name not in known:
        noun = kind.removesuffix("s").replace("_", " ")
        raise ConfTunerError(f"There is no {noun} {name}. Give a YAML file's path, or one of: {', '.join(known)}.")
    return known[name]
