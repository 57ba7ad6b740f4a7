import importlib
import json

from support import ROOT


def test_no_scored_island_is_asked_about_in_training(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "experiments/exp5000")
    importlib.import_module("islands").write(tmp_path, 200)

    def prompts(*names):
        lines = (line for name in names for line in (tmp_path / f"{name}.jsonl").open())
        return {json.loads(line)["prompt"] for line in lines}

    assert not prompts("sft", "dpo") & prompts("known", "unknown", "pairs")
    told = set((tmp_path / "cpt.jsonl").read_text().replace('"', " ").replace(".", " ").split())
    for name, count in {"known": 300, "unknown": 0}.items():
        islands = [[w for w in p.rstrip("?").split()[1:] if w.istitle()] for p in prompts(name)]
        assert sum(island in told for (island,) in islands) == count
