"""Scores svmlight or CSV files with a released model, and writes a CSV row for each example, in order.

Usage: python -m program.predict --model=OUTPUT_DIR/model --data=FILE --output=CSV
"""

import os
import pathlib
from typing import Any

import attrs

from program import cli, flags
from program.outputs import durable
from program_logic import errors
from program_logic.options import split_list


@attrs.frozen
class Options:
    model: str | None = flags.path("The released model: the folder OUTPUT_DIR/model.")
    data: str | None = flags.path("A file of any size, packed or not, or a folder of them. Rows need no labels.")
    output: str | None = flags.path("The CSV file. It is replaced only once every row is scored.")
    weighted_labels: bool | None = flags.switch(None, "Rows begin with LABEL:WEIGHT. By default, as in training.")
    keep_columns: str | None = flags.text(None, "Columns of a CSV file to copy to the output, with commas between.")
    missing_values: str | None = flags.text(None, "What else stands for a missing cell in a CSV file, such as -999.")
    on_mismatch: str = flags.choice(["stop", "ignore"], "What to do about a file that plainly does not fit the model.")


def predict(model: str, data: str, output: str, **reading: Any) -> int:
    """Writes `output` whole or not at all, and returns the number of rows. `reading` is for `Predictor`."""
    target = _check_paths(pathlib.Path(data), pathlib.Path(output))
    from program_logic.models.released import prediction

    predictor = prediction.Predictor(model, **reading)
    durable.make_folder(target.parent)
    with durable.replacing_file(target) as stream:
        return predictor.write_csv(data, stream.write)


def _check_paths(data: pathlib.Path, output: pathlib.Path) -> pathlib.Path:
    if not os.access(data, os.R_OK):
        raise errors.UserError(f"{data} is missing or cannot be read.")
    if output.exists() and not output.is_file():
        raise errors.UserError(f"{output} is not an ordinary file; --output takes the path of a CSV file.")
    if output.exists() and output.samefile(data):
        raise errors.UserError("--output is the same file as --data, and would replace it.")
    if output.exists() and data.is_dir() and any(each.exists() and each.samefile(output) for each in data.iterdir()):
        raise errors.UserError("--output is one of the files in --data, and would replace it.")
    return output.resolve()  # A link keeps pointing at the result.


def _command(options: Options) -> None:
    if not (options.model and options.data and options.output):
        raise errors.UserError("give --model=OUTPUT_DIR/model, --data=FILE and --output=CSV.")
    rows = predict(
        options.model,
        options.data,
        options.output,
        weighted_labels=options.weighted_labels,
        ignore_mismatch=options.on_mismatch == "ignore",
        keep_columns=split_list(options.keep_columns),
        missing_values=split_list(options.missing_values),
    )
    print(f"Wrote {rows:,} {'row' if rows == 1 else 'rows'} to {options.output}")


def main() -> None:
    cli.run(Options, _command, __doc__)


if __name__ == "__main__":
    main()
