"""The recipes that ship with the package."""

from pathlib import Path

from .errors import ConfTunerError

_PACKAGE = Path(__file__).parent
# A wheel carries the folder inside the package; a checkout has it beside.
_FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def bundled_recipes() -> dict[str, Path]:
    return {path.relative_to(_FOLDER).with_suffix("").as_posix(): path for path in sorted(_FOLDER.rglob("*.yaml"))}


def find_recipe(name: str) -> Path:
    """`name` is a path, or a bundled recipe's name."""
    if Path(name).is_file():
        return Path(name)
    recipes = bundled_recipes()
    if name not in recipes:
        raise ConfTunerError(f"There is no recipe {name}. Give a YAML file's path, or one of: {', '.join(recipes)}.")
    return recipes[name]
