"""The demo's clients: scikit-learn's bundled handwritten digits (UCI's optdigits), written as svmlight files."""

import csv
import gzip
import importlib.metadata
import pathlib

from program.outputs import durable

_TRAIN_CLIENTS, _TEST_CLIENTS = 20, 5


def write_digits(folder: pathlib.Path) -> tuple[str, str]:
    """The folders of the training and the test clients. Every fifth digit is for testing."""
    if not folder.exists():
        # Importing scikit-learn, for its `load_digits`, would take a second.
        source = importlib.metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
        with gzip.open(str(source), "rt") as rows:
            lines = [
                " ".join([digit, *(f"{index}:{value}" for index, value in enumerate(image, 1) if value != "0")]) + "\n"
                for *image, digit in csv.reader(rows)
            ]
        train = [line for number, line in enumerate(lines) if number % 5 != 4]
        with durable.replacing_folder(folder) as new, durable.writing(folder):
            for name, part, count in ("train", train, _TRAIN_CLIENTS), ("test", lines[4::5], _TEST_CLIENTS):
                (new / name).mkdir()
                for client in range(count):
                    (new / name / f"client_{client:02d}.svm").write_text("".join(part[client::count]))
    return str(folder / "train"), str(folder / "test")
