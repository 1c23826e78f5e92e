"""The recipes and accelerate configs that ship with the package."""

from pathlib import Path

from conftuner_trl.errors import ConfTunerError

_PACKAGE = Path(__file__).parent


def bundled(kind: str) -> dict[str, Path]:
    """`kind` is recipes or accelerate_configs. A wheel has that folder inside the package, and a checkout beside it."""
    folder = _PACKAGE / kind if (_PACKAGE / kind).is_dir() else _PACKAGE.parent / kind
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.yaml"))}


def find(kind: str, name: str) -> Path:
    """`name` is a path, or a bundled file's name."""
    if Path(name).is_file():
        return Path(name)
    known = bundled(kind)
    if name not in known:
        noun = kind.removesuffix("s").replace("_", " ")
        raise ConfTunerError(f"There is no {noun} {name}. Give a YAML file's path, or one of: {', '.join(known)}.")
    return known[name]
