"""A mock of the Slurm, Grid Engine and PBS commands that autoscaling uses.

As a script, it takes the state directory, the provider, and a command with its arguments.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path


class MockScheduler:
    """The state of a mock scheduler. The files `fail` and `fail_after_submit` make its submissions fail."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def install_commands(self, provider):
        self.directory.mkdir()
        for name in ("sbatch", "squeue", "scancel") if provider == "slurm" else ("qsub", "qstat", "qdel"):
            command = shlex.join([sys.executable, "-IS", __file__, str(self.directory), provider, name])
            (self.directory / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (self.directory / name).chmod(0o755)

    def read_jobs(self):
        """Return every job that was ever submitted, by id."""
        return {path.stem: json.loads(path.read_text()) for path in sorted(self.directory.glob("*.job"))}

    def read_active_jobs(self):
        jobs = self.read_jobs()
        return {key: job for key, job in jobs.items() if not (self.directory / f"{key}.ended").exists()}

    def end_job(self, job_id):
        (self.directory / f"{job_id}.ended").touch()

    def run_job(self, job_id):
        """Run the job's script to its end, in an environment without farm's variables."""
        script = self.read_jobs()[job_id]["script"]
        subprocess.run(["/bin/sh", "-c", script], env={"PATH": os.defpath}, check=True, timeout=60)
        self.end_job(job_id)

    def submit_job(self, arguments):
        if (self.directory / "fail").exists():
            sys.exit("error: invalid partition specified")
        job_id = str(100 + len(self.read_jobs()))
        name = arguments[-1].removeprefix("--job-name=")
        job = {
            "name": name,
            "arguments": arguments,
            "script": sys.stdin.read(),
            "environment": dict(os.environ),
        }
        (self.directory / "new").write_text(json.dumps(job))
        (self.directory / "new").rename(self.directory / f"{job_id}.job")
        if (self.directory / "fail_after_submit").exists():
            (self.directory / "fail_after_submit").unlink()
            sys.exit("error: socket timed out")
        print(job_id)

    def print_queue(self, provider):
        row_format = {
            "slurm": "{} PENDING {}\n",
            "pbs": "Job Id: {}\n    Job_Name = {}\n    job_state = Q\n\n",
            "gridengine": '<job_list state="pending"><JB_job_number>{}</JB_job_number><JB_name>{}</JB_name>'
            "<state>qw</state></job_list>",
        }[provider]
        jobs = {"7": {"name": "unrelated"}} | self.read_active_jobs()
        rows = "".join(row_format.format(job_id, job["name"]) for job_id, job in jobs.items())
        print(f"<job_info>{rows}</job_info>" if provider == "gridengine" else rows)


if __name__ == "__main__":
    directory, provider, command, *arguments = sys.argv[1:]
    scheduler = MockScheduler(directory)
    if command in ("sbatch", "qsub"):
        scheduler.submit_job(arguments)
    elif command in ("squeue", "qstat"):
        scheduler.print_queue(provider)
    else:
        scheduler.end_job(arguments[0])
