"""What a release has stored. The samples are never changed or made again.

The converted model has random weights, and its files' facts are in `converted-v1.json`.
"""

from pathlib import Path

import pytest

SAMPLES = Path(__file__).parent / "samples"
CONVERTED = SAMPLES / "converted-v1.gguf"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path))
    return tmp_path
