"""The `fedlight` command, also run as `python -m program`: it hands over to a subcommand's `main`."""

import importlib
import importlib.metadata
import sys

# Name: (module, job).
COMMANDS = {
    "train": ("main", "Train, or resume. Also named `main`."),
    "demo": ("main", "Train on the bundled digits, as `train` does with no data flags."),
    "partition": ("partition", "Split one file into clients."),
    "stats": ("stats", "Describe a population, as JSON, without collecting its rows."),
    "predict": ("predict", "Score a file with a released model."),
    "evaluate": ("evaluate", "Score released models on any clients, without collecting their rows."),
    "export": ("export", "Write a released model for ONNX Runtime or LIBLINEAR."),
    "worker": ("worker", "Serve one host's clients to a coordinator."),
    "audit": ("audit", "Verify a worker's audit log, and sum it up by job."),
    "certificates": ("certificates", "Make the certificates for a coordinator and its workers."),
    "plan": ("plan", "Write the round in the form that production TFF platforms take."),
}


def main() -> None:
    name = sys.argv.pop(1) if sys.argv[1:] else "--help"
    name = "train" if name == "main" else name
    if name in ("-h", "--help", "help"):
        print(_usage())
    elif name == "--version":
        print("fedlight", importlib.metadata.version("fedlight"))
    elif name in COMMANDS:
        importlib.import_module(f"program.{COMMANDS[name][0]}").main()
    else:
        sys.exit(f"error: {name!r} is not a command.\n\n{_usage()}")


def _usage() -> str:
    jobs = "\n".join(f"  {name:<14}{job}" for name, (_, job) in COMMANDS.items())
    return f"usage: fedlight COMMAND [--FLAG=VALUE ...]\n\n{jobs}\n\n`fedlight COMMAND --help` lists a command's flags."


if __name__ == "__main__":
    main()
