"""The client in threads and forked processes, the modules that it imports, and its progress bar."""

import io
import multiprocessing
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import farm


def list_imported_modules(code):
    text = f"import sys; before = set(sys.modules); {code}; print(*set(sys.modules) - before)"
    return set(subprocess.check_output([sys.executable, "-c", text], text=True).split())


def test_import_loads_no_heavy_dependency():
    assert {
        name
        for name in list_imported_modules("import farm")
        if name.partition(".")[0] not in sys.stdlib_module_names
    } == {"farm"}
    assert not list_imported_modules("from farm import Client") & {
        "celery",
        "kombu",
        "typer",
        "cloudpickle",
        "workers",
    }


def test_every_public_name_exists_and_has_a_docstring():
    for name in farm.__all__:
        assert getattr(farm, name).__doc__, name
    assert set(farm.__all__) <= set(dir(farm))
    for public_class in (farm.Client, farm.Selection, farm.Job, farm.Executor):
        assert [
            name for name, value in vars(public_class).items() if name[0] != "_" and not value.__doc__
        ] == []


def submit_and_read(client, name):
    job = client.submit(["true"], name=name, array="1-3")
    return job.id, job.status().name, len(list(job.tasks()))


def test_threads_share_a_client(client):
    names = [f"job-{number}" for number in range(80)]
    with ThreadPoolExecutor(8) as pool:
        observed = list(pool.map(submit_and_read, [client] * 80, names))
    assert sorted(job for job, _, _ in observed) == list(range(1, 81))
    assert [row[1:] for row in observed] == [(name, 3) for name in names]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_forks_share_a_client_while_threads_use_it(client):
    def submit_jobs(prefix):
        for number in range(15):
            assert submit_and_read(client, f"{prefix}-{number}x")[1] == f"{prefix}-{number}x"

    def run_child(prefix):
        submit_jobs(prefix)
        client.close()

    submit_jobs("before")
    children = [
        multiprocessing.get_context("fork").Process(target=run_child, args=(name,)) for name in "abcd"
    ]
    with ThreadPoolExecutor(2) as pool:
        thread_results = pool.map(submit_jobs, ["one", "two"])
        for process in children:
            process.start()
        list(thread_results)
    for process in children:
        process.join()
    assert [process.exitcode for process in children] == [0] * 4
    assert len(client.select().job_ids) == 7 * 15


@pytest.fixture
def finished_job(client, simulate):
    job = client.submit(["true"], array="1-4")
    simulate().run_all(lambda claim, ordinal: "succeeded" if ordinal else "exit")
    return job


def test_progress_on_a_terminal(finished_job, monkeypatch):
    master, slave = pty.openpty()
    with (
        open(master, "rb", buffering=0) as reader,
        open(slave, "w") as stream,
        monkeypatch.context() as patch,
    ):
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", stream)
        assert finished_job.wait(progress=True).ended
        assert b"[####################]  4/4  1 failed" in os.read(reader.fileno(), 1000)


def test_progress_is_drawn_in_a_notebook_but_not_in_a_pipe(finished_job, monkeypatch, capsys):
    finished_job.wait(progress=True)
    assert capsys.readouterr().err == ""
    cell, observed = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})(), []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", cell)
        finished_job.wait(progress=True, on_progress=observed.append)
    assert cell.getvalue() == "\r[####################]  4/4  1 failed\n"
    assert observed[-1].done == 4


@pytest.mark.parametrize("url", ["host:6379", "redis://:secret@127.0.0..1:6379", "redis://:secret@host:port"])
def test_a_malformed_url_is_refused_without_its_password(url):
    with pytest.raises(farm.InputError, match="URL is malformed") as caught:
        farm.Client(url)
    assert "secret" not in str(caught.value)
