"""Copies the best model to the output."""

import json
import os
import shutil
from pathlib import Path


def accuracy(model: Path) -> float:
    return float(json.loads((model / "score.json").read_text())["accuracy"])


pfs = Path(os.environ["PFS"])
shutil.copytree(
    max(sorted((pfs / "sweep").iterdir()), key=accuracy), pfs / "out", dirs_exist_ok=True
)
