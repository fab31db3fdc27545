"""Ranks a shop's products by what the query asks for: python examples/ranking/run.py NEW_DIR

The data is made up here. A query wants cheap, great or new products, and only its text says which, so the model must
combine `query_text` with each product's price, rating and freshness. That takes the MLP: in a linear model the text
adds the same amount to every product of a query. Test queries say "cheapest" where training said "cheap" or
"cheaper", and the custom function makes those one token.
"""

import pathlib
import subprocess
import sys

import numpy as np

HERE = pathlib.Path(__file__).parent
WISHES = ("cheap", "great", "new")
THINGS = ("shoes", "desk lamp", "tent", "Coffee beans")


def write_queries(path: pathlib.Path, count: int, endings: list[str], rng: np.random.Generator) -> None:
    lines = []
    for qid in range(count):
        wish = rng.integers(len(WISHES))
        text = f"{WISHES[wish].title()}{rng.choice(endings)} {rng.choice(THINGS)}!"
        price = np.exp(rng.uniform(1, 6, 8))
        rating, freshness = rng.uniform(-1, 1, 8), rng.uniform(-1, 1, 8)
        order = np.argsort(np.argsort([price, -rating, -freshness][wish]))
        for row, relevance in enumerate(np.maximum(3 - order, 0)):
            features = f"1:{price[row]:.2f} 2:{rating[row]:.2f} 3:{freshness[row]:.2f}"
            lines.append(f'{relevance} qid:{qid} {features} # query_text="{text}" product=P{rng.integers(1000)}\n')
    path.write_text("".join(lines))


def run(command: str, **flags: object) -> None:
    words = ["-m", f"program.{command}", *(f"--{name}={value}" for name, value in flags.items())]
    print("python", *words, flush=True)
    subprocess.run([sys.executable, *words], check=True)


def main(folder: pathlib.Path) -> None:
    rng = np.random.default_rng(0)
    (folder / "train").mkdir(parents=True, exist_ok=True)
    for shop in range(20):
        write_queries(folder / "train" / f"shop_{shop:02d}.svm", 20, ["", "er"], rng)
    write_queries(folder / "test.svm", 100, ["est"], rng)
    run(
        "main",
        train_data=folder / "train",
        test_data=folder / "test.svm",
        output_dir=folder / "out",
        model="mlp",
        feature_config=HERE / "feature_config.yaml",
        preprocessing_fns=HERE / "functions.py",
    )
    run("predict", model=folder / "out" / "model", data=folder / "test.svm", output=folder / "scores.csv")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(pathlib.Path(sys.argv[1]))
