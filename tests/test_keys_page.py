import re
import runpy
from dataclasses import fields
from pathlib import Path

from trl import ModelConfig, SFTConfig

from conftuner_trl.paper.config import PaperConfig
from conftuner_trl.run.recipe import CONFIG_CLASSES


def test_the_page_of_keys_is_current_and_has_each_of_ours():
    script = runpy.run_path(str(Path(__file__).parents[1] / "docs/write_keys.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["page"](), "run python docs/write_keys.py"
    ours, trls = (
        {key.name for config in classes for key in fields(config)}
        for classes in ([*CONFIG_CLASSES, PaperConfig], [SFTConfig, ModelConfig])
    )
    assert ours - trls <= set(re.findall(r"(?m)^\| `(\w+)`", page))
