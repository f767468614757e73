"""Time the app from a click on a control until the new result and its plot are painted.

Each click comes while the checks of the previous result are still running.
"""

import shutil
import statistics
import subprocess
import sys
import time

import numpy as np
import polars as pl
from playwright.sync_api import sync_playwright
from timing import format_duration, format_row_count

ROW_COUNT = 100_000
CONTROLS = ["z1", "z2", "region", "store", "z3", "day"]
CLICK_SCRIPT = """async (name) => {
    await new Promise((resolve) => setTimeout(resolve, 100));
    const began = performance.now();
    document.querySelector(`[data-key="control ${name}"]`).click();
    const results = document.getElementById("results");
    do await new Promise(requestAnimationFrame); while (results.ariaBusy === "true");
    await new Promise(requestAnimationFrame);
    if (!document.querySelector(".drawing svg")) throw new Error(document.body.innerText);
    return (performance.now() - began) / 1000;
}"""


def _make_table():
    rng = np.random.default_rng(1)
    z = rng.normal(50, 10, (12, ROW_COUNT)).round(2)
    x = (z[0] + rng.normal(0, 10, ROW_COUNT)).round(2)
    return pl.DataFrame({
        "y": (x + z[0] + rng.normal(0, 10, ROW_COUNT)).round(2), "x": x,
        "region": rng.choice(["North", "South", "East", "West"], ROW_COUNT),
        "store": [f"S{i}" for i in rng.integers(0, 500, ROW_COUNT)],
        "day": np.datetime64("2020-01-01") + rng.integers(0, 900, ROW_COUNT),
        **{f"z{i + 1}": column for i, column in enumerate(z)},
    })  # fmt: skip


def _time_clicks(browser, path):
    """Start the app, open the file `path` in `browser`, and toggle each of `CONTROLS` five times.

    Return the time to open the file, a list with each click's latency, and the time that the checks
    of all `CONTROLS` take after their answer, all in seconds. The server is terminated afterwards.
    """
    command = [sys.executable, "-m", "partialout", "app", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            page = browser.new_page()
            page.goto(server.stdout.readline().strip())
            time.sleep(2)  # Simulates the time that a user takes to choose a file.
            start_time = time.perf_counter()
            page.set_input_files("#picker", path)
            page.wait_for_selector(".sheet")
            open_seconds = time.perf_counter() - start_time
            page.get_by_label("Outcome").select_option("y")
            page.get_by_label("Depends on").select_option("x")
            page.wait_for_selector("#sentence")
            click_seconds = [page.evaluate(CLICK_SCRIPT, name) for name in CONTROLS * 5]
            start_time = time.perf_counter()
            page.wait_for_selector('#tally:not([data-status="pending"])', timeout=300_000)
            return open_seconds, click_seconds, time.perf_counter() - start_time
        finally:
            server.terminate()


def benchmark_app(directory):
    table = _make_table()
    table.write_csv(directory / "table.csv")
    table.write_excel(directory / "table.xlsx")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for file_name in ("table.csv", "table.xlsx"):
            open_seconds, click_seconds, check_seconds = _time_clicks(
                browser, directory / file_name
            )
            median_text = format_duration(statistics.median(click_seconds))
            maximum_text = format_duration(max(click_seconds))
            job_name = f"{file_name}, {format_row_count(ROW_COUNT)} rows by {table.width}"
            print(f"| {job_name}: opening | {format_duration(open_seconds)} | | |")
            print(
                f"| {job_name}: a change of control | median {median_text}, longest "
                f"{maximum_text} | | |"
            )
            print(f"| {job_name}: all checks | {format_duration(check_seconds)} | | |")
