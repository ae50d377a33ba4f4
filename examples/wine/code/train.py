"""Trains and scores one model for each datum of the stream."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def train(data: Path, params: Path, out: Path) -> None:
    known, unseen = (np.loadtxt(data / name, delimiter=",") for name in ["train.csv", "valid.csv"])
    chosen = json.loads(params.read_text())
    model = make_pipeline(StandardScaler(), KNeighborsClassifier(**chosen))
    model.fit(known[:, :-1], known[:, -1])
    score = chosen | {"accuracy": model.score(unseen[:, :-1], unseen[:, -1])}
    print(score)
    out.mkdir()
    (out / "model.pickle").write_bytes(pickle.dumps(model))
    (out / "score.json").write_text(json.dumps(score))


with open(os.environ["TUSK_DATUMS"]) as datums, open(os.environ["TUSK_RESULTS"], "w") as results:
    for datum in map(json.loads, datums):
        params = Path(datum["params"])
        train(Path(datum["prepare"]), params, Path(datum["PFS"], "out", params.stem))
        print("ok", file=results, flush=True)
