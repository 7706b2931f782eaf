"""The limits that docs/limits.md lists. Input that exceeds one is rejected before anything is submitted."""

TASKS_PER_JOB = 100_000_000
STEPS_PER_JOB = 1_000
DEPENDENCIES_PER_STEP = 10_000
PAIRED_TASKS = 10_000_000
"""The maximum task count on either side of an `--after-each` between different sweeps."""
CANARY_TASKS = 1_000

LARGEST_INDEX = 2**53 - 1
"""The largest exact integer in a double, which is the number type of Lua and of many JSON readers."""
ARRAY_PARTS = 50_000
INTERLEAVED_INDICES = 1_000_000
"""The maximum size of an array whose stepped ranges overlap, since merging them enumerates it."""
PARAMETERS = 1_000
LOG_RANGE_POINTS = 10_000
SAMPLED_POINTS = 1_000_000
TABLE_ROWS = 10_000_000
TABLE_BYTES = 512 * 2**20
ROW_BYTES = 64 * 2**10
"""A row's values go into a command line and an environment, where Linux allows 128 KiB per string."""
CHUNK_BYTES = 256 * 2**10

WORD_BYTES = 128 * 2**10 - 1
COMMAND_BYTES = 2**20
SCRIPT_BYTES = 4 * 2**20
INPUT_BYTES = 64 * 2**20
"""Each pipe or descriptor that is read at submission and stored with the job."""
ENVIRONMENT_BYTES = 2**20
TOML_BYTES = 4 * 2**20
LABEL_BYTES = 64 * 2**10
RESULT_BYTES = 64 * 2**10
RESULT_DEPTH = 100
"""The maximum nesting depth of objects and arrays in a task's result."""
CALL_BYTES = 16 * 2**20
"""The maximum pickled size of each of a Python call's function, arguments and result."""
CALLS_IN_STORE_BYTES = 256 * 2**20
"""The total size of an Executor's unfinished calls. Further calls are buffered in its process."""
COMPARED_PATHS = 2_000_000
"""The maximum number of output paths that are checked for collisions. Above it, all count as shared."""
COMPARED_DIRECTORY_ENTRIES = 200_000
"""Entries below a named directory that `--skip-done` checks. Above this, the task runs again."""
SCANNED_SCRIPT_BYTES = 64 * 2**10
"""The part of a submitted shell script that is searched for paths and programs."""

NAME_LENGTH = 200
HOSTS = 10_000
COUNT = 2**31 - 1
"""The maximum count of CPUs, GPUs, resources, retries or tasks in an option."""
SIZE_BYTES = 2**52
DURATION_SECONDS = 3650 * 86_400
PRIORITY = 1_000
GPU_UNITS = 10_000
"""The units into which tasks can divide one GPU. `scheduling/gpus.lua` has the same number."""
PREEMPTIBLE_OFFSET = 2 * PRIORITY + 1
"""The store lowers a preemptible step's priority by this, which puts it below every ordinary step."""
PREEMPTIBLE_GRACE_SECONDS = 300
"""The maximum --grace of a preemptible task, for which another user's task may have to wait."""

REQUEST_BYTES = 256 * 2**20
"""Each request to a shared farm's server. The next two limits apply to one user on one host."""
USER_CONNECTIONS = 512
USER_MEMORY_BYTES = 4 * 2**30
USER_LIVE_JOBS = 20_000
"""The unfinished jobs of one user of a shared farm."""
