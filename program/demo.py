"""The demo's clients: scikit-learn's bundled handwritten digits (UCI's optdigits), written as svmlight files."""

import pathlib

from program.outputs import durable

_TRAIN_CLIENTS, _TEST_CLIENTS = 20, 5


def write_digits(folder: pathlib.Path) -> tuple[str, str]:
    """The folders of the training and the test clients. Every fifth digit is for testing."""
    if not folder.exists():
        from sklearn import datasets

        images, digits = datasets.load_digits(return_X_y=True)
        lines = [
            " ".join([str(digit), *(f"{index}:{value:g}" for index, value in enumerate(image, 1) if value)]) + "\n"
            for image, digit in zip(images.tolist(), digits, strict=True)
        ]
        train = [line for number, line in enumerate(lines) if number % 5 != 4]
        with durable.replacing_folder(folder) as new, durable.writing(folder):
            for name, part, count in ("train", train, _TRAIN_CLIENTS), ("test", lines[4::5], _TEST_CLIENTS):
                (new / name).mkdir()
                for client in range(count):
                    (new / name / f"client_{client:02d}.svm").write_text("".join(part[client::count]))
    return str(folder / "train"), str(folder / "test")
