"""The qselect of TORQUE and PBS Pro."""

from farm import Client
from farm.dialects import rows
from farm.dialects.pbs.status import Entry, convert_to_pro_state, list_entries
from farm.dialects.syntax import ParsedOptions, Syntax, UsageError

SYNTAX = Syntax(
    "getopt",
    "-s= -u= -N= -q= -A= -r= -x -H -J",
    ignored="-T -e",
    rejected={"-a= -c= -h= -l= -p= -P= -t=": "filter the output of `qstat -f -F json`"},
)
_STATE_LETTERS = "BCEFHMQRSTUWX"


def qselect(args: list[str]) -> int:
    """Print the ids of the matching jobs. As in TORQUE, each task of an array has a line."""
    parsed, client = SYNTAX.parse(args).reject_empty_values(), Client()
    if parsed.operands:
        raise UsageError("qselect takes no operands; select jobs with -u, -N, -q or -s")
    letters = set(parsed.get("-s") or "")
    if not letters <= set(_STATE_LETTERS):
        raise UsageError(f"-s takes the letters {_STATE_LETTERS}")
    has_history = "-x" in parsed or "-H" in parsed or "C" in letters
    states = rows.ENDED if "-H" in parsed else rows.ALL if has_history else rows.LIVE
    queue = (parsed.get("-q") or "").partition("@")[0]
    for user in dict.fromkeys(item.partition("@")[0] for item in parsed.get_list("-u") or ["all"]):
        selection = client.select(user=user, live=not has_history)
        for entry in list_entries(selection, states, per_task="-J" not in parsed, queue=queue):
            state_letters = {entry.state, convert_to_pro_state(entry).state}
            if (not letters or letters & state_letters) and _matches_attributes(entry, parsed):
                print(entry.id)
    return 0


def _matches_attributes(entry: Entry, parsed: ParsedOptions) -> bool:
    row = entry.row
    values = {"-N": row.job.name, "-A": row.job.labels.get("account"), "-r": "ny"[row.scheduling.rerun]}
    return (row.is_array or "-J" not in parsed) and all(
        parsed.get(option) in (None, value) for option, value in values.items()
    )
