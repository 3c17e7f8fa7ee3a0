import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from lidaraudit.api import write_html
from tests.report.audits import replayed, scanned

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

USE_THE_FILTER = """<script>
const visible = () => [...document.querySelectorAll(".finding")].filter((row) => row.offsetParent).length;
const choose = (id, value) => {
  const control = document.getElementById(id);
  control.value = value;
  control.dispatchEvent(new Event("input", { bubbles: true }));
  return visible();
};
const seen = { all: visible(), errors: choose("severity", "error"), searched: choose("search", "TILE_00") };
seen.counter = document.getElementById("shown").value;
seen.contradiction = choose("check", "isolated-island");
document.querySelector('rect[data-path$="0020.laz"]').dispatchEvent(new Event("click", { bubbles: true }));
seen.clicked = visible();
document.title = JSON.stringify(seen);
</script>"""


def page_for(audit):
    write_html(audit, "report.html")
    return Path("report.html").read_text(encoding="utf-8")


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium on PATH")
def test_the_filter_in_a_browser(tmp_path):
    page = tmp_path / "driven.html"
    page.write_text(page_for(scanned(1400)) + USE_THE_FILTER, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    command = [BROWSER, *(f"--{flag}" for flag in flags.split()), "--disable-sync", f"--user-data-dir={tmp_path}/home"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    dom = subprocess.run([*command, "--dump-dom", page.as_uri()], capture_output=True, encoding="utf-8", timeout=120)
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom.stdout)[1]))
    assert seen == {"all": 840, "errors": 140, "searched": 10, "counter": "10 of 840", "contradiction": 0, "clicked": 2}


def test_the_page_needs_no_other_file():
    page = page_for(scanned(1400))
    assert {link.partition(":")[0] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data"}
    assert not re.search(r"url\(|@import|https?:", page)
    assert len(page) < 1_000_000


def test_footprints_take_their_files_worst_severity():
    boxes = dict(re.findall(r'<rect class="(\w+)".*data-path="raw/tile_(\d+)', page_for(scanned(3))))
    assert boxes == {"error": "0000", "clean": "0001", "warning": "0002"}


def test_a_cloud_that_fails_batches_is_drawn_as_an_error():
    audit, replay = scanned(2), replayed(crashes=1).replay
    causes = (replace(replay.causes[0], cloud=audit.scan.files[1].path),)
    page = page_for(replace(audit, replay=replace(replay, causes=causes)))
    assert re.search(r'<rect class="error".*tile_0001.*failed batches', page)


def test_far_apart_sites_get_a_map_each():
    page = page_for(scanned(6, lambda n: (n * 100 + n // 3 * 1e6, 0, n * 100 + n // 3 * 1e6 + 100, 100)))
    assert page.count("<svg") == 2


@pytest.mark.parametrize("footprint", [None, (5, 5, 5, 5), (0, 0, float("inf"), 1), (-1e308, 0, 1e308, 1)])
def test_any_footprint_can_be_drawn(footprint):
    page = page_for(scanned(2, lambda n: footprint))
    assert "tile_0000.laz" in page
    assert not re.search(r'="-?(nan|inf)', page)
