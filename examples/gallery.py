"""Redraw docs/gallery/*.png from the code in the manual. Run: python examples/gallery.py [PAGE...]

A page's code blocks run in order. A block that sets `figure` is followed by an image, which names
the file. The 3-D plot is a screenshot, which needs Playwright and Chromium.
"""

import io
import re
import shutil
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from matplotlib import pyplot
from PIL import Image

DOCS_DIRECTORY = Path(__file__).resolve().parent.parent / "docs"
EXAMPLE_PATTERN = re.compile(
    r"```python\n(.*?)```\s*(?:!\[[^\]]*\]\(((?:\.\./)?gallery/[\w-]+\.png)\))?", re.DOTALL
)


def render_png(figure) -> bytes:
    """Render a matplotlib or plotly `figure` as PNG bytes. A matplotlib figure is closed."""
    if hasattr(figure, "savefig"):
        png_buffer = io.BytesIO()
        figure.savefig(png_buffer, format="png", dpi=160)
        pyplot.close(figure)
        return png_buffer.getvalue()

    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--enable-unsafe-swiftshader"]
        )
        page = browser.new_page(viewport={"width": 1000, "height": 900}, device_scale_factor=1.3)
        page.set_default_timeout(120_000)  # Software rendering of WebGL is slow.
        page.set_content(figure.to_html(config={"displayModeBar": False}))
        page.wait_for_selector(".gl-container canvas")
        page.wait_for_timeout(1500)
        return page.locator(".main-svg").first.screenshot()


def write_palette_png(png: bytes, path: Path) -> None:
    """Write `png` to `path` with a 256-colour palette, which takes a third of the space."""
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image = image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2)
    palette, background_index = image.getpalette(), 3 * image.getpixel((0, 0))
    # Quantization tints the background, so reset it to white.
    palette[background_index : background_index + 3] = (255, 255, 255)
    image.putpalette(palette)
    image.save(path, optimize=True)


def redraw_page(page: Path) -> None:
    """Run the code blocks of `page` up to its last gallery image, and write each image."""
    examples = EXAMPLE_PATTERN.findall(page.read_text(encoding="utf-8"))
    while examples and not examples[-1][1]:
        examples.pop()
    namespace: dict[str, object] = {}
    for code, image_path in examples:
        with redirect_stdout(io.StringIO()):
            exec(code, namespace)
        if image_path:
            write_palette_png(render_png(namespace["figure"]), page.parent / image_path)
            print(image_path)
        pyplot.close("all")


def main() -> None:
    pages = [Path(name).resolve() for name in sys.argv[1:]] or sorted(DOCS_DIRECTORY.rglob("*.md"))
    with TemporaryDirectory() as output_directory, chdir(output_directory):
        for page in pages:
            redraw_page(page)


if __name__ == "__main__":
    main()
