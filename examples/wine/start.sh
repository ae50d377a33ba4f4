#!/bin/sh
# Commits the data and the parameters, and starts the pipelines.
set -eu
tusk create repo wine
tusk create repo params
python3 code/export.py | tusk put file wine@master:/wine.csv
tusk put file -r params@master:/ -f params
tusk apply -f pipelines.yaml
tusk wait commit best@master
tusk get file best@master:/score.json
