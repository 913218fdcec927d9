"""The saves of training tools in tests/data/tools."""

import hashlib
import json

import safetensors

from support import DATA
from support.program import convert

FOLDER = DATA / "tools"
SAVES = {
    path.parent.name: path
    for pattern in ("*/checkpoint-3", "*/last.ckpt", "*/ckpt.pt")
    for path in sorted(FOLDER.glob(pattern))
}


def expected(name):
    return json.loads((FOLDER / name / "expected.json").read_text())


def whole_state(checkpoint, name, target):
    """Writes a checkpoint as safetensors, and checks it against that save's live job."""
    convert(checkpoint, target, "--config", FOLDER / name / "config.json")
    state = {key: bytes(t["data"]) for key, t in safetensors.deserialize(target.read_bytes())}
    keys = sorted(key for key in state if not key.endswith("/master"))
    content = b"".join(key.encode() + state.get(f"{key}/master", state[key]) for key in keys)
    assert hashlib.sha256(content).hexdigest() == expected(name)["sha256"]
    return target
