"""Scores released models on clients, without collecting their rows, and prints the result as JSON.

Usage: python -m program.evaluate --model=OUTPUT_DIR/model --data=DATA [--output=report.html]

DATA is a folder (one client a file), a glob, one file, or a manifest CSV. A model remembers how its columns are made,
so it needs no --num_features, --hash_buckets or --feature_config. Repeat --model to set several side by side.
"""

import asyncio
import json
import pathlib
from typing import Any

import attrs

from program import cli, flags, settings
from program.outputs import durable
from program.runtimes.selection import open_runtime
from program_logic import errors, options
from program_logic.job import Reading


@attrs.frozen
class Options:
    model: tuple[str, ...] = options.paths("A released model: the folder OUTPUT_DIR/model.")
    data: str | None = options.path("The clients: a folder, a glob, one file or a manifest CSV.")
    output: str | None = options.path("Also write a report to this HTML file.")
    head: str | None = options.text(None, "For a model with a Keras head, the FILE.py:FN that it was trained with.")
    reading: Reading = attrs.field(factory=Reading)
    runtime: settings.Runtime = attrs.field(factory=settings.Runtime)


def evaluate(asked: Options) -> dict[str, Any]:
    """What the command prints: one model's result or, for several, their results by path under "models"."""
    if not (asked.model and asked.data):
        raise errors.UserError("give --model=OUTPUT_DIR/model and --data=DATA.")
    if asked.output and not asked.output.lower().endswith((".html", ".htm")):
        raise errors.UserError(f"--output is the report, and must end in .html, unlike {asked.output}.")
    with open_runtime(asked.runtime) as runtime:
        from program_logic.models.released import model_files  # It imports TensorFlow.

        clients = runtime.list_clients(asked.data, bool(model_files.read_record(asked.model[0]).features.get("table")))
        from program.outputs import managers, releases, report
        from program_logic.review import findings, released

        source, reviewed = runtime.source(clients), {}
        for path in asked.model:
            built, weights = released.load(path, asked.reading, asked.head)
            reviewed[path] = asyncio.run(findings.review_released(built, weights, source))
    if asked.output:
        target = pathlib.Path(asked.output).resolve()  # A link keeps pointing at the result.
        durable.make_folder(target.parent)
        with durable.replacing_path(target) as temporary:
            report.write_evaluation(temporary, reviewed, ["python", "-m", "program.evaluate", *flags.words(asked)])
    printed = {
        path: {"task": found.model.spec.task, **releases.json_scores(found.scores), **managers.json_findings(found)}
        for path, found in reviewed.items()
    }
    return {"models": printed} if len(printed) > 1 else printed[asked.model[0]]


def main() -> None:
    cli.run(Options, lambda asked: print(json.dumps(evaluate(asked), indent=2)), __doc__)


if __name__ == "__main__":
    main()
