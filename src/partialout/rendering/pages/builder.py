"""Assembly of a template, its stylesheets and its scripts into one HTML file."""

import re
from collections.abc import Sequence
from functools import cache
from importlib import resources

lazy import jinja2
lazy from markupsafe import Markup

from partialout.rendering.symbols import escape_control_characters

_PAGES_PACKAGE = __name__.rpartition(".")[0]


def build_page(
    package: str,
    template: str,
    *,
    title: str,
    styles: Sequence[str] = (),
    scripts: Sequence[str] = (),
    data: object = None,
    **context: object,
) -> str:
    """Render `template` with `styles` and `scripts` embedded. All are file names in `package`.

    `data` is embedded as strict JSON in the element with the id "page-data". `context` holds the
    template's variables, which are escaped. The scripts run in order, as one module, after
    `theme.js` and `dom.js`. The page's Content Security Policy forbids network requests.
    """
    stylesheets = [
        _read_resource(_PAGES_PACKAGE, "base.css"),
        read_document_css(),
        *(_read_resource(package, name) for name in styles),
    ]
    shared_scripts = [_read_resource(_PAGES_PACKAGE, name) for name in ("theme.js", "dom.js")]
    page_scripts = [_read_resource(package, name) for name in scripts]
    return (
        _get_template_environment(package)
        .get_template(template)
        .render(
            title=escape_control_characters(title),
            page_styles=Markup("\n".join(stylesheets)),
            page_script=Markup("\n".join([*shared_scripts, *page_scripts]) if page_scripts else ""),
            page_data=data,
            **context,
        )
    )


@cache
def _get_template_environment(package: str) -> jinja2.Environment:
    """Return the Jinja environment of `package`, cached so that templates are compiled once."""
    loaders = [jinja2.PackageLoader(package_name, "") for package_name in (package, _PAGES_PACKAGE)]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_escape_template_value,
    )
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    return environment


def build_document_page(title: str, document_html: str) -> str:
    """Return a complete web page with `title` that contains `document_html`."""
    return build_page(
        _PAGES_PACKAGE, "document.html", title=title or "partialout", content=document_html
    )


def read_document_css() -> str:
    """Return the CSS for documents, which is scoped to them and inherits the page's colors."""
    return _read_resource(_PAGES_PACKAGE, "document.css")


def _escape_template_value(value: object) -> object:
    """Escape the control characters of a string `value`, except tabs and newlines."""
    if type(value) is not str:  # Markup, a subclass of str, is returned unchanged.
        return value
    return re.sub(r"[^\t\n]+", lambda match: escape_control_characters(match[0]), value)


def _read_resource(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text(encoding="utf-8")
