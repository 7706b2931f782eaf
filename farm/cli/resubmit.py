"""`farm resubmit`."""

from farm.cli.options import Options, with_options
from farm.cli.selection import FilterOptions, Selectors, connect, with_filters
from farm.cli.submit import DryRun, Wait, submit_or_preview
from farm.model.job.options import OPTIONS, RESUBMIT_OPTIONS


@with_options(option for option in OPTIONS.values() if option.name in RESUBMIT_OPTIONS)
@with_filters
def resubmit_job(
    filters: FilterOptions,
    options: Options,
    selectors: Selectors = None,
    wait: Wait = False,
    dry_run: DryRun = False,
) -> None:
    """Submit a new job with the tasks of an old one, and print its id.

    The tasks keep their commands, scripts, parameters, indices, directory and environment, whatever their
    state. The options replace those of the old job.

    Examples:
        farm resubmit 12
        farm resubmit 12 --state cancelled --time 4h
        farm resubmit 12 --skip-done
    """
    client = connect()
    spec = filters.select_required(selectors, client).build_spec(**options)
    submit_or_preview(client, spec, wait=wait, dry_run=dry_run)
