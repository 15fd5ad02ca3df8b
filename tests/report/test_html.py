"""The HTML report, in Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import paritycheck
from paritycheck.report.html import render
from paritycheck.result import Tensors
from paritycheck.result.log_probs import LogProb, StepGap
from tests.standards.runs import write_run
from tests.support import cli, nudged, pair

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")


def in_browser(tmp_path, page, script):
    """Open the page, run a function's body after it, and return what that gives."""
    watch = "<script>errors = []; onerror = alert = (message) => errors.push(message)</script>"
    probe = f"""<script>
        const all = (selector) => [...document.querySelectorAll(selector)];
        document.title = JSON.stringify([(() => {{ {script} }})(), errors]);
    </script>"""
    path = tmp_path / "page.html"
    path.write_text(page.replace("<title>", watch + "<title>", 1).replace("</body>", probe + "</body>"))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    done = subprocess.run([CHROMIUM, *flags, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=120)
    value, errors = json.loads(html.unescape(re.search("<title>(.*?)</title>", done.stdout)[1]))
    assert errors == []
    return value


def test_every_chart_is_drawn(tmp_path):
    cli("record", write_run(tmp_path / "first"), "--standard", tmp_path / "s.json")
    dump = write_run(tmp_path / "run", fault=("blocks.1", 1), loss=0.25)
    gap = {"samples": 2, "log_prob_mean_abs_diff": 3e-4, "approx_kl": 0, "ratio_abs_minus_1": 0, "clipfrac": 1}
    log_prob = LogProb(**gap, derived=False, clip_range=1e-4, steps=(StepGap(**gap, step=1, latent_rounding=1e-5),))
    page = render(replace(paritycheck.compare(dump, standard=tmp_path / "s.json"), log_prob=log_prob))
    assert not re.search(r"(src|href)=|url\(|@import", page)
    found = in_browser(
        tmp_path,
        page,
        """const top = (selector) => all(selector)[0].getBoundingClientRect().top;
        return {
            titles: all("figure").filter((each) => each.offsetHeight > 60).map((each) => each.children[0].textContent),
            cells: all("#map rect.differs").map((cell) => cell.textContent),
            heat: all("#heat rect").length,
            ordered: top("g.run circle") < top("line.rule") && top("line.rule") < top("g.reference circle"),
            overflows: document.documentElement.scrollWidth > innerWidth,
        };""",
    )
    assert found == {
        "titles": ["Sites against steps", "Error along depth", "Log-prob gap", "Where blocks.1 differs", "train/loss"],
        "cells": [f"{site}, step 1: 0 of 2 bit-exact" for site in ("blocks.1", "blocks.2", "output")],
        "heat": 1,
        "ordered": True,
        "overflows": False,
    }


def test_100_000_tensors_stay_usable_and_markup_stays_text(tmp_path):
    name, values = '</script></title><img src=x onerror=alert(1)>"<!--', np.ones(4, np.float32)
    small = paritycheck.compare(*pair(tmp_path, {name: nudged(values), "x": values}, {name: values, "x": values}))
    unequal, equal = small.sites
    sites = [replace(equal, site=f"blocks.{index}.attn") for index in range(99_999)]
    sites.insert(54_321, unequal)
    page = render(replace(small, sites=tuple(sites), tensors=Tensors(compared=100_000, bit_exact=99_999)))
    found = in_browser(
        tmp_path,
        page,
        """const [filter, unequal] = all("input");
        const names = () => all("#sites td:first-child").map((cell) => cell.textContent);
        const found = {small: all("*").length < 5000, images: all("img").length, marked: all("rect.differs").length};
        all("#more")[0].click();
        found.more = names().length;
        unequal.click();
        found.unequal = names();
        unequal.click();
        filter.value = "blocks.77777.";
        filter.dispatchEvent(new Event("input"));
        return {...found, filtered: names()};""",
    )
    expected = {"small": True, "images": 0, "marked": 1, "more": 600}
    assert found == expected | {"unequal": [name], "filtered": ["blocks.77777.attn"]}
