"""Writes a released model in a format that needs no TensorFlow.

Usage: python -m program.export --model=OUTPUT_DIR/model --format=onnx --output=model.onnx
"""

import logging
import pathlib

import attrs

from program import cli
from program.outputs import durable
from program_logic import errors, options
from program_logic.job import Reading

log = logging.getLogger("fedlight")


@attrs.frozen
class Options:
    model: str | None = options.path("The released model: the folder OUTPUT_DIR/model.")
    format: str = options.choice(["onnx", "liblinear"], "For ONNX Runtime or, if it is linear, LIBLINEAR's predict.")
    output: str | None = options.path("The file to write.")
    head: str | None = options.text(None, "For a model with a Keras head, the FILE.py:FN that it was trained with.")


def export(asked: Options) -> None:
    """Writes the file whole or not at all. Raises `UserError` for a model that the format cannot hold."""
    if not (asked.model and asked.output):
        raise errors.UserError("give --model=OUTPUT_DIR/model and --output=FILE.")
    target = pathlib.Path(asked.output).resolve()  # A link keeps pointing at the result.
    if target.exists() and not target.is_file():
        raise errors.UserError(f"{asked.output} is not an ordinary file; --output takes the path of a file.")
    if target.exists() and target.is_relative_to(pathlib.Path(asked.model).resolve()) and not _is_export(target):
        raise errors.UserError(f"{asked.output} is a part of the model, and --output would replace it.")
    from program_logic.review import released  # It imports TensorFlow.

    if custom := released.custom_functions(asked.model):
        raise errors.UserError(f"the custom function {custom[0]} cannot be exported. Serve the SavedModel instead.")
    built, weights = released.load(asked.model, Reading(), asked.head)
    if asked.format == "onnx":
        from program_logic.models.export import onnx_graph

        logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)  # What it cannot convert is raised.
        content = onnx_graph.to_onnx(built.model, weights).SerializeToString()
    else:
        from program_logic.models.export import linear

        content = "".join(linear.liblinear_lines(built.model, weights)).encode()
        if built.model.spec.dense_columns or built.model.spec.sparse_scaling == "clipped":
            log.warning(
                "LIBLINEAR clips no outliers, so it scores values past the bounds in coefficients.csv as they are."
            )
    durable.make_folder(target.parent)
    durable.write_file(target, content)


def _is_export(path: pathlib.Path) -> bool:
    return not (path.suffix in (".pb", ".json") or path.name.startswith("variables."))


def _command(asked: Options) -> None:
    export(asked)
    print(f"Wrote {asked.output}")


def main() -> None:
    cli.run(Options, _command, __doc__)


if __name__ == "__main__":
    main()
