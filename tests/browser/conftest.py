"""Browser fixtures: Playwright drives the Chromium and Firefox executables on PATH.

A test that takes `open_page` runs in Chromium. One that takes `open_page_in_each_browser` runs in
Chromium and in Firefox. Both fixtures are functions that open a file or URL in a Playwright page:

    def test_playback(open_page, path):
        page = open_page(path, "stage=1", viewport={"width": 390, "height": 844})
        page.get_by_role("button", name="Play").click()

The keywords are those of Playwright's `new_context`. The test fails at teardown if a page logged an
error, opened a dialog or requested anything but its own file or origin.

An unpatched Firefox is driven through WebDriver BiDi, which cannot emulate a color scheme, a media
type or a permission, and whose `reduced_motion` affects only scripts. Test those with `open_page`.
"""

import contextlib
import functools
import os
import shutil
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urljoin

import pytest

BROWSER_EXECUTABLES = {
    # The headless shell opens a page in a third of the full browser's CPU time.
    "chromium": ["chromium-headless-shell", "chromium", "chromium-browser"],
    "firefox": ["firefox-esr", "firefox"],
}
CHROMIUM_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]
REDUCED_MOTION_SCRIPT = """{
    const matchOriginal = matchMedia.bind(window);
    window.matchMedia = query =>
        matchOriginal(query === "(prefers-reduced-motion: reduce)" ? "all" : query);
}"""


def skip_or_fail_in_ci(reason):
    """Skip the test with `reason`, or fail it if the CI environment variable is set."""
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI must run the browser tests")
    pytest.skip(reason)


@pytest.fixture(scope="session")
def get_browser():
    """A function that returns the named browser, launched on first use and shared by all tests."""
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        skip_or_fail_in_ci("playwright is not installed")

    @functools.cache
    def launch_browser(name):
        executable = next(filter(None, map(shutil.which, BROWSER_EXECUTABLES[name])), None)
        if executable is None:
            skip_or_fail_in_ci(f"{name} is not on PATH")
        if name == "chromium":
            # Chromium's sandbox does not run as root.
            is_root = hasattr(os, "geteuid") and os.geteuid() == 0
            launch_options = {"args": CHROMIUM_OFFLINE_FLAGS, "chromium_sandbox": not is_root}
        elif [int(part) for part in version("playwright").split(".")[:2]] >= [1, 65]:
            # Playwright 1.65 sends emulation.setMediaFeaturesOverride, which Firefox ESR 153 does
            # not support.
            skip_or_fail_in_ci("Firefox needs playwright<1.65")
        else:
            launch_options = {"channel": "moz-firefox"}
        return exit_stack.enter_context(
            playwright[name].launch(executable_path=executable, **launch_options)
        )

    with sync_playwright() as playwright, contextlib.ExitStack() as exit_stack:
        yield launch_browser


def provide_page_opener(browser):
    """Yield a function that opens a file or URL in a new context of `browser` and returns the page.

    At teardown, fail the test if any page logged an error, opened a dialog or requested anything
    other than its own file or origin.
    """
    contexts, page_errors = [], []

    def open_page(location, fragment="", **context_options):
        url = location.as_uri() if isinstance(location, Path) else location
        allowed_prefix = url if isinstance(location, Path) else urljoin(url, "/")
        context = browser.new_context(
            **{"viewport": {"width": 1366, "height": 768}, **context_options}
        )
        contexts.append(context)
        if (
            browser.browser_type.name == "firefox"
            and context_options.get("reduced_motion") == "reduce"
        ):
            context.add_init_script(REDUCED_MOTION_SCRIPT)
        page = context.new_page()
        page.set_default_timeout(20_000)

        def on_request(request):
            if not request.url.startswith((allowed_prefix, "data:", "blob:")):
                page_errors.append(f"request for {request.url}")

        def on_dialog(dialog):
            page_errors.append(f"dialog: {dialog.message}")
            dialog.dismiss()

        page.on("request", on_request)
        page.on("dialog", on_dialog)
        page.on("pageerror", lambda error: page_errors.append(str(error)))
        page.on(
            "console", lambda message: message.type == "error" and page_errors.append(message.text)
        )
        page.goto(f"{url}#{fragment}" if fragment else url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert page_errors == []


@pytest.fixture
def open_page(get_browser):
    yield from provide_page_opener(get_browser("chromium"))


@pytest.fixture(params=list(BROWSER_EXECUTABLES))
def open_page_in_each_browser(get_browser, request):
    yield from provide_page_opener(get_browser(request.param))
