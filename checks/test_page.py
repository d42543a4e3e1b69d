"""The page that `show` draws, in a real browser. Needs the `checks` extra, and Chromium."""

import random
import shutil
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from layerbook import layers as L
from layerbook.text import printable
from tests.helpers.pages import NAMES, conv, stages, twins

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
DEEP = "stage2.3.conv"  # which is folded away when stages(4, 6) opens


@pytest.fixture(scope="module")
def browser():
    found = [*filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))]
    assert found, "these checks need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found[0], args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a model's page, which must then raise no error and ask for nothing but itself."""
    context, file, problems = browser.new_context(), tmp_path / "model.html", []

    def opened(model, fragment="", width=1400):
        file.write_text(model.summary().page(), "utf-8")
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        for event in "pageerror", "console", "dialog":
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda r: r.url.startswith(file.as_uri()) or problems.append(r.url))
        page.goto(file.as_uri() + fragment)
        return page

    yield opened
    context.close()
    assert not problems


def drawn(page):
    return page.locator(".layer > title").all_text_contents()


def box(page, path):
    return page.locator(".layer").nth(drawn(page).index(path))


def selected(page):
    return page.locator(".layer.selected > title").all_text_contents()


def linked(page, title):
    return page.locator(f"aside section:has(h3:text-is('{title}')) .path")


def find(page, text):
    page.fill("#search", text)
    page.press("#search", "Enter")


def height(page):
    return page.locator("#graph").bounding_box()["height"]


@pytest.mark.parametrize(
    "count, blocks, boxes",
    [(2, 2, 20), (4, 6, 30), (4, 40, 6), (1, 100, 103)],
    ids=["everything", "stages only", "nothing", "a lone block"],
)
def test_whole_levels_unfold_while_the_drawing_stays_short(show, count, blocks, boxes):
    assert len(drawn(show(stages(count, blocks)))) == boxes


def test_a_block_too_wide_to_read_opens_folded(show):
    layers = [*map(conv, "abcd"), L.SumLayer(name="add")]
    wide = L.DAGNetwork(layers=layers, links=dict.fromkeys("abcd", "input") | {"add": [*"abcd"]})
    model = L.PipelineNetwork(layers=[*[conv()] * 4, wide])
    assert [len(drawn(show(model, width=width))) for width in (1400, 2200)] == [5, 10]


def test_blocks_fold_and_the_drawing_closes_up(show):
    page = show(stages(4, 6))
    assert len(drawn(page)) == 30
    before, top = height(page), box(page, "stage0.1").bounding_box()["y"]
    box(page, "stage0.1").locator(".fold").click()
    assert "stage0.1.conv" in drawn(page) and height(page) > before + 150
    assert box(page, "stage0.1").bounding_box()["y"] == pytest.approx(top, abs=1)
    box(page, "stage0.1").dblclick()
    assert height(page) == before and selected(page) == ["stage0.1"]
    page.click("#unfold-all")
    assert len(drawn(page)) == 102
    page.click("#fold-all")
    assert drawn(page) == ["stem", "stage0", "stage1", "stage2", "stage3", "head"]
    assert height(page) < 600 and selected(page) == ["stage0"]  # which hides the selected block


def test_a_search_reveals_and_selects(show):
    page = show(stages(4, 6))
    page.keyboard.press("/")
    page.keyboard.type("STAGE2 convolution")
    assert page.text_content("#list-title") == "6 matches"
    assert page.locator(".match").count() == 6 and DEEP not in drawn(page)
    for key in "Enter", "Enter", "Enter", "Enter", "Enter", "Shift+Enter":
        page.keyboard.press(key)
    assert selected(page) == [DEEP]
    expect(box(page, DEEP)).to_be_in_viewport(ratio=1)
    find(page, "stage3.1")
    assert selected(page) == ["stage3.1"]
    find(page, "(.*")
    assert page.text_content("#list-title") == "0 matches" and selected(page) == ["stage3.1"]


def test_the_costliest_layers_are_links(show):
    page = show(stages(4, 6))
    page.locator("#list a").first.click()
    assert selected(page) == ["stage3.5.conv"]
    expect(box(page, "stage3.5.conv")).to_be_in_viewport(ratio=1)
    page.click("#measures :text('Parameters')")
    assert page.locator("#list .path").all_text_contents()[:2] == ["head", "stage3.5.conv"]
    page.click("#list .more")
    assert page.locator("#list a").count() == 26


def test_links_cross_the_borders_of_blocks_and_the_back_button_returns(show):
    page = show(stages(4, 6), "#layer=stage2.0.conv")
    assert linked(page, "Takes").all_text_contents() == ["stage1.5.add"]
    linked(page, "Takes").click()
    assert selected(page) == ["stage1.5.add"] and page.url.endswith("#layer=stage1.5.add")
    assert linked(page, "Feeds").all_text_contents() == ["stage2.0.conv", "stage2.0.add"]
    page.go_back()
    assert selected(page) == ["stage2.0.conv"] and "stage1.5.add" not in drawn(page)
    page.go_forward()
    assert selected(page) == ["stage1.5.add"]

    page = show(twins(), "#layer=block")
    assert linked(page, "Takes").all_text_contents() == ["left"]
    box(page, "again").click()
    assert linked(page, "Feeds").all_text_contents() == ["both", "again"]  # a layer, an output


def test_the_selection_lasts_through_a_pan_a_zoom_and_a_reload(show):
    page = show(stages(4, 6))
    find(page, DEEP)
    start = box(page, DEEP).bounding_box()
    for x in 300, start["x"] + 100:  # from the background, then from another layer's box
        page.mouse.move(x, start["y"] - 40)
        page.mouse.down()
        page.mouse.move(x, start["y"] - 100, steps=3)
        page.mouse.up()
    assert box(page, DEEP).bounding_box()["y"] == pytest.approx(start["y"] - 120, abs=1)
    page.mouse.click(300, 400)
    page.mouse.move(start["x"], start["y"] - 120)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    expect(page.locator("#actual")).to_have_text("123%")
    assert box(page, DEEP).bounding_box()["y"] == pytest.approx(start["y"] - 120, abs=2)
    page.click("#larger")
    before = selected(page), drawn(page), box(page, DEEP).bounding_box()
    page.reload()
    assert (selected(page), drawn(page), box(page, DEEP).bounding_box()) == before
    assert before[0] == [DEEP]


def test_the_keys_work_as_in_a_tree(show):
    page = show(stages(4, 6))
    for keys, path in [
        (["ArrowDown"] * 4, "stage0.1"),
        (["ArrowRight"] * 2, "stage0.1.conv"),
        (["ArrowLeft", "ArrowLeft", "ArrowDown"], "stage0.2"),
        (["Enter", "ArrowDown"], "stage0.2.conv"),
        (["End"], "head"),
    ]:
        for key in keys:
            page.keyboard.press(key)
        assert selected(page) == [path]
        expect(box(page, path)).to_be_focused()
    page.keyboard.press("Escape")
    assert selected(page) == [] and "#" not in page.url


@pytest.mark.parametrize("name", [*NAMES, "__proto__", "a+b&layer=c#%"], ids=range(len(NAMES) + 2))
def test_names_stay_text(show, name):
    block = L.PipelineNetwork(name=name, layers=[conv(name)], description=name, labels=[name])
    page = show(L.DAGNetwork(name=name, inputs=[f"{name}!"], layers=[block], input_shape=(4, 8, 8)))
    text = printable(name)
    assert page.text_content("h1") == page.title() == text
    find(page, f"{text}.{text}")
    page.reload()
    assert selected(page) == [f"{text}.{text}"] and page.text_content("h2") == text
    assert linked(page, "Takes").all_text_contents() == [f"{text}!"]
    assert page.locator("script").count() == 2 and page.locator("img, [onload]").count() == 0


@pytest.mark.parametrize("fragment", ["#%", "#layer=constructor", f"#layer={quote(NAMES[1])}"])
def test_an_address_that_names_no_layer_opens_the_model(show, fragment):
    page = show(twins(), fragment)
    assert selected(page) == [] and page.text_content("h2") == "twins"


def test_a_narrow_window_has_every_part(show):
    page = show(stages(4, 6), f"#layer={DEEP}", width=380)
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    for part in "#search", "#fit", "#list-title", "h2", ".selected .name":
        expect(page.locator(part)).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(
    "model",
    [conv("alone"), L.PipelineNetwork(layers=[]), L.SwitchLayer(mode="Fit", layers=[conv()] * 2)],
    ids=lambda model: type(model).__name__,
)
def test_the_smallest_models_are_drawn(show, model):
    page = show(model)
    assert len(drawn(page)) == len(model.summary().rows)
    for key in "End", "ArrowLeft", "ArrowLeft", "ArrowRight", "Enter", "Escape":
        page.keyboard.press(key)
    page.reload()
    assert page.locator(".end").count() == 2


def test_thousands_of_layers(show):
    page = show(stages(25, 40))
    assert len(drawn(page)) == 27
    page.click("#unfold-all")
    find(page, "stage24.39.add")
    assert page.locator(".layer").count() == 4027 and selected(page) == ["stage24.39.add"]
    expect(page.locator(".layer.selected")).to_be_in_viewport(ratio=1)


CLASHES = """() => {
  const boxes = [...document.querySelectorAll(".box, .end rect")];
  const areas = boxes.map((box) => box.getBoundingClientRect());
  const meet = (a, b) =>
    a.left < b.right - 2 && b.left < a.right - 2 && a.top < b.bottom - 2 && b.top < a.bottom - 2;
  let clashes = areas.filter((a) => areas.some((b) => a !== b && meet(a, b))).length;
  for (const edge of document.querySelectorAll(".edge")) {
    const [length, matrix] = [edge.getTotalLength(), edge.getScreenCTM()];
    for (let at = 0; at < length; at += 12) {
      const { x, y } = edge.getPointAtLength(at).matrixTransform(matrix);
      clashes += areas.some((a) => meet(a, { left: x, right: x, top: y, bottom: y }));
    }
  }
  return clashes;
}"""


@pytest.mark.parametrize("seed", range(3))
def test_no_box_meets_another_or_an_edge_however_blocks_are_folded(show, seed):
    rng = random.Random(seed)

    def tangle(name, depth):
        names = ["input", *"abcdefg"]
        inner = [
            tangle(n, depth - 1) if depth and rng.random() < 0.4 else L.SumLayer(name=n)
            for n in names[1:]
        ]
        links = {
            layer.name: rng.choices(names[: i + 1], k=1 if layer.is_container else rng.randrange(4))
            for i, layer in enumerate(inner)
        }
        return L.DAGNetwork(name=name, layers=inner, links=links)

    page = show(tangle("tangle", 2))
    assert page.evaluate(CLASHES) == 0
    for button in "#unfold-all", ".fold >> nth=-1", "#fold-all":
        page.click(button)
        assert page.locator(".edge").count() and page.evaluate(CLASHES) == 0
