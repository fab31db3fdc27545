"""Trains a model across clients who each keep an svmlight file. The same command resumes it.

    python -m program.main --train_data=DATA --test_data=DATA --output_dir=DIR

DATA is a folder (one client a file), a glob, one file, or a manifest CSV. With no data it trains on bundled digits.
--flagfile=FILE reads flags from a file, one a line.
"""

from program import cli, program
from program.settings import Settings


def _train(settings: Settings) -> None:
    print(program.run(settings).closing_message())


def main() -> None:
    cli.run(Settings, _train, __doc__)


if __name__ == "__main__":
    main()
