"""What the server sends for the page. No browser is needed."""

import re
from posixpath import dirname, join, normpath


def test_the_policy_allows_no_other_host_and_no_text_as_code(server):
    policy = server.http.get("/").headers["Content-Security-Policy"]
    directives = dict(directive.split(maxsplit=1) for directive in policy.split("; "))
    assert directives["default-src"] == directives["trusted-types"] == "'none'"
    assert directives["script-src"] == directives["style-src"] == directives["connect-src"] == "'self'"
    assert directives["img-src"] == "'self' data:"
    assert directives["require-trusted-types-for"] == "'script'"


def test_every_file_that_the_page_names_is_served(server):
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
        imported = re.findall(r'^import .* from "(.*)";$', response.text, re.MULTILINE)
        waiting += [normpath(join(dirname(address), name)) for name in imported]
    assert "page/vendor/markdown-it.js" in seen


def test_the_licences_are_those_of_the_library_that_is_served(server):
    name_and_version = re.search(r"markdown-it [\d.]+", server.http.get("/page/vendor/markdown-it.js").text)[0]
    assert name_and_version in server.http.get("/page/vendor/LICENSES.txt").text
