"""Holds back every fourth wine."""

import os
from pathlib import Path

pfs = Path(os.environ["PFS"])
_header, *rows = (pfs / "wine/wine.csv").read_text().splitlines()
(pfs / "out/valid.csv").write_text("\n".join(rows[::4]))
del rows[::4]
(pfs / "out/train.csv").write_text("\n".join(rows))
