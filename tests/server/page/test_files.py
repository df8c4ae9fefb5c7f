"""What the server sends for the page. No browser is needed."""

import re
from posixpath import dirname, join, normpath

import pytest

from tests.support import ROOT

PAGE = ROOT / "src/ovenbird/server/page"


def test_the_policy_allows_no_other_host_and_no_text_as_code(server):
    policy = server.http.get("/").headers["Content-Security-Policy"]
    directives = dict(directive.split(maxsplit=1) for directive in policy.split("; "))
    assert directives["default-src"] == directives["trusted-types"] == "'none'"
    assert directives["script-src"] == directives["style-src"] == directives["connect-src"] == "'self'"
    assert directives["img-src"] == "'self' data:"
    assert directives["require-trusted-types-for"] == "'script'"


def test_every_file_that_the_page_names_is_served_and_no_other_is_there(server):
    waiting = re.findall(r'(?:src|href)="([^"#]+)"', server.http.get("/").text)
    seen = set()
    while waiting:
        address = waiting.pop()
        if address in seen:
            continue
        seen.add(address)
        assert address.startswith("page/")
        response = server.http.get(f"/{address}")
        assert response.status_code == 200, address
        imported = re.findall(r'"(\.\.?/[\w/.-]+\.(?:js|css))"', "" if "/vendor/" in address else response.text)
        waiting += [normpath(join(dirname(address), name)) for name in imported]
    files = {path.relative_to(PAGE.parent).as_posix() for path in PAGE.rglob("*.*")}
    assert files - seen == {"page/index.html", "page/vendor/LICENSES.txt"}


def test_the_owners_of_state_know_nothing_of_the_views():
    assert not [
        path.name for path in (PAGE / "state").iterdir() if re.search(r'from ".*views/', path.read_text("utf-8"))
    ]


@pytest.mark.parametrize(
    ("file", "package", "before_version"),
    [
        ("markdown-it.js", "markdown-it", "markdown-it "),
        ("highlight.js", "@highlightjs/cdn-assets", "Highlight.js v"),
        ("temml.js", "temml", 'version:"'),
    ],
)
def test_the_licences_are_those_of_the_libraries_that_are_served(server, file, package, before_version):
    version = re.search(rf"{before_version}(\d+\.\d+\.\d+)", server.http.get(f"/page/vendor/{file}").text)[1]
    licences = server.http.get("/page/vendor/LICENSES.txt").text
    assert f"{package} {version}" in licences
    assert f"==== {file.removesuffix('.js')}" in licences
