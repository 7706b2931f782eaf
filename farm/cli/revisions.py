"""`farm retry` and `farm alter`, which take some of submit's options."""

from farm.cli.changes import DryRun, report_change
from farm.cli.options import Options, with_options
from farm.cli.selection import FilterOptions, Selectors, with_filters
from farm.errors import InputError
from farm.model.job.options import OPTIONS

_with_alterable = with_options(option for option in OPTIONS.values() if option.alterable)


@_with_alterable
@with_filters
def retry_tasks(
    filters: FilterOptions, options: Options, selectors: Selectors = None, dry_run: DryRun = False
) -> None:
    """Requeue failed tasks, optionally with different resources.

    `--state` selects tasks in other states. Tasks that were skipped because of the retried ones become
    pending again, and every earlier attempt keeps its record and output.

    Examples:
        farm retry 12
        farm retry 12 --reason memory --mem 16G
    """
    selection = filters.select_required(selectors)
    change = selection.retry(dry_run=dry_run, **options)
    report_change(selection, change, "retry", "Retrying", dry_run=dry_run)


@_with_alterable
@with_filters
def alter_tasks(
    filters: FilterOptions, options: Options, selectors: Selectors = None, dry_run: DryRun = False
) -> None:
    """Change the resources, walltime, placement or priority of pending tasks.

    `--time` also extends the time limit of running tasks. It never shortens it.

    Examples:
        farm alter 12 --priority 10
        farm alter 12:align --max-running 20 --exclude calc3
    """
    if not options:
        raise InputError("say what to alter, as in --priority 10; `farm alter --help` lists the options")
    selection = filters.select_required(selectors)
    change = selection.alter(dry_run=dry_run, **options)
    report_change(selection, change, "alter", "Altered", dry_run=dry_run)
