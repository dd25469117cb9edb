"""JupyterLab and the book in Chromium. `make test-browser` builds the book and runs these."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jupytext
import pytest

try:
    from playwright.sync_api import expect, sync_playwright
except ImportError:
    pytest.exit('These tests need playwright: pip install -e ".[browser]"', 1)

ROOT = Path(__file__).resolve().parents[1]
BOOK = ROOT / "build/book"
PAGES = ["index.html", "notebooks/*.html", "docs/*.html", "figures/**/*.html"]
PAGES = sorted(str(page.relative_to(BOOK)) for pattern in PAGES for page in BOOK.glob(pattern))
PATIENCE = 300_000  # milliseconds

#: What a reader can't see of each equation and table, even by scrolling it. On a wide page an
#: equation must fit as it is, and whatever scrolls must have the shadows that say so.
CUT_OFF = """() => {
  const faults = [];
  for (const element of document.querySelectorAll("article mjx-math, article table")) {
    if (!element.checkVisibility()) continue;
    const isTable = element.tagName == "TABLE";
    const say = fault => faults.push(`${fault}: ${(element.closest("mjx-container") || element)
      .textContent.trim().slice(0, 60)}`);
    const parts = isTable ? [element] : [...element.querySelectorAll(":not(mjx-ext) > mjx-c")];
    const edge = (side, pick) => pick(...parts.map(part => part.getBoundingClientRect()[side]));
    let box = isTable ? element : element.parentElement;
    while (box != document.body && getComputedStyle(box).overflowX == "visible")
      box = box.parentElement;
    const frame = box.getBoundingClientRect(), style = getComputedStyle(box);
    const scrolls = ["auto", "scroll"].includes(style.overflowX) && box != document.body;
    if (edge("left", Math.min) < Math.max(frame.left, 0) - 1) say("left side");
    const right = scrolls ? frame.left + box.scrollWidth : Math.min(frame.right, innerWidth);
    if (edge("right", Math.max) > right + 1) say("right side");
    if (!isTable && innerWidth > 1000 && box.scrollWidth > box.clientWidth + 2) say("must scroll");
    if (box.scrollWidth > box.clientWidth + 2 && !style.backgroundAttachment.includes("local"))
      say("no sign that it scrolls");
    if (scrolls && frame.right > innerWidth + 1) say("wider than the page");
    if (!isTable && style.overflowY != "visible") {
      if (edge("top", Math.min) < frame.top - 0.5) say("top");
      if (edge("bottom", Math.max) > frame.bottom + 0.5) say("bottom");
    }
  }
  return faults;
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.exit("These tests need chromium on the path, such as Debian's package.", 1)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE)
        yield context.new_page()


@pytest.fixture(scope="module")
def book():
    handler = partial(SimpleHTTPRequestHandler, directory=BOOK)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_book_is_built():
    assert "notebooks/12_findings.html" in PAGES and "docs/notation.html" in PAGES


def test_the_front_page_has_the_findings(page, book):
    page.goto(f"{book}/index.html")
    findings = page.locator("#what-we-found")
    assert findings.locator("img").evaluate("image => image.naturalWidth") > 500
    assert findings.locator("li").count() > 2 and "Profile: demo" not in findings.inner_text()


@pytest.mark.parametrize("name", ["07_accuracy_tables", "12_findings", "14_claims"])
def test_a_chapter_of_the_demo_leads_to_its_real_results(page, book, name):
    page.goto(f"{book}/notebooks/{name}.html")
    page.locator("article").get_by_role("link", name="the results on real data").click()
    expect(page.locator("article table").first).to_be_visible()
    assert "Profile: demo" not in page.locator("article").inner_text()


def test_search_shows_no_latex(page, book):
    page.goto(f"{book}/search.html?q=eigenvalues")
    expect(page.locator(".search-summary")).to_contain_text("found")
    page.wait_for_load_state("networkidle")
    assert page.locator("#search-results .context").count() > 3
    assert not re.findall(r"\\[(\[a-zA-Z].{0,30}", page.locator("#search-results").inner_text())


@pytest.mark.parametrize("name", PAGES)
def test_nothing_in_the_book_is_cut_off(page, book, name):
    page.goto(f"{book}/{name}")
    page.evaluate(
        "async () => { await window.MathJax?.startup?.promise; await document.fonts.ready }"
    )
    assert page.locator("article .math").count() == page.locator("article .math mjx-math").count()
    assert page.locator("mjx-merror").count() == 0
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(CUT_OFF) == [], f"at {width} pixels"
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("name", ["12_findings", "13_fine_tuning", "14_claims"])
def test_findings_can_be_read_without_scrolling(page, book, name):
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(f"{book}/notebooks/{name}.html")
    tables = page.locator("article table", has_text=" to ").all()
    assert tables
    for table in tables:
        assert table.evaluate("t => t.scrollWidth <= t.closest('.cell_output').clientWidth")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator("#summary li").first.bounding_box()["width"] > 250


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The address of `make lab`'s server, on a copy of the notebooks."""
    folder = tmp_path_factory.mktemp("lab")
    shutil.copytree(ROOT / "notebooks", folder / "notebooks")
    recipe = subprocess.check_output(
        ["make", "-n", "-s", "-o", "setup", "lab"], cwd=ROOT, text=True
    )
    command = [sys.executable, *shlex.split(recipe)[1:], "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", "--port=0", "--LabApp.expose_app_in_browser=True"]
    command += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    private = ["JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
    environment = os.environ | {name: str(folder / f".{name}") for name in private}
    with subprocess.Popen(command, cwd=folder, env=environment) as server:
        try:
            while not (files := list(folder.glob(f".{private[0]}/jpserver-*.html"))):
                assert server.poll() is None, "JupyterLab did not start"
                time.sleep(0.5)
            facts = json.loads(next(files[0].parent.glob("*.json")).read_bytes())
            yield f"http://127.0.0.1:{facts['port']}", facts["token"]
        finally:
            server.terminate()


def test_lab_opens_the_notebooks_folder(page, lab):
    page.goto("{}/?token={}".format(*lab))
    expect(page.locator(".jp-DirListing").get_by_text("00_a_classifier.py")).to_be_visible(
        timeout=PATIENCE
    )


@pytest.mark.parametrize(
    "lesson", sorted(ROOT.glob("notebooks/0[1-4]_*.ipynb")), ids=lambda f: f.stem
)
def test_run_all_shows_no_solution(page, lab, lesson):
    # The page is tall enough for JupyterLab to draw every cell.
    page.set_viewport_size({"width": 1280, "height": 40_000})
    page.goto(f"{lab[0]}/lab/tree/notebooks/{lesson.name}?reset&token={lab[1]}")
    panel = "window.jupyterapp?.shell.currentWidget"
    page.wait_for_function(f"{panel}?.sessionContext?.session?.kernel?.status == 'idle'")
    assert page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")

    sources = jupytext.read(lesson).cells
    cells = page.locator(".jp-Notebook:visible .jp-Cell")
    expect(cells).to_have_count(len(sources))
    solutions = [i for i, cell in enumerate(sources) if "solution" in cell.metadata.get("tags", [])]
    assert len(solutions) >= 3
    for index in solutions:
        output = cells.nth(index).locator(".jp-OutputArea")
        expect(output.locator("summary")).to_be_visible()
        assert output.inner_text().strip() == output.locator("summary").inner_text()
        expect(cells.nth(index).locator(".jp-InputArea-editor")).to_be_hidden()
    output.locator("summary").click()
    expect(output.locator("pre")).to_contain_text("✓")

    if any("sliders(" in cell.source for cell in sources):
        picture = page.locator(".sliders img:visible")
        before = picture.get_attribute("src")
        page.locator(".sliders input").first.click(position={"x": 3, "y": 5})
        expect(picture).not_to_have_attribute("src", before)
        assert page.locator(".jupyter-widgets").count() == 0  # Reopening would lose a widget.
    page.evaluate(f"{panel}.sessionContext.shutdown()")
