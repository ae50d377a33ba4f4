"""Prints the Wine data set as CSV."""

import csv
import sys

from sklearn.datasets import load_wine

wine = load_wine()
table = csv.writer(sys.stdout, lineterminator="\n")
table.writerow([*wine.feature_names, "variety"])
table.writerows([*row, variety] for row, variety in zip(wine.data, wine.target, strict=True))
