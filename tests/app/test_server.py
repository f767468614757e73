"""Tests of the server's authorization, limits and cleanup, on a server started on 127.0.0.1."""

import http.client
import json
import signal
import sys
import time
from urllib.parse import urlsplit

import pytest
from error_assertions import raises_error
from serving import run_app

import partialout as po
from partialout.app import serve_app
from partialout.app.uploads import MAX_UPLOAD_BYTES

STUDENTS_CSV = po.example("students").write_csv().encode()
MODEL_FIELDS = {"y": "y", "x": "x", "controls": ["z"]}


@pytest.fixture(scope="module")
def temp_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("app")


@pytest.fixture(scope="module")
def app_url(temp_directory):
    with run_app(temp_directory) as (_, app_url):
        yield app_url


def open_connection(app_url):
    return http.client.HTTPConnection(urlsplit(app_url).netloc, timeout=30)


def send_request(app_url, path="", body=None, **headers):
    """Send a GET request to the app, or a POST if `body` is given; return the status and body.

    `path` is relative to `app_url`; with a leading slash it is absolute and omits the token. A dict
    or list `body` is sent as JSON, and a JSON response is decoded.
    """
    connection = open_connection(app_url)
    request_path = path if path.startswith("/") else urlsplit(app_url).path + path
    body = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request("GET" if body is None else "POST", request_path, body, headers)
    response = connection.getresponse()
    content = response.read()
    connection.close()
    is_json = "json" in response.headers.get("Content-Type", "")
    return response.status, json.loads(content) if is_json else content


def list_uploads(temp_directory):
    return [path for path in temp_directory.glob("partialout-*/*") if path.is_file()]


def test_server_binds_loopback_with_long_token(app_url):
    assert urlsplit(app_url).hostname == "127.0.0.1"
    assert len(urlsplit(app_url).path.strip("/")) >= 32
    status, page = send_request(app_url)
    assert status == 200
    assert b"Drop a file" in page


@pytest.mark.parametrize("path", ["/", "/wrong/", "/wrong/table", "/wrong/upload", "/%C3%A9/"])
def test_request_without_token_is_forbidden(app_url, path):
    status, response_body = send_request(
        app_url, path, b"" if path.endswith(("table", "upload")) else None
    )
    assert status == 403
    assert urlsplit(app_url).path.encode() not in response_body


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.invalid"},
        {"Host": "127.0.0.1:1"},
        {"Origin": "http://other.invalid"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_foreign_host_or_origin_is_forbidden(app_url, headers):
    assert send_request(app_url, **headers)[0] == 403
    assert send_request(app_url, "table", b"", **headers)[0] == 403
    same_origin_headers = {"Origin": f"http://{urlsplit(app_url).netloc}"}
    assert (
        send_request(app_url, "table", {"file": "example:students"}, **same_origin_headers)[1][
            "table"
        ]["n"]
        == 5
    )


def test_request_cannot_access_arbitrary_path(app_url, temp_directory, tmp_path):
    private_file = tmp_path / "private.csv"
    private_file.write_bytes(STUDENTS_CSV)
    for path in ("table", "answer", "download/residuals", "download/cells"):
        _, response_body = send_request(app_url, path, {"file": str(private_file), **MODEL_FIELDS})
        assert response_body["error"]["code"] == "upload_expired"
    assert send_request(app_url, "app.css")[0] == 404
    existing_uploads = set(list_uploads(temp_directory))
    _, upload_response = send_request(app_url, "upload?name=../outside.csv", STUDENTS_CSV)
    (new_upload,) = set(list_uploads(temp_directory)) - existing_uploads
    assert "outside" not in new_upload.name
    assert not (temp_directory / "outside.csv").exists()
    assert send_request(app_url, "table", upload_response)[1]["table"]["name"] == "outside.csv"


def test_oversized_upload_is_rejected_before_body_is_sent(app_url):
    connection = open_connection(app_url)
    connection.putrequest("POST", f"{urlsplit(app_url).path}upload?name=a.csv")
    connection.putheader("Content-Length", str(MAX_UPLOAD_BYTES + 1))
    connection.endheaders()
    response = connection.getresponse()
    assert (response.status, b"200 MB" in response.read()) == (413, True)
    connection.close()


def test_aborted_upload_is_deleted(app_url, temp_directory):
    def wait_for_upload_count(expected_count):
        deadline = time.monotonic() + 20
        while len(list_uploads(temp_directory)) != expected_count:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    initial_count, connection = len(list_uploads(temp_directory)), open_connection(app_url)
    connection.putrequest("POST", f"{urlsplit(app_url).path}upload?name=a.csv")
    connection.putheader("Content-Length", "1000")
    connection.endheaders(b"y,x\n")
    wait_for_upload_count(initial_count + 1)
    connection.close()
    wait_for_upload_count(initial_count)


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        [],
        {"file": 3},
        {"file": "example:students", "path": "a.csv"},
        {"file": "example:students", "fixes": [{"label": "", "case_mode": "exp"}]},
        {"file": "example:students", "filters": [{"column": "x", "sign": ">", "value": []}]},
    ],
)
def test_invalid_form_state_returns_400(app_url, body):
    assert send_request(app_url, "answer", body)[0] == 400


def test_error_names_upload_by_original_file_name(app_url):
    _, upload_response = send_request(app_url, "upload?name=empty%20one.csv", b"")
    error = send_request(app_url, "table", upload_response)[1]["error"]
    assert error["code"] == "empty_file"
    assert "empty one.csv" in error["cause"] and "partialout-" not in error["cause"]


def test_port_in_use_and_missing_file_raise(app_url, tmp_path):
    with raises_error("port_unavailable", str(urlsplit(app_url).port)):
        serve_app(port=urlsplit(app_url).port, browser=False)
    with raises_error("file_not_found", "none.csv"):
        serve_app(str(tmp_path / "none.csv"), browser=False)


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM"])
def test_exit_deletes_uploads_but_not_local_file(tmp_path, signal_name):
    (tmp_path / "mine.csv").write_bytes(STUDENTS_CSV)
    with run_app(tmp_path, tmp_path / "mine.csv") as (process, app_url):
        send_request(app_url, "upload?name=a.csv", STUDENTS_CSV)
        assert len(list_uploads(tmp_path)) == 1
        process.send_signal(getattr(signal, signal_name))
        assert process.wait(30) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["mine.csv"]
