import json

import pytest

from ovenbird.server import limits
from tests.server.serving import HELLO, in_thread, wait_until

CHAT = "/v1/chat/completions"
BODY = {"messages": HELLO, "max_tokens": 1}


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8080", 200),
        ("LOCALHOST", 200),
        ("[::1]:8080", 200),
        ("other.example", 403),
        ("127.0.0.1.other.example", 403),
        ("localhost.other.example:8080", 403),
        ("[", 403),
    ],
)
def test_host_header(server, host, status):
    assert server.http.get("/v1/models", headers={"Host": host}).status_code == status


@pytest.mark.parametrize(
    "origin",
    ["https://other.example", "http://localhost.other.example", "http://localhost:1@other.example", "file://", "null"],
)
def test_other_sites_are_refused_and_get_no_cors(server, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    for response in (server.http.post(CHAT, json=BODY, headers=headers), server.http.options(CHAT, headers=headers)):
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("path", "site", "mode", "destination", "status"),
    [
        ("/props", "cross-site", "no-cors", "image", 403),
        ("/props", "same-site", "no-cors", "script", 403),
        ("/props", "cross-site", "navigate", "document", 403),
        ("/", "cross-site", "navigate", "iframe", 403),
        ("/", "cross-site", "navigate", "document", 200),  # a link to the chat page
        ("/props", "none", "navigate", "document", 200),  # typed into the address bar
        ("/props", "same-origin", "cors", "empty", 200),
        ("/props", "cross-site", "cors", "empty", 200),  # Electron, which leaves out the Origin
    ],
)
def test_a_browser_says_whose_request_it_is_even_with_no_origin(server, path, site, mode, destination, status):
    headers = {"Sec-Fetch-Site": site, "Sec-Fetch-Mode": mode, "Sec-Fetch-Dest": destination}
    assert server.http.get(path, headers=headers).status_code == status


@pytest.mark.parametrize(
    "origin",
    ["http://localhost:3000", "https://127.0.0.1", "app://obsidian.md", "vscode-webview://0a1b", "tauri://localhost"],
)
def test_this_machines_pages_and_desktop_applications_are_let_in(server, origin):
    preflight = server.http.options(
        "/api/delete", headers={"Origin": origin, "Access-Control-Request-Method": "DELETE"}
    )
    for response in (preflight, server.http.post(CHAT, json=BODY, headers={"Origin": origin})):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)


def test_the_servers_own_page_is_let_in(server):
    assert server.http.post(CHAT, json=BODY, headers={"Origin": server.url}).status_code == 200


def test_allowed_hosts_and_origins(catalog):
    app = "https://app.example"
    with in_thread(catalog, allowed_hosts=("llm.example",), allowed_origins=(app,), api_key="key") as server:
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = server.http.options(CHAT, headers={"Origin": app, **asking})
        keyless = server.http.post(CHAT, json=BODY, headers={"Origin": app, "Host": "llm.example:443"})
        stranger = server.http.get("/health", headers={"Origin": "https://other.example"})
    assert [response.status_code for response in (preflight, keyless, stranger)] == [200, 401, 403]
    assert preflight.headers["access-control-allow-origin"] == keyless.headers["access-control-allow-origin"] == app


def test_api_key(catalog):
    with in_thread(catalog, api_key="sécret") as server:
        for offered in (
            b"",
            b"Bearer",
            b"Bearer wrong",
            b"Basic s\xc3\xa9cret",
            b"Bearer s\xc3\xa9cre",
            b"Bearer \xff",
        ):
            response = server.http.post(CHAT, json=BODY, headers={"Authorization": offered})
            assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
        assert server.http.post(CHAT, json=BODY, headers={"Authorization": "bearer sécret".encode()}).status_code == 200
        paths = ("/", "/page/main.js", "/health", "/metrics", "/v1/models", "/openapi.json")
        assert [server.http.get(path).status_code for path in paths] == [200, 200, 200, 401, 401, 401]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("path", "limit"), [(CHAT, "BODY_BYTES"), ("/v1/audio/transcriptions", "UPLOAD_BYTES")])
def test_size_limits(server, monkeypatch, path, limit, chunked):
    monkeypatch.setattr(limits, limit, 1 << 20)
    body = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + bytes(1 << 20)
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    response = server.http.post(path, content=iter([body]) if chunked else body, headers=headers)
    assert (response.status_code, response.json()["error"]["message"]) == (413, "the body is over the limit of 1 MiB")


def test_the_bodies_in_progress_share_a_limit(server, gate, monkeypatch):
    body = BODY | {"prompt_cache_key": "x" * 6000}
    monkeypatch.setattr(limits, "ALL_BODIES_BYTES", 10_000)
    with server.send(CHAT, body) as first:
        wait_until(server.sequences)
        assert server.http.post(CHAT, json=body).status_code == 429
        gate.open()
        assert first.recv(12) == b"HTTP/1.1 200"
    assert server.http.post(CHAT, json=body).status_code == 200


def test_a_body_that_never_ends_is_given_up(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_IDLE_SECONDS", 0.05)
    with server.send(CHAT, BODY, withhold=1) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")


def test_a_full_queue_is_a_429_until_it_has_room(catalog, gate):
    with in_thread(catalog, max_requests=2) as server:
        first, second = server.send(CHAT, BODY), server.send(CHAT, BODY)
        wait_until(lambda: server.sequences() == 2)
        refused = server.http.post(CHAT, content=json.dumps(BODY))
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert server.http.get("/health").status_code == 200
        gate.open()
        with first, second:
            assert first.recv(12) == second.recv(12) == b"HTTP/1.1 200"
        assert server.http.post(CHAT, json=BODY).status_code == 200
        assert server.metric("ovenbird_requests_total", route=CHAT, status="429") == 1
