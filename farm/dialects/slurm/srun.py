"""Slurm's srun, inside a job. It runs copies of a command on the job's node, without the store."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO
lazy from tempfile import TemporaryFile

from farm.capacity import get_gpu_variables
from farm.dialects.commands import print_error
from farm.dialects.patterns import PathVariable, compute_marker_values
from farm.dialects.slurm import gpu_binding, resources
from farm.dialects.slurm.files import parse_file_pattern
from farm.dialects.slurm.notation import STEP_PROCESS
from farm.dialects.syntax import ParsedOptions, Syntax, UsageError, VerbatimError
from farm.errors import InputError
from farm.isolation import undo_locale_coercion

SYNTAX = Syntax(
    "getopt",
    "--ntasks/-n= --ntasks-per-node/--tasks-per-node= --cpus-per-task/-c= --nodes/-N= --label/-l "
    "--output/-o= --error/-e= --input/-i= --open-mode= --chdir/-D= --export= --overlap/--overcommit/-O "
    "--kill-on-bad-exit/-K=? --gres= --gpus/-G= --gpus-per-task= --gpus-per-node= --ntasks-per-gpu= "
    "--gpu-bind=",
    # Memory and placement options are ignored, because the job's own limits apply to its steps.
    ignored="--unbuffered/-u --exclusive=? --exact --cpu-bind/--cpu_bind= --mem-bind= --hint= "
    "--distribution/-m= --mpi= --job-name/-J= --quiet/-Q --verbose/-v --wait/-W= --mem= --mem-per-cpu= "
    "--mem-per-gpu= --cpus-per-gpu= --nodelist/-w= --partition/-p= "
    "--account/-A= --accel-bind= --acctg-freq= --comment= --constraint/-C= --cpu-freq= --gpu-freq= "
    "--disable-status/-X --gres-flags= --no-kill/-k --oversubscribe/-s --preserve-env/-E --profile= "
    "--qos/-q= --quit-on-interrupt --relative/-r= --resv-ports=? --slurmd-debug= --threads-per-core= "
    "--ntasks-per-core= --network= --wckey=",
    rejected={
        "--pty --x11": "use `farm run` to watch a job",
        "--time/-t=": "put `timeout` before the command",
        "--prolog= --epilog= --task-prolog= --task-epilog=": "call that program in the script",
        "--jobid= --het-group=": "call srun inside the job",
        "--multi-prog": "call srun once for each program",
    },
)
# Forward every signal except those that cannot be caught or that concern the srun process itself.
_FORWARDED_SIGNALS = signal.valid_signals() - {
    signal.Signals[f"SIG{name}"] for name in ("KILL", "STOP", "CHLD", "PIPE", "SEGV", "BUS", "FPE", "ILL")
}
_PARENT_STEP_VARIABLE = "FARM_SRUN"


def srun(args: list[str]) -> int:
    """Run a job step, and return the highest exit code of its tasks."""
    parsed = SYNTAX.parse(args)
    if not parsed.operands:
        raise UsageError("no command is given")
    if "FARM_RESULT" not in os.environ:
        raise InputError("farm's srun works inside a job; use `sbatch --wait --wrap` or `farm run`")
    resources.require_one_node(parsed)
    capacity, getenv = int(os.environ["FARM_CPUS"]), os.environ.get
    tasks_per_gpu = resources.parse_count(parsed, "--ntasks-per-gpu") or 0
    task_count = (
        resources.parse_task_count(parsed)
        or (tasks_per_gpu and tasks_per_gpu * (gpu_binding.count_step_gpus(parsed, 1) or 0))
        or int(getenv("SLURM_NTASKS", 1))
    )
    job = getenv("SLURM_JOB_ID", os.environ["FARM_JOB"])
    gpus, gpu_count = gpu_binding.get_job_gpus(), gpu_binding.count_step_gpus(parsed, task_count)
    if (gpu_count or 0) > len(gpus):
        raise InputError(
            f"Unable to create step for job {job}: Invalid generic resource (gres) specification"
        )
    cpus_per_task = resources.parse_count(parsed, "--cpus-per-task")
    if task_count * (cpus_per_task or 1) > capacity and "--overlap" not in parsed:
        raise InputError(f"Unable to create step for job {job}: More processors requested than permitted")
    attempt = ".".join(os.environ[f"FARM_{name}"] for name in ("JOB", "STEP", "INDEX", "ATTEMPT"))
    may_overlap = "--overlap" in parsed or getenv(_PARENT_STEP_VARIABLE) == attempt
    cpus = min(capacity, task_count * (cpus_per_task or int(getenv("SLURM_CPUS_PER_TASK", 1))))
    with ExitStack() as stack:
        lock_file = os.open(os.environ["FARM_RESULT"] + ".steps", os.O_RDWR | os.O_CREAT, 0o600)
        stack.callback(os.close, lock_file)
        gpu_bytes = range(capacity + 1, capacity + 1 + len(gpus))
        demands = [] if may_overlap else [(cpus, range(1, capacity + 1)), (gpu_count or 0, gpu_bytes)]
        step, locked_bytes = _acquire_resources(lock_file, attempt, demands)
        if gpu_count is not None:
            locked_gpus = [gpu for gpu, byte in zip(gpus, gpu_bytes, strict=True) if byte in locked_bytes]
            gpus = locked_gpus or gpus[:gpu_count]
        environment = _build_environment(parsed, step, task_count, cpus_per_task) | {
            _PARENT_STEP_VARIABLE: attempt
        }
        environments = [
            environment
            | dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(rank))
            | (get_gpu_variables(visible) | {"SLURM_STEP_GPUS": ",".join(gpus)} if gpu_bytes else {})
            for rank, visible in enumerate(gpu_binding.bind_tasks(parsed, gpus, task_count))
        ]
        try:
            return _run_tasks(parsed, environments, stack)
        except OSError as error:
            raise VerbatimError(f"srun: error: {error.filename}: {error.strerror}", 2) from None


def _acquire_resources(
    lock_file: int, attempt: str, demands: list[tuple[int, range]]
) -> tuple[int, set[int]]:
    """Wait until all `demands` can be locked together. Return the step number and the locked bytes.

    A demand is a count and a range of bytes of `lock_file`, where a lock on a byte reserves one CPU or GPU.
    Byte 0 is a mutex that protects the acquisition and the step counter, which is the file's content.
    """

    def try_lock(byte: int) -> bool:
        with suppress(BlockingIOError, PermissionError):
            fcntl.lockf(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            return True
        return False

    while True:
        fcntl.lockf(lock_file, fcntl.LOCK_EX, 1, 0)
        locked_bytes = {byte for count, pool in demands for byte in islice(filter(try_lock, pool), count)}
        if len(locked_bytes) == sum(count for count, _ in demands):
            break
        # Release the mutex too while waiting, so that an srun nested in a running step can proceed.
        fcntl.lockf(lock_file, fcntl.LOCK_UN)
        time.sleep(0.05)
    owner, _, count = os.pread(lock_file, 4096, 0).decode().partition(" ")
    step = int(count) if owner == attempt else 0
    os.ftruncate(lock_file, os.pwrite(lock_file, f"{attempt} {step + 1}".encode(), 0))
    fcntl.lockf(lock_file, fcntl.LOCK_UN, 1, 0)
    return step, locked_bytes


def _build_environment(
    parsed: ParsedOptions, step: int, task_count: int, cpus_per_task: int | None
) -> dict[str, str]:
    variables: dict[str, object] = dict.fromkeys(("STEP_ID", "STEPID"), step)
    variables |= dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS", "STEP_TASKS_PER_NODE"), task_count)
    variables |= {"STEP_NUM_NODES": 1, "NODEID": 0, "STEP_NODELIST": os.environ["FARM_NODE"]}
    variables |= {"CPUS_PER_TASK": cpus_per_task} if cpus_per_task else {}
    exported = dict(item.split("=", 1) for item in parsed.get_list("--export") if "=" in item)
    # The node defaults OMP_NUM_THREADS to all of the job's CPUs, so divide them among the tasks.
    cpus = os.environ["FARM_CPUS"]
    if os.environ.get("OMP_NUM_THREADS") == cpus:
        thread_count = (
            cpus_per_task or os.environ.get("SLURM_CPUS_PER_TASK") or max(1, int(cpus) // task_count)
        )
        exported.setdefault("OMP_NUM_THREADS", str(thread_count))
    prefixed = {f"SLURM_{name}": str(value) for name, value in variables.items()}
    inherited = undo_locale_coercion(dict(os.environ))
    if "ALL" not in (names := parsed.get_list("--export") or ["ALL"]):
        inherited = {
            name: value
            for name, value in inherited.items()
            if name in names or name.startswith(("SLURM", "FARM_"))
        }
    return inherited | exported | prefixed


def _open_stream(
    parsed: ParsedOptions, option: str, env: dict[str, str], stack: ExitStack, opened: set[Path]
) -> IO[bytes] | None:
    if not (text := parsed.get(option)) or text == "all":
        return None
    values = {"x": env.get("SLURM_JOB_NAME", ""), "u": env.get("SLURM_JOB_USER", "")}
    values |= {"t": env["SLURM_PROCID"], "s": env["SLURM_STEP_ID"]}
    parts = parse_file_pattern(
        os.devnull if text == "none" else text, values, array="SLURM_ARRAY_JOB_ID" in env
    )
    variables = {"job": env["FARM_JOB"], "index": env["FARM_INDEX"]}
    variables |= compute_marker_values(env["FARM_NODE"], int(env["FARM_INDEX"]), int(env["FARM_ATTEMPT"]))
    name = "".join(
        variables[part.name].zfill(part.width) if isinstance(part, PathVariable) else part for part in parts
    )
    path = Path(parsed.get("--chdir") or ".", name)
    if option == "--input":
        return stack.enter_context(path.open("rb"))
    path.parent.mkdir(parents=True, exist_ok=True)
    if (parsed.get("--open-mode") or env.get("SLURM_OPEN_MODE", "t"))[0] == "t" and path not in opened:
        path.write_bytes(b"")
    opened.add(path)
    return stack.enter_context(path.open("ab"))


def _run_tasks(parsed: ParsedOptions, environments: list[dict[str, str]], stack: ExitStack) -> int:
    children: list[subprocess.Popen[bytes]] = []

    def forward_signal(signal_number: int, _: object = None) -> None:
        for child in children:
            child.send_signal(signal_number)

    # Buffer the signals that arrive during startup, so that every task receives them.
    pending_signals: list[int] = []
    for signal_number in _FORWARDED_SIGNALS:
        signal.signal(signal_number, lambda caught, _: pending_signals.append(caught))
    Path("/proc/self/comm").write_text(STEP_PROCESS)
    labelled, opened, copiers = "--label" in parsed, set[Path](), []
    for rank, env in enumerate(environments):
        stdin, stdout, stderr = (
            _open_stream(parsed, f"--{name}", env, stack, opened) for name in ("input", "output", "error")
        )
        child = subprocess.Popen(
            parsed.operands,
            env=env,
            cwd=parsed.get("--chdir"),
            stdin=stdin or (subprocess.PIPE if len(environments) > 1 else None),
            stdout=subprocess.PIPE if labelled else stdout,
            stderr=subprocess.PIPE if labelled else stderr or stdout,
        )
        children.append(child)
        if labelled:
            pairs = (
                (child.stdout, stdout or sys.stdout.buffer),
                (child.stderr, stderr or stdout or sys.stderr.buffer),
            )
            copiers += [threading.Thread(target=_copy_with_rank, args=(rank, *pair)) for pair in pairs]
    for signal_number in _FORWARDED_SIGNALS:
        signal.signal(signal_number, forward_signal)
    for caught in pending_signals:
        forward_signal(caught)
    if pipes := [child.stdin for child in children if child.stdin]:
        _broadcast_stdin(pipes, partial(forward_signal, signal.SIGKILL))

    def wait_for_child(child: subprocess.Popen[bytes]) -> None:
        if child.wait() and parsed.get("--kill-on-bad-exit") not in (None, "0"):
            forward_signal(signal.SIGKILL)

    threads = copiers + [threading.Thread(target=wait_for_child, args=(child,)) for child in children]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    exit_codes = [child.returncode for child in children]
    for rank, code in enumerate(exit_codes):
        if code:
            description = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
            print_error(f"srun: error: {os.environ['FARM_NODE']}: task {rank}: {description}")
    return max(code if code >= 0 else 128 - code for code in exit_codes)


def _copy_with_rank(rank: int, source: IO[bytes], target: IO[bytes]) -> None:
    with source:
        for line in source:
            target.write(b"%d: %b" % (rank, line))
            target.flush()


def _broadcast_stdin(pipes: list[IO[bytes]], abort: Callable[[], None]) -> None:
    """Copy standard input to every pipe.

    Input is read at the rate of the fastest task, and buffered in a temporary file for the others.
    """
    spool, read_lock = TemporaryFile(), threading.Lock()  # noqa: SIM115 - the threads outlive this call

    def read_chunk(offset: int) -> bytes:
        if data := os.pread(spool.fileno(), 65_536, offset):
            return data
        with read_lock:
            if offset == spool.tell():
                spool.write(os.read(0, 65_536))
                spool.flush()
        return os.pread(spool.fileno(), 65_536, offset)

    def feed_pipe(pipe: IO[bytes]) -> None:
        offset = 0
        with pipe:
            try:
                while data := read_chunk(offset):
                    offset += os.write(pipe.fileno(), data)
            except BrokenPipeError:
                pass
            except OSError as error:
                print_error(f"srun: error: cannot pass on standard input: {error.strerror}; use --input")
                abort()

    for pipe in pipes:
        threading.Thread(target=feed_pipe, args=(pipe,), daemon=True).start()
