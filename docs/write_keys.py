"""Write keys.md from the config classes: `python docs/write_keys.py`. A test keeps the page current."""

from dataclasses import fields
from pathlib import Path

from trl import SFTConfig

from conftuner_trl.data.columns import Columns
from conftuner_trl.data.selection import DataConfig
from conftuner_trl.models.roles import Roles
from conftuner_trl.paper.config import PaperConfig
from conftuner_trl.run.config import RunConfig
from conftuner_trl.trainer.config import ConfTunerConfig

PAGE = Path(__file__).with_name("keys.md")
_SECTIONS = {
    "The data": DataConfig,
    "The prompt, the grader and the run": RunConfig,
    "The trainer": ConfTunerConfig,
    "How a file is read": Columns,
    "Other models": Roles,
    "The paper's baselines and uses": PaperConfig,
}
_INTRODUCTION = """# Keys

Every key that a recipe or a command line may have, beside those of TRL's `SFTConfig` and `ModelConfig`.
[recipes.md](recipes.md) says where TRL's differ. `python docs/write_keys.py` writes this page from the config classes.
"""


def page() -> str:
    """A table for each class, with the keys that it declares itself."""
    parts = [_INTRODUCTION]
    for title, config in _SECTIONS.items():
        own = [key for key in fields(config) if key.name in config.__annotations__ and key.init]
        rows = [f"| `{key.name}` | {_shown(key.default)} | {key.metadata['help']} |" for key in own]
        note = "These are `ConfTunerConfig`'s, so your own script has them too.\n\n" * issubclass(config, SFTConfig)
        parts.append(f"## {title}\n\n{note}| Key | Default | Meaning |\n|---|---|---|\n" + "\n".join(rows) + "\n")
    return "\n".join(parts)


def _shown(default: object) -> str:
    return "" if default is None else f"`{str(default).lower() if isinstance(default, bool) else default}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
