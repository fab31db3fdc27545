"""Stores a small run's checkpoint and model in the test suite, which must then keep reading them.

    python -m tools.store_formats tests/program/outputs/stored/NAME

Add a folder when a format changes, and keep the earlier ones.
"""

import pathlib
import shutil
import subprocess
import sys
import tempfile

FLAGS = ["--total_rounds=4", "--server_schedule=constant", "--keep_checkpoints=1"]


def main(target: pathlib.Path) -> None:
    clients = target / "clients"
    clients.mkdir(parents=True)
    for client in range(1, 5):
        sizes = range(client, 120, 4)  # Enough rows for `auto` to train its networks.
        (clients / f"{client}.svm").write_text("".join(f"1 1:{n / 20} 3:1\n-1 2:{n / 20} 3:1\n" for n in sizes))
    with tempfile.TemporaryDirectory() as output:
        places = [f"--train_data={clients}", f"--output_dir={output}"]
        subprocess.run([sys.executable, "-m", "program.main", *places, *FLAGS], check=True)
        for name in ("checkpoints", "model"):
            shutil.copytree(pathlib.Path(output, name), target / name)
    (target / "flags.txt").write_text("\n".join(FLAGS) + "\n")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
