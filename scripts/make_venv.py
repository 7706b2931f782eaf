"""Create or update a virtual environment of this checkout: the slow path of venv.sh."""

import fcntl
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run_command(*command: str | Path) -> None:
    """Run `command`. If it fails, print its output and exit."""
    process = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if process.returncode:
        sys.stderr.buffer.write(process.stdout)
        sys.exit("The virtual environment could not be set up. Correct the above and run the command again.")


def main(directory: str, group: str) -> None:
    venv = ROOT / directory
    python, checkout, installed = venv / "bin/python", venv / "checkout", venv / f"{group}.installed"
    lock = ROOT / "requirements" / f"{group}.txt"
    pins = lock.read_text()

    with open(ROOT / f"{directory}.lock", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        # An environment contains absolute paths, so one that was moved or copied is recreated.
        moved = checkout.exists() and checkout.read_text() != f"{ROOT}\n"
        usable = python.exists() and (venv / "bin/pip").exists() and not moved
        if usable and checkout.exists() and installed.exists() and installed.read_text() == pins:
            return
        print(f"Setting up {venv} from {lock.relative_to(ROOT)}. This happens once.", file=sys.stderr)
        if not usable:
            # Tests run the environment as other users, who may be unable to follow a link to the interpreter.
            run_command(Path(sys.executable).resolve(), "-I", "-m", "venv", "--clear", venv)
        run_command(python, "-I", "-m", "pip", "install", "--requirement", lock, "--editable", ".")
        checkout.write_text(f"{ROOT}\n")
        installed.write_text(pins)


if __name__ == "__main__":
    main(*sys.argv[1:])
