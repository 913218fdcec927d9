"""reshard.tokens against the tokenizers library."""

import json
import os
import subprocess
from pathlib import Path

from support.installation import needs_plain_build, run
from support.training import TEXT

pytestmark = needs_plain_build


def test_windows_give_the_tokens_of_the_whole_text(python_of, site, tmp_path):
    """The run of one character is longer than a window, and its tokens depend on where it began."""
    text = tmp_path / "text.txt"
    text.write_text(TEXT.read_text() + "=" * 1501 + " naïve 模型 " * 90 + TEXT.read_text()[:999])
    python, environment = python_of("torch"), os.environ | {"PYTHONPATH": str(site)}
    script = Path(__file__).with_name("tokenizing.py")
    results = json.loads(run(python, script, tmp_path, text, env=environment))
    assert results == {"bytes": True, "words": True, "one": True, "lines": True}

    command = [python, "-m", "reshard.tokens", tmp_path / "bytes", text, tmp_path / "once.bin"]
    run(*command, env=environment)
    assert 2 * (tmp_path / "once.bin").read_bytes() == (tmp_path / "bytes/twice.bin").read_bytes()
    again = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert again.returncode == 2
    assert "once.bin exists" in again.stderr
