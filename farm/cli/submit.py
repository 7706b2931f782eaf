"""`farm submit`."""

from typing import Annotated

import typer

from farm.cli.declaration import with_context_settings
from farm.cli.options import Options, with_options
from farm.cli.selection import connect
from farm.cli.specification import CommandArguments, build_job_spec
from farm.display.warnings import print_warning
from farm.model.job.options import OPTIONS
from farm.model.job.spec import JobSpec
lazy from farm import Client, Job
lazy from farm.cli.wait import wait_for_selection
lazy from farm.display.steps import write_preview

Wait = Annotated[bool, typer.Option("--wait", help="Wait for the job and exit with its outcome.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Only show the count and the first and last commands, as job 0.")
]


@with_context_settings(allow_interspersed_args=False)
@with_options(OPTIONS.values())
def submit_job(
    ctx: typer.Context,
    options: Options,
    arguments: CommandArguments = None,
    wait: Wait = False,
    dry_run: DryRun = False,
) -> None:
    """Submit a batch job and print its id.

    The command after `--` runs without a shell. A script is copied at submission, so later edits do not
    affect the job. A file that ends in `.toml` is a job file. In a sweep, `{index}`, `{job}` and each
    `{parameter}` are substituted.

    Examples:
        farm submit --array 1-1000 --time 10m -- ./simulate --seed {index}
        farm submit --grid lr=1e-4,1e-3 --grid seed=1,2,3 --gpus 1 train.sh {lr} {seed}
        farm submit --glob f='in/*.fq' --shell 'gzip < {f} > {f}.gz'
        farm submit pipeline.toml
    """
    spec = build_job_spec(ctx, arguments, options)
    submit_or_preview(connect(), spec, wait=wait, dry_run=dry_run)


def submit_or_preview(client: Client, spec: JobSpec, *, wait: bool, dry_run: bool) -> None:
    """Submit `spec` and print the job's id or, with `dry_run`, print a preview."""
    if dry_run:
        write_preview(spec, client.preview(spec))
        return
    job = submit_spec(client, spec)
    print(job.id, flush=True)
    if wait:
        wait_for_selection(job)


def submit_spec(client: Client, spec: JobSpec) -> Job:
    """Submit `spec` and print the farm's warnings about it."""
    job = client.submit_spec(spec)
    for warning in job.warnings:
        print_warning(warning)
    return job
