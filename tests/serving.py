"""Test helpers that run the app in a subprocess, drive its page, and write a workbook for it."""

import contextlib
import os
import subprocess
import sys

import numpy as np
import openpyxl

DROP_FILE_SCRIPT = """([name, content]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(content), c => c.charCodeAt(0))], name));
    const event = new Event("drop", { bubbles: true, cancelable: true });
    document.getElementById("drop").dispatchEvent(Object.assign(event, { dataTransfer }));
}"""
# Playwright does not report this download in Firefox, so the script intercepts the link.
CAPTURE_DOWNLOAD_SCRIPT = """() => {
    const createObjectURL = URL.createObjectURL;
    URL.createObjectURL = (blob) => createObjectURL((window.savedBlob = blob));
    window.downloaded = new Promise((resolve) => {
        HTMLAnchorElement.prototype.click = async function () {
            resolve([this.download, await savedBlob.text()]);
        };
    });
}"""
# Delays the next response, other than a check's, until `release()`. It arrives despite an abort.
DELAY_RESPONSE_SCRIPT = """() => {
    const originalFetch = fetch;
    window.fetch = async (url, options) => {
        if (url.startsWith("checks")) return originalFetch(url, options);
        window.fetch = originalFetch;
        const response = await originalFetch(url, { ...options, signal: null });
        await new Promise((resolve) => (window.release = resolve));
        return response;
    };
}"""


@contextlib.contextmanager
def run_app(temp_directory, *arguments):
    """Run `partialout app` with `arguments` in a subprocess, and yield the process and its URL.

    The subprocess has `temp_directory` as its TMPDIR, and is terminated when the context exits.
    """
    with subprocess.Popen(
        [sys.executable, "-m", "partialout", "app", "--no-browser", *map(str, arguments)],
        stdout=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": str(temp_directory)},
    ) as process:  # fmt: skip
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.terminate()


def read_result_sentence(page):
    """Wait until the page has no pending request, and return its result sentence."""
    page.wait_for_selector('#results[aria-busy="false"]')
    return page.inner_text("#sentence")


def write_messy_workbook(path):
    """Write a workbook to `path` and return `path`.

    It has a cover sheet, title rows, text in a numeric column, a total row, and HTML in a header.
    """
    rng = np.random.default_rng(3)
    area = rng.integers(100, 900, 60)
    ad_spend = (5 * area + rng.normal(900, 200, 60)).round()
    sales = (2 * ad_spend + 90 * area + rng.normal(0, 900, 60)).round()
    rows = [
        [
            f"Shop {shop_index}",
            ["North", "South", "East"][shop_index % 3],
            int(area[shop_index]),
            ad_spend[shop_index],
            sales[shop_index],
        ]
        for shop_index in range(60)
    ]
    total_row = ["Total", None, int(area.sum()), ad_spend.sum(), sales.sum() - sales[7]]
    rows[7][4] = "pending"
    workbook = openpyxl.Workbook()
    workbook.active.title = "Cover"
    workbook.active.append(["Spring quarter"])
    sheet = workbook.create_sheet("Shops")
    header = ["Shop", "<b>Region</b>", "Area (m²)", "Ad spend ($)", "Net sales ($)"]
    for row in [["Results by shop"], [], header, *rows, total_row]:
        sheet.append(row)
    workbook.save(path)
    return path
