"""Each kind of page on a phone, on a desktop and on A4."""

import base64
import re
from pathlib import Path

import pytest

from certgap.reporting import load_run, write_report
from certgap.reporting.canvas import Canvas, look, styled
from tests.reporting import synthetic

#: Widths in pixels. That of A4 is within the page's margins.
SIZES = [(360, "screen"), (1280, "screen"), (688, "print")]
CUT_OFF = """[...document.querySelectorAll("body *")].filter(element => {
    const box = element.getBoundingClientRect(), frame = element.closest(".table") ?? document.documentElement;
    const spills = element.clientWidth && element.scrollWidth > element.clientWidth + 1;
    return element.checkVisibility() && (spills || box.left < 0 || box.right > frame.getBoundingClientRect().right + 1);
}).map(element => element.outerHTML.slice(0, 80))"""
BADLY_PLACED = """() => {
    const box = element => element.getBoundingClientRect(), whole = box(document.querySelector("svg"));
    const inside = b => b.left >= whole.left - 1 && b.right <= whole.right + 1 && b.bottom <= whole.bottom + 1;
    const texts = [...document.querySelectorAll("text")], legend = document.querySelector("#legend_1");
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom - 2 && b.top < a.bottom - 2;
    const bad = texts.filter(t => !inside(box(t)) || texts.some(other => other != t && meet(box(t), box(other))));
    const covers = legend && box(legend).top < box(document.querySelector("#patch_2")).bottom;
    return [...bad.map(text => text.textContent), ...(covers ? ["the legend"] : [])];
}"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return synthetic.pages(tmp_path_factory.mktemp("pages"))


@pytest.mark.parametrize(
    ("kind", "says", "never"),
    [
        (
            "smoothed",
            ["σ = 0.5, 10,000 draws, α = 0.005, cohen bound", "best attack is caa_plus", "plain accuracy"],
            [],
        ),
        ("linf", ["radius 2/255", "0.0005", "examples/pgd/"], ["draws", "0.007843", "ceiling", "abstain", "votes"]),
        ("no-attacks", ["No attack was run", "2/255"], [" gap", "draws", "dotted", "under attack", "example", "judge"]),
        ("asked", ["radius 8/255", "cannot be ranked"], ["ACR", "r50", "%-C", "median radius", "0.03137"]),
        ("study", ["MACER, σ = 0.25", "MACER: envelope over σ = 0.25, 0.5"], ["(2)"]),
    ],
)
def test_a_page_fits_every_size_and_describes_only_what_is_there(kind, says, never, runs, browser):
    html = write_report(list(map(load_run, runs[kind])), "page.html").read_text("utf-8")
    page = browser.new_page()
    page.goto(Path("page.html").resolve().as_uri())
    text = page.inner_text("body")
    assert [words for words in says if words not in text] == [words for words in never if words in text] == []
    assert page.locator("table").first.get_attribute("class").split()[0] == ("study" if kind == "study" else "answer")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.evaluate("document.querySelector('details')?.toggleAttribute('open')")
    for width, media in SIZES:
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.evaluate(CUT_OFF) == []
        shapes = page.evaluate("[...document.querySelectorAll('table')].map(t => getComputedStyle(t).display)")
        assert width == 360 or set(shapes) == {"table"}
    figures = re.findall(r"data:image/svg\+xml;base64,([^\"]+)", html)
    assert figures
    for figure in figures:
        page.set_content(base64.b64decode(figure).decode())
        assert page.evaluate(BADLY_PLACED) == []


def test_a_legend_holds_many_long_names_in_full(browser):
    @styled
    def draw():
        canvas = Canvas("radius", "accuracy")
        for number in range(20):
            canvas.line(f"_{'W' * 70} no{number}", [0, 1], [0, number], **look(number))
        return canvas.plot("many", "", "svg").content.decode()

    page = browser.new_page()
    page.set_content(svg := draw())
    assert page.evaluate(BADLY_PLACED) == [] and all(f"no{number}<" in svg for number in range(20))
    assert len({look(number)["color"] for number in range(100)}) == 100
