"""Scores an svmlight file with a released model, and writes a CSV row for each example, in order.

Usage: python -m program.predict --model=OUTPUT_DIR/model --data=FILE --output=CSV
"""

import os
import pathlib

import attrs

from program import cli, flags
from program.outputs import durable
from program_logic import errors


@attrs.frozen
class Options:
    model: str | None = flags.path("The released model: the folder OUTPUT_DIR/model.")
    data: str | None = flags.path("An svmlight file of any size: plain, gzip, bzip2 or xz. It needs no labels.")
    output: str | None = flags.path("The CSV file. It is replaced only once every row is scored.")


def predict(model: str, data: str, output: str) -> int:
    """Writes `output` whole or not at all, and returns the number of rows."""
    target = _check_paths(pathlib.Path(data), pathlib.Path(output))
    from program_logic.models.released import prediction

    predictor = prediction.Predictor(model)
    durable.make_folder(target.parent)
    with durable.replacing_file(target) as stream:
        return predictor.write_csv(data, stream.write)


def _check_paths(data: pathlib.Path, output: pathlib.Path) -> pathlib.Path:
    if data.is_dir() or not os.access(data, os.R_OK):
        cause = "is a folder; --data takes one file" if data.is_dir() else "is missing or cannot be read"
        raise errors.UserError(f"{data} {cause}.")
    if output.exists() and not output.is_file():
        raise errors.UserError(f"{output} is not an ordinary file; --output takes the path of a CSV file.")
    if output.exists() and output.samefile(data):
        raise errors.UserError("--output is the same file as --data, and would replace it.")
    return output.resolve()  # A link keeps pointing at the result.


def _command(options: Options) -> None:
    if not (options.model and options.data and options.output):
        raise errors.UserError("give --model=OUTPUT_DIR/model, --data=FILE and --output=CSV.")
    rows = predict(options.model, options.data, options.output)
    print(f"Wrote {rows:,} {'row' if rows == 1 else 'rows'} to {options.output}")


def main() -> None:
    cli.run(Options, _command, __doc__)


if __name__ == "__main__":
    main()
