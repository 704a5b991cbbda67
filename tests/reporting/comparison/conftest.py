import json

import pytest


@pytest.fixture
def rows():
    """Makes the rows of one condition, as `evaluate` writes them."""

    def make(returns, suite="clean", adapter=None, **changes):
        shared = {
            "format": 1,
            "task": "walker-walk",
            "suite": suite,
            "scene": "full" if adapter else "foreground",
            "policy": "reference",
            "adapter": adapter,
            "seed": 0,
            "suite_hash": f"{suite}-1",
            "backgrounds": None,
            "policy_hash": "p0",
            "adapter_hash": adapter and f"{adapter}-1",
            "adapter_output": adapter and "foreground",
            "training_seed": 0,
            "render": "fast",
            "size": [84, 84],
            "action_repeat": 2,
        }
        return [shared | {"episode": i, "return": r} | changes for i, r in enumerate(returns)]

    return make


@pytest.fixture
def save(tmp_path):
    """Writes rows to a file under tmp_path/runs, with any labels beside it."""

    def write(name, *conditions, **labels):
        path = tmp_path / "runs" / (name if name.endswith(".jsonl") else f"{name}/episodes.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for own in conditions for row in own))
        if labels:
            path.with_name("labels.json").write_text(json.dumps({"format": 1, **labels}))
        return path

    return write
