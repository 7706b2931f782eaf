"""The monitor in headless Chromium. Changes must appear without reloading the page."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.cluster import is_alive
from tests.support.monitor import Monitor
from tests.support.tls_proxy import run_tls_proxy
from tests.support.tools import require_tool
from tests.support.waiting import wait_until
from workers import processes

MARKUP = "<img src=x onerror=alert(1)><b>\"'&amp;"
expect.set_options(timeout=30_000)


@pytest.fixture
def monitor(one_node, tmp_path):
    with closing(Monitor(tmp_path / "monitor.log")) as monitor:
        yield monitor


@pytest.fixture(scope="module")
def browser():
    chromium = require_tool(shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium")
    # Name resolution is disabled, so Chromium contacts none of its online services.
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=flags) as browser,
    ):
        yield browser


@contextmanager
def open_page(browser, monitor, url, expected_error=None):
    """Yield a signed-in page. Fail on a cross-origin request, or an error other than `expected_error`."""
    credentials, errors = {"username": monitor.user, "password": monitor.password}, []
    with browser.new_context(base_url=url, http_credentials=credentials, ignore_https_errors=True) as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith((url, "data:")) or errors.append(request.url)
        )
        page.on("dialog", lambda dialog: dialog.type == "confirm" or errors.append(dialog.message))
        yield page
    assert [error for error in errors if not (expected_error and expected_error in str(error))] == []


@pytest.fixture
def page(browser, monitor):
    with open_page(browser, monitor, monitor.url) as page:
        yield page


def click_and_answer(page, button_name, *, accept):
    """Click a button that asks for confirmation, and return the question."""
    questions = []

    def answer_dialog(dialog):
        questions.append(dialog.message)
        dialog.accept() if accept else dialog.dismiss()

    page.once("dialog", answer_dialog)
    page.get_by_role("button", name=button_name).click()
    [question] = questions
    return question


def test_job_page_updates_shows_a_failure_and_retries_it(one_node, page, tmp_path):
    page.goto("/")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    script = """
        echo "point {x}"
        if [ {x} = 3 ]; then
            until [ -e go ]; do sleep 0.02; done
            [ -e fixed ] || { echo "cannot open input" >&2; exit 7; }
            until [ -e finish ]; do sleep 0.02; done; echo "fixed now"
        fi
        echo '{"square":' $(($FARM_PARAM_x * $FARM_PARAM_x)) '}' > "$FARM_RESULT"
    """
    one_node.run_cli("submit", "--name", "squares", "--grid", "x=1,2,3,4", "--shell", script)
    expect(page.locator("#job-1")).to_contain_text("3 of 4")
    expect(page.locator("#job-1 .state")).to_have_text("running")
    (tmp_path / "go").touch()
    expect(page.locator("#job-1")).to_contain_text("1 failed")

    page.get_by_role("link", name="squares").click()
    expect(page.locator("#failures")).to_contain_text("exit 7 cannot open input")
    expect(page.locator("#plot circle")).to_have_count(3)
    expect(page.locator("#best .amount")).to_have_text(["1", "4", "16"])
    page.get_by_role("link", name="Show highest").click()
    expect(page.locator("#best .amount")).to_have_text(["16", "4", "1"])
    page.get_by_label("The y axis").select_option("seconds")
    expect(page.locator("#plot")).to_have_attribute("aria-label", "seconds against x")

    page.locator("#map").click(position={"x": 80, "y": 10})
    expect(page.locator("h1")).to_have_text("Task 1.3 failed")
    expect(page.locator("#output .stdout")).to_have_text("point 3")
    expect(page.locator("#output .stderr")).to_have_text("cannot open input")
    (tmp_path / "fixed").touch()
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#state")).to_have_text("running")
    expect(page.locator("#output")).to_have_text("point 3")
    (tmp_path / "finish").touch()
    expect(page.locator("#output")).to_have_text("point 3 fixed now")
    expect(page.locator("#attempts .state")).to_have_text(["succeeded", "failed"])
    page.get_by_role("link", name="Attempt 1").click()
    expect(page.locator("#output .stderr")).to_have_text("cannot open input")
    assert one_node.client.job(1).status().state == "succeeded"


def test_hold_cancel_and_drain(one_node, page):
    sleep_step = {
        "shell": f"{one_node.execution_log.make_append_command('$$')}; exec sleep 600",
        "array": "1-5000",
    }
    job = one_node.client.submit_steps(
        {"sleep": sleep_step, "report": {"command": ["true"], "after": "sleep"}}
    )
    pids = [int(pid) for (pid,) in one_node.execution_log.wait_for(2)]
    page.goto("/nodes")
    expect(page.locator("#node-n1 .running a")).to_have_text(["1:sleep.1", "1:sleep.2"])
    page.get_by_role("button", name="Drain").click()
    expect(page.locator("#node-n1 .state")).to_have_text("drained")

    page.goto(f"/jobs/{job}")
    expect(page.locator("#pending-reasons")).to_contain_text("n1 is drained")
    expect(page.locator("#steps .box b")).to_have_text(["sleep", "report"])
    expect(page.locator("#steps path")).to_have_count(1)
    page.locator("#map").click(position={"x": 2, "y": 2})
    expect(page.locator("#tasks .state")).to_have_text(["running", "running", "queued"])
    page.get_by_role("button", name="Hold").click()
    expect(page.locator("#tasks .state")).to_have_text(["running", "running", "held"])
    page.get_by_role("button", name="Release").click()
    expect(page.locator("#tasks .state")).to_have_text(["running", "running", "queued"])
    click_and_answer(page, "Cancel", accept=True)
    expect(page.locator("#state")).to_have_text("cancelled")
    assert not any(map(is_alive, pids))
    assert job.status().counts == {"cancelled": 5001}

    page.goto("/nodes")
    page.get_by_role("button", name="Resume").click()
    wait_until(lambda: one_node.get_node("n1").state == "up")


def test_user_input_is_html_escaped(one_node, page):
    script = (
        'echo "$FARM_PARAM_p"; echo "$FARM_PARAM_p" >&2; echo "$RESULT" > "$FARM_RESULT"; '
        "[ $FARM_INDEX = 3 ] #" + MARKUP
    )
    result = '{"<img src=x onerror=alert(2)>": 1, "word": "<img src=x>"}'
    values = [MARKUP, os.fsdecode(b"caf\xe9"), MARKUP + " succeeds"]
    one_node.client.submit(shell=script, name=MARKUP, grid={"p": values}, env={"RESULT": result}).wait()
    one_node.client.submit(["true"], name="plain")
    one_node.client.drain("n1", MARKUP)
    wait_until(lambda: page.request.get("/task/1.1").ok)
    selectors_by_path = {
        "/jobs": ["#job-1"],
        "/jobs/1": ["#name", "#tasks", "#best", "#command"],
        "/jobs/1/main/1": [".breadcrumbs", ".tags", "#failure", "#output", "#attempts"],
        "/nodes": ["#node-n1"],
        "/tasks": ["#tasks-table"],
        "/task/1.1": [".task-name-value"],
    }
    for path, selectors in selectors_by_path.items():
        page.goto(path)
        for selector in selectors:
            expect(page.locator(selector)).to_contain_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)
    page.goto("/jobs")
    page.get_by_label("Search jobs").fill(MARKUP)
    expect(page.locator("#jobs tbody tr")).to_have_count(1)
    expect(page).to_have_url(re.compile("q=%3Cimg"))
    page.reload()
    expect(page.get_by_label("Search jobs")).to_have_value(MARKUP)
    expect(page.locator("main img")).to_have_count(0)


def test_history_restores_controls_and_pagination_scrolls_to_top(one_node, page):
    for number in range(30):
        one_node.client.submit(["true"], name=f"alpha-{number}", hold=True)
    script = """echo '{"loss": {x}}' > "$FARM_RESULT" """
    job = one_node.client.submit(shell=script, name="beta" + "-long" * 20, grid={"x": [1, 2]})
    page.goto("/jobs")
    search = page.get_by_label("Search jobs")
    search.fill("alpha")
    expect(page.locator(".page-links")).to_contain_text("25 of 30")
    page.get_by_role("link", name="Next").scroll_into_view_if_needed()
    assert page.evaluate("scrollY") > 0
    page.get_by_role("link", name="Next").click()
    assert page.evaluate("scrollY") == 0
    expect(page.locator("#jobs tbody tr")).to_have_count(5)
    search.fill("beta")
    expect(page.locator("#jobs tbody tr")).to_have_count(1)
    page.go_back()
    expect(search).to_have_value("alpha")
    expect(page.locator("#jobs tbody tr")).to_have_count(25)

    job.wait()
    page.set_viewport_size({"width": 390, "height": 2000})
    page.goto("/jobs")
    expect(page.locator(f"#job-{job} .state")).to_be_in_viewport(ratio=1)

    page.goto(f"/jobs/{job}")
    page.get_by_role("link", name="Show highest").click()
    page.get_by_label("The y axis").select_option("seconds")
    expect(page.locator("#plot")).to_have_attribute("aria-label", "seconds against x")
    page.go_back()
    expect(page.locator("#plot")).to_have_attribute("aria-label", "loss against x")
    expect(page.get_by_label("The y axis")).to_have_value("loss")


def test_double_click_acts_once_and_keyboard_focus_is_kept(one_node, page):
    posted_paths = []
    page.on("request", lambda request: request.method == "POST" and posted_paths.append(request.url))

    def double_click_button(name, inverse_name):
        # The second click is sent once the inverse button is under the pointer.
        page.get_by_role("button", name=name).click()
        page.get_by_role("button", name=inverse_name).hover()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)

    page.goto("/nodes")
    double_click_button("Drain", "Resume")
    job = one_node.client.submit(["true"], array="1-3")
    page.goto(f"/jobs/{job}")
    double_click_button("Hold", "Release")
    expect(page.locator("#state")).to_have_text("held")

    page.get_by_role("button", name="Release").press("Enter")
    expect(page.get_by_role("button", name="Hold")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Release")).to_be_focused()
    assert [path.rpartition("/")[2] for path in posted_paths] == ["drain", "hold", "release", "hold"]
    assert (one_node.get_node("n1").state, job.status().state) == ("drained", "held")


def test_flower_tasks_follow_retry_and_cancel_and_terminate_asks(one_node, monitor, page):
    job = one_node.client.submit(shell="test {index} = 1", array="1-3", name="qc")
    job.wait()
    wait_until(lambda: {"1.1", "1.2", "1.3"} <= monitor.get_rows().keys())
    one_node.client.drain("n1")
    job.retry()
    job.cancel()
    wait_until(lambda: {monitor.get_rows()[row]["state"] for row in ("1", "1.2", "1.3")} == {"REVOKED"})
    other = one_node.client.submit_steps(
        {
            "first": {"command": ["sleep", "600"], "array": "1-50"},
            "next": {"command": ["true"], "after": "first"},
        }
    )
    wait_until(lambda: "2" in monitor.get_rows())
    page.goto("/tasks")
    expect(page.locator("#tasks-table tbody tr")).to_have_count(5)
    page.get_by_role("searchbox").fill("qc")
    expect(page.locator("#tasks-table tbody tr")).to_have_count(4)
    expect(page.locator("#tasks-table tbody tr", has_text="REVOKED")).to_have_count(3)

    page.goto(f"/jobs/{job}")
    expect(page.locator("#progress")).to_contain_text("33% 1 of 3 tasks ran to completion, and 2 did not")

    one_node.client.resume("n1")
    wait_until(lambda: monitor.get_rows()["2"]["state"] == "STARTED")
    page.goto("/task/2")
    assert "all tasks of job 2" in click_and_answer(page, "Terminate", accept=False)
    page.reload()
    assert other.status().state == "running"
    one_node.client.select("2:first.1").cancel()
    click_and_answer(page, "Terminate", accept=True)
    assert other.wait(30).counts.keys() <= {"cancelled", "skipped"}
    page.goto(f"/jobs/{other}")
    expect(page.locator("#progress")).to_contain_text("0% 0 of 51 tasks ran to completion, and 51 did not")
    expect(page.get_by_text("Pending reason")).to_have_count(0)


def test_workers_page_shows_slots_and_no_tasks_after_a_stop(one_node, page):
    one_node.client.submit(["sleep", "600"], array="1-2")
    concurrency = page.get_by_role("row", name="Max concurrency").get_by_role("cell").last
    page.goto("/workers")
    expect(page.locator("#workers-active")).to_have_text("2")
    page.get_by_role("link", name="farm@n1").click()
    expect(concurrency).to_have_text("2")
    one_node.client.stop_node("n1", now=True)
    page.goto("/workers")
    expect(page.locator("#workers-active")).to_have_text("0")
    page.get_by_role("link", name="farm@n1").click()
    expect(concurrency).to_have_text("2")


def test_failure_reasons_are_phrases(one_node, page):
    job = one_node.client.submit(["sleep", "600"], time="0.1s")
    job.wait()
    assert "exceeded the time limit" in job.why()[0]
    for path, selectors in {
        "/jobs/1": ["#failures", "#tasks"],
        "/jobs/1/main/1": ["#failure", "#attempts"],
    }.items():
        page.goto(path)
        for selector in selectors:
            expect(page.locator(selector)).to_contain_text("exceeded the time limit")


def test_pages_and_actions_work_behind_a_tls_proxy(one_node, monitor, browser):
    job = one_node.client.submit(shell="echo started; exec sleep 600")
    with run_tls_proxy(monitor.address) as url, open_page(browser, monitor, url) as page:
        page.goto("/")
        expect(page).to_have_url(f"{url}/jobs")
        page.goto(f"/jobs/{job}/main/1")
        expect(page.locator("#output")).to_have_text("started")
        click_and_answer(page, "Cancel", accept=True)
        expect(page.locator("#state")).to_have_text("cancelled")
        page.get_by_role("link", name="Tasks").click()
        expect(page.locator("#tasks-table")).to_contain_text("REVOKED")


def test_output_from_another_host_and_an_unresponsive_node(one_node, monitor, browser, tmp_path):
    if subprocess.run(["unshare", "--mount", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("creating namespaces requires root")
    # The node has its own hostname, and keeps its logs on a file system that the monitor cannot see.
    home = tmp_path / "remote"
    home.mkdir()
    setup = 'echo calc1 > /proc/sys/kernel/hostname && mount -t tmpfs tmpfs "$0" && exec "$@"'
    node = one_node.start_node(
        "calc1", home=str(home), prefix=["unshare", "--mount", "--uts", "sh", "-c", setup, home]
    )
    job = one_node.client.submit(shell="echo {index} on $(uname -n)", array="1-3", node="calc1")
    assert job.wait().succeeded
    assert not any(home.iterdir())
    with open_page(browser, monitor, monitor.url, expected_error="Failed to load resource") as page:
        page.goto(f"/jobs/{job}/main/1")
        expect(page.locator("#output")).to_have_text("1 on calc1")

        node_pids = processes.list_process_trees([node.pid])
        processes.send_signals(node_pids, signal.SIGSTOP)
        page.goto(f"/jobs/{job}/main/2")
        expect(page.locator("#state")).to_have_text("succeeded")
        expect(page.locator("#output")).to_have_text("Loading…")
        processes.send_signals(node_pids, signal.SIGCONT)
        expect(page.locator("#output")).to_have_text("2 on calc1")

        one_node.client.stop_node("calc1", now=True)
        page.goto(f"/jobs/{job}/main/3")
        expect(page.locator("#output")).to_contain_text("on node calc1, which does not answer")
