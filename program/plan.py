"""Writes the initial state and the round in the forms that production TFF platforms take.

    python -m program.plan --train_data=SAMPLE --output_dir=DIR

The width, labels, scales and rates come from one pass over SAMPLE, on this host. The model and training flags are
those of program.main. The cryptography behind --secure_sum is the platform's: no runtime here provides it.
"""

import asyncio
import json
import pathlib

import attrs

from program import cli, flags, settings
from program.outputs import durable
from program.runtimes.selection import open_runtime
from program_logic import errors, job


@attrs.frozen
class Plan:
    train_data: str | None = flags.path("Clients like those on the platform: a folder, glob, file or manifest.")
    output_dir: str | None = flags.path("A new or empty folder for the plan.")
    secure_sum: bool = flags.switch(False, "Quantise what clients send, and add it with federated_secure_sum.")
    secure_sum_bound: float = flags.number(2.0**14, "Where a coordinate of a client's rows * update is clipped.")
    total_rounds: int = flags.integer(200, "The rounds that the platform will run, for the server's schedule.")
    seed: int = flags.integer(0, "Fixes shuffles and initial weights.", 0, 2**63 - 1)
    reading: job.Reading = attrs.field(factory=job.Reading)
    model: job.Model = attrs.field(factory=job.Model)
    tuning: job.Tuning = attrs.field(factory=job.Tuning)

    def __attrs_post_init__(self) -> None:
        if not self.train_data or not self.output_dir:
            raise errors.UserError("give --train_data=SAMPLE and --output_dir=DIR.")
        if self.reading.label_column:
            raise errors.UserError(
                "A plan cannot carry `label_column`: pandas reads CSV files, and a platform runs only the plan's "
                "TensorFlow graphs. Give it svmlight clients."
            )


def write_plan(plan: Plan) -> None:
    output = pathlib.Path(plan.output_dir or "").resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise errors.UserError(f"{plan.output_dir} is not an empty folder. Remove it, or name another --output_dir.")
    files = _build(plan)
    durable.make_folder(output.parent)
    with durable.replacing_folder(output) as folder:
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    print(f"Wrote the plan to {plan.output_dir}")


def _build(plan: Plan) -> dict[str, bytes]:
    rounds, bound = job.Rounds(plan.total_rounds, plan.seed), plan.secure_sum_bound if plan.secure_sum else None
    if plan.model.validation_fraction:
        raise errors.UserError("A plan is one round, and so takes no `validation_fraction`.")
    # A platform chooses its own cohorts and validates nothing, so its clients train one model by local epochs.
    model = attrs.evolve(plan.model, model="linear") if plan.model.model == "auto" else plan.model
    tuning = attrs.evolve(plan.tuning, client_epochs=plan.tuning.client_epochs or 1)
    asked = job.Job(plan.reading, model, tuning, rounds, secure_sum_bound=bound).with_files()
    with open_runtime(settings.Runtime()) as runtime:
        source = runtime.source(runtime.list_clients(plan.train_data))

        from program_logic import processes
        from program_logic.computations import forms

        completed, start = asyncio.run(processes.complete_job(asked, source))
        process = processes.build_processes(completed, start, use_xla=False).training
        files = forms.serialise_plan(process, process.initialize())
    return {**files, "recipe.json": json.dumps(completed.to_json()["recipe"], indent=2).encode()}


def main() -> None:
    cli.run(Plan, write_plan, __doc__)


if __name__ == "__main__":
    main()
