"""What a user runs: flags, wiring, and whatever depends on where the program runs."""

from typing import Any

from program import support

support.check()


def train(**flags: Any) -> dict[str, Any]:
    """Does what `python -m program.main` does, also in a notebook.

    Args:
      **flags: The command's flags, such as `train_data="clients", output_dir="out", shuffle=False`.

    Returns:
      What summary.json holds.

    Raises:
      program_logic.UserError: For whatever the command reports as an error.
    """
    from program import cli, program, settings
    from program_logic import options

    cli.configure_tensorflow()
    try:
        return program.run(options.build(settings.Settings, flags)).read_summary()
    except SystemExit:  # A signal ends the run, but not the caller's process.
        raise KeyboardInterrupt from None
