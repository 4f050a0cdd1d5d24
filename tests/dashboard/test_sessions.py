import re
import subprocess
import sys
import zipfile
from pathlib import Path

from surefoot_api import cookies
from surefoot_api.cookies import PROOF_HEADER
from tests.support.service import Api

pytest_plugins = ["tests.support.service"]

PROOF = {PROOF_HEADER: "1"}
ROOT = Path(__file__).parents[2]


def signed_in(http):
    assert http.post("/session").status_code == 204
    del http.headers["Authorization"]
    return http


def test_the_cookie_is_out_of_scripts_reach_and_is_not_the_token(api):
    cookie = api.http.post("/session").headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and "Secure" not in cookie
    assert api.settings.home_token() not in cookie
    behind_tls = api.http.post("/session", headers={"Origin": "https://surefoot.example"})
    assert "Secure" in behind_tls.headers["set-cookie"]


def test_a_cookie_alone_reads_but_changes_nothing(api):
    job, browser = api.submit(), signed_in(api.client(api.settings.home_token()))
    assert browser.get(f"/jobs/{job}").status_code == 200
    assert browser.post(f"/jobs/{job}/cancel").status_code == 403
    assert api.post_job(http=browser).status_code == 403
    asking = {"Origin": "http://127.0.0.1:1", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in browser.options("/jobs", headers=asking).headers
    assert browser.post(f"/jobs/{job}/cancel", headers=PROOF).json()["state"] == "cancelled"


def test_a_session_has_its_tokens_role_and_ends_with_it(api):
    job, viewer = api.submit(), signed_in(api.client_for("wall", "viewer"))
    assert viewer.post(f"/jobs/{job}/cancel", headers=PROOF).status_code == 403
    with viewer.sse(f"/jobs/{job}/stream?include=logs") as source:
        messages = iter(source)
        assert next(messages).event == "job"
        api.http.delete("/tokens/wall")
        assert list(messages) == []
    assert viewer.get("/jobs").status_code == 401


def test_a_session_outlasts_a_restart_but_not_its_lifetime(api, monkeypatch):
    browser = signed_in(api.client(api.settings.home_token()))
    api.stop()
    api.start(api.port)
    assert browser.get("/jobs").status_code == 200
    monkeypatch.setattr(cookies, "LIFETIME", -1)
    assert browser.get("/jobs").status_code == 401


def test_two_servers_on_one_host_keep_their_own_sessions(api, tmp_path):
    browser = signed_in(api.client(api.settings.home_token()))
    with Api(tmp_path / "other") as other:
        assert browser.get(f"{other.url}/api/v1/jobs").status_code == 401
        browser.post(f"{other.url}/api/v1/session", headers=other.http.headers)
        assert browser.get(f"{other.url}/api/v1/jobs").status_code == 200
    assert browser.get("/jobs").status_code == 200


def test_a_stranger_or_a_damaged_cookie_is_sent_to_sign_in(api):
    name = api.http.post("/session").headers["set-cookie"].partition("=")[0]
    for headers in ({}, {"Cookie": f"{name}=dämaged".encode()}):
        response = api.client().get(f"{api.url}/compare?job=a", headers=headers)
        assert response.status_code == 303
        assert response.headers["location"] == "/signin?next=%2Fcompare%3Fjob%3Da"


def test_every_response_carries_the_policy_and_only_listed_files_are_served(api):
    stranger = api.client()
    static = re.search(r"/static/\w+", stranger.get(f"{api.url}/signin").text)[0]
    expected = {"/signin": 200, "/docs": 200, "/": 303, "/api/v1/jobs": 401}
    expected |= {f"{static}/vendor/plotly-basic.min.js": 200, f"{static}/%2e%2e/pages.py": 404}
    for path, status in expected.items():
        response = stranger.get(api.url + path)
        policy = response.headers["content-security-policy"].split("; ")
        assert response.status_code == status
        assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy)


def test_the_wheel_holds_every_template_and_script(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    source = ROOT / "dashboard"
    files = [p for p in source.rglob("*") if p.suffix in (".html", ".js", ".css", ".svg")]
    files.append(source / "surefoot_dashboard/static/vendor/plotly.LICENSE")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert files and {p.relative_to(source).as_posix() for p in files} <= set(wheel.namelist())
