"""farm's equivalents of the commands and options that users know from other schedulers."""


def _expand_names(table: dict[str, str]) -> dict[str, str]:
    return {name: equivalent for names, equivalent in table.items() for name in names.split()}


COMMAND_EQUIVALENTS = _expand_names(
    {
        "kill delete del rm stop abort bkill": "farm cancel",
        "queue jobs list ls ps stat bjobs": "farm status",
        "history": "farm status --all",
        "top watch": "farm status --watch",
        "log output cat": "farm logs",
        "tail": "farm logs --tail N",
        "info describe inspect": "farm show",
        "requeue rerun": "farm retry",
        "update modify": "farm alter",
        "sub batch bsub": "farm submit",
        "hosts workers partitions": "farm nodes",
    }
)
OPTION_EQUIVALENTS = _expand_names(
    {
        "--mail-user -M": "--notify ADDRESS",
        "--mail-type": "--notify-on end,fail,start",
        "--dependency --depend -d": "--after JOB, or --after-any, --after-fail or --after-each",
        "--partition --queue --constraint -p -q": "--group GROUP",
        "--job-name -J": "--name NAME",
        "--cpus-per-task --ncpus --cores --threads": "--cpus N",
        "--memory --mem-per-cpu": "--mem SIZE, for the whole task",
        "--walltime --timeout": "--time DURATION",
        "--gres --gpu --gpus-per-task": "--gpus N",
        "--licenses": "--resource NAME=N",
        "--nodelist -w": "--node NODES",
        "--output": "--stdout FILE",
        "--error": "--stderr FILE",
        "--chdir --workdir": "--cwd DIR",
        "--export": "--env NAME=VALUE",
        "--wrap": "--shell LINE",
        "--nice": "--priority N",
        "--no-requeue": "--no-rerun",
        "--test-only": "--dry-run",
    }
)
"""Each value starts with farm's flag."""
