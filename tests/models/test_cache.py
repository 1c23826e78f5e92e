import json
import shutil

from conftuner_trl.models import loading as models
from conftuner_trl.models.cache import cached


def test_a_models_fingerprint_follows_its_weights(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    prints = set()
    for content in (b"a", b"b", b"a"):
        (tmp_path / "model.safetensors").write_bytes(content)
        prints.add(models.ModelSource(str(tmp_path)).fingerprint())
    assert len(prints) == 2


def test_a_half_written_cache_entry_costs_only_that_entry(tmp_path):
    computed = []

    def compute(missing):
        computed.append(missing)
        return enumerate(map(str.upper, missing))

    cached(tmp_path, "settings", ["a", "b", "a"], compute)
    (path,) = tmp_path.rglob("*.jsonl")
    path.write_bytes(path.read_bytes()[:-4])
    assert cached(tmp_path, "settings", ["b", "a"], compute) == ["B", "A"] and computed == [["a", "b"], ["b"]]


def test_each_entry_is_read_once_however_many_chunks_follow(tmp_path, monkeypatch):
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda line: parsed.append(line) or loads(line))
    for chunk in range(30):
        assert cached(tmp_path, "", [chunk, -1], enumerate) == [chunk, -1]
    assert len(parsed) < 2 * 31 and len(list(tmp_path.rglob("*.jsonl"))) == 1
    shutil.rmtree(tmp_path / "answers")
    assert cached(tmp_path, "", [1], lambda missing: [(0, "again")]) == ["again"]
