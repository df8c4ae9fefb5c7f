"""Label each row of a CSV file, with probabilities: python examples/label_rows.py reviews.csv text positive negative"""

import argparse
import csv
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ovenbird import Engine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("column", help="the column that holds the text")
parser.add_argument("labels", nargs="+")
parser.add_argument("--question", default="Which label fits this text?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
arguments = parser.parse_args()

with arguments.file.open(encoding="utf-8-sig", newline="") as file:
    reader = csv.DictReader(file, restval="")
    columns = reader.fieldnames or []
    rows = list(reader)
if arguments.column not in columns:
    parser.error(f"{arguments.file} has no column {arguments.column!r}, but {columns}")

task = f"{arguments.question} Answer with one word: {' or '.join(arguments.labels)}."


def probabilities_of(row):
    # The task comes first, so it is computed once for the whole file. Each row is computed once for all labels.
    question = f"{task}\n\n{row[arguments.column]}"
    return engine.choose([{"role": "user", "content": question}], arguments.labels)


writer = csv.writer(sys.stdout, lineterminator="\n")
writer.writerow([*columns, "label", *(f"p({label})" for label in arguments.labels)])
with Engine(arguments.model) as engine, ThreadPoolExecutor(16) as threads:  # their rows share each pass of the model
    for row, probabilities in zip(rows, threads.map(probabilities_of, rows), strict=True):
        best = max(probabilities, key=probabilities.get)
        writer.writerow([*map(row.get, columns), best, *(f"{value:.4f}" for value in probabilities.values())])
