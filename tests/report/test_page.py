"""The page, in headless Chromium."""

import shutil

import msgspec
import pytest

from stallwart.diagnose.engine import diagnose
from stallwart.privacy.structures import map_text
from stallwart.report.writing import make_report
from tests.report.invented import large_job, save_incident, stored_evidence

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = "\"'></pre></title></script><script>window.ran=1</script><img src=x onerror=window.ran=1>{{7*7}}`<b>`\u202e"
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")


def test_the_page_is_readable_offline_and_the_jobs_text_is_inert(tmp_path):
    from playwright.sync_api import sync_playwright

    culprit = large_job(tmp_path / "large", hosts=125, samples=8)
    evidence = stored_evidence("device-assert")
    incident = map_text(diagnose(evidence), lambda text: text + HOSTILE)
    hostile = map_text(evidence, lambda text: text + HOSTILE)
    fields = {**msgspec.structs.asdict(incident), "detected_at": 1_790_300_000.0}
    shutil.copytree(tmp_path / "large" / "timelines", tmp_path / "hostile" / "timelines", ignore=lambda _, n: n[1:])
    save_incident(tmp_path / "hostile" / "incident-1", hostile, HOSTILE, **fields)
    for name in ("large", "hostile"):
        (tmp_path / f"{name}.html").write_bytes(make_report(str(tmp_path / name), "a.html", keep_names=True)[0])
    assert (tmp_path / "large.html").stat().st_size < 500_000

    with sync_playwright() as playwright:
        page, requests, complaints = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)

        page.goto((tmp_path / "large.html").as_uri())
        check_the_large_job(page, culprit)
        page.goto((tmp_path / "hostile.html").as_uri())
        assert HOSTILE[:-1] in page.inner_text("h1")
        assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 1]
        assert "\u202e" not in page.content()
    assert requests == [(tmp_path / f"{name}.html").as_uri() for name in ("large", "hostile")]
    assert complaints == []


def check_the_large_job(page, culprit):
    tops = [page.locator(part).bounding_box()["y"] for part in ("#verdict", "#timeline", "#waits", "h2:text('Stacks')")]
    assert tops == sorted(tops)
    assert "125 hosts, with 1,000 ranks" in page.inner_text("#verdict")
    whole = page.locator(".plot").first
    assert whole.locator(".at-fault").inner_text() == f"rank {culprit}"
    assert 10 < whole.locator(".lanes svg").count() < 40
    assert whole.locator(".mark").all_inner_texts() == ["3", "2", "1"]
    assert page.locator("#timeline .plot").nth(1).locator(".still").count() > 10
    assert (page.locator(".squares i").count(), page.locator(".squares .culprit").count()) == (1000, 1)
    whole.hover()
    assert "Power: 6" in whole.locator(".pointer").inner_text()
    page.mouse.move(0, 0)  # an open tooltip would count in the width below
    whole.locator(".pointer").wait_for(state="hidden")

    light = page.evaluate("getComputedStyle(document.body).color")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).color") != light
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
