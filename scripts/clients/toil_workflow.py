"""A Toil workflow of one job, which records its farm job id and then sleeps for `--seconds`."""

import os
import time
from pathlib import Path

from toil.common import Toil
from toil.job import Job


def record_job_id(path, seconds):
    Path(path).write_text(os.environ["FARM_JOB"])
    time.sleep(seconds)
    return os.environ["FARM_JOB"]


if __name__ == "__main__":
    parser = Job.Runner.getDefaultArgumentParser()
    parser.add_argument("--seconds", type=int, default=0)
    options = parser.parse_args()
    job = Job.wrapFn(record_job_id, os.path.abspath("job.txt"), options.seconds, memory="1G", disk="1M")
    with Toil(options) as workflow:
        print(workflow.start(job))
