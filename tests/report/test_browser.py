"""End-to-end tests of the review interface, in headless Chromium."""

import csv
import hashlib
import shlex

import numpy as np
import pytest

from gmmhm_fast.artifacts.evidence import read_evidence
from gmmhm_fast.data import TableOptions, read_manifest
from gmmhm_fast.report import write_report
from tests.data.support import get_labels
from tests.report.support import open_synthetic_report, press_keys, read_gallery_images, run_cli
from tests.support import create_tiny_config, write_image

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
expect = playwright.expect

SCRIPT_TAG, FORMULA, HTML_INJECTION = "<script>", "=1+1", '</script><img src=x onerror="alert(1)">, é'
SPECIAL_NAMES = (SCRIPT_TAG, FORMULA, HTML_INJECTION)


def get_reviewed_count(tab):
    return int(tab.locator("nav .reviewed-count").text_content().split()[0])


def download_verdicts(tab, path, column_count=5):
    with tab.expect_download() as event:
        tab.click("#download")
    assert event.value.suggested_filename == "verdicts.csv"
    event.value.save_as(path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["image", "finding", "given", "verdict", "label", "digest", "revision"]
    return [row[:column_count] for row in rows]


def test_review_verdicts_survive_reload_download_and_retraining(tab, tmp_path, monkeypatch):
    rng, labels_path = np.random.default_rng(0), tmp_path / "labels.csv"
    with labels_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "label"])
        for index in range(90):
            name = f'{SPECIAL_NAMES[index % 2]} "{index}", é.png'
            write_image(tmp_path / name, np.eye(3)[index % 3], rng)
            writer.writerow([name, FORMULA if index < 15 else SPECIAL_NAMES[index % 3]])
    original_bytes = labels_path.read_bytes()
    (tmp_path / "settings.yaml").write_text(create_tiny_config(labels_path, noise="none").to_yaml())
    monkeypatch.chdir(tmp_path)
    run_cli("train", "--config", "settings.yaml", "--out", "first")

    tab.goto((tmp_path / "first" / "report.html").as_uri())
    assert tab.locator("script").count() == 2
    assert set(SPECIAL_NAMES) <= set(tab.locator("#flags tbody th").all_text_contents())
    classes = read_evidence(tmp_path / "first").classes
    tab.select_option("#class-filter", str(classes.index(FORMULA)))
    assert set(tab.locator(".tile .given").all_text_contents()) == {FORMULA}
    confirmed_image, _, unsure_image, _ = images = tab.locator(".tile .image-name").all_text_contents()[:4]

    tab.locator(".tile").first.click()
    expect(tab.locator("#viewer .image-name")).to_have_text(confirmed_image)
    expect(tab.locator("#viewer-image")).to_have_js_property("naturalWidth", 24)
    expect(tab.locator("#heat-map")).to_be_hidden()
    press_keys(tab, "h")
    expect(tab.locator("#heat-map")).to_be_visible()
    expect(tab.locator("#heat-map")).to_have_js_property("width", 24)
    tab.click("[data-verdict=confirm]")
    expect(tab.locator("#heat-map")).to_be_hidden()
    press_keys(tab, str(classes.index(HTML_INJECTION) + 1), "u", "x", "c", "z", "Escape")
    tab.reload()
    assert get_reviewed_count(tab) == 4
    tab.select_option("#state-filter", "relabel")
    assert tab.locator(".tile .badge").all_text_contents() == [f"Changed to {HTML_INJECTION}"]

    rows = download_verdicts(tab, tmp_path / "verdicts.csv")
    verdicts = [["confirm", ""], ["relabel", HTML_INJECTION], ["unsure", ""], ["unusable", ""]]
    cells = [f"'{image}" if image.startswith("=") else image for image in images]
    assert sorted(rows) == sorted([cell, "", "'=1+1", *rest] for cell, rest in zip(cells, verdicts, strict=True))

    for name in "train", "apply":
        run_cli(*shlex.split(tab.text_content(f"#{name}-command"))[1:])
    evidence = read_evidence(tmp_path / "first-round2")
    given = {image: classes[label] for image, label in zip(evidence.images, evidence.given, strict=True)}
    assert [given.get(image) for image in images] == [FORMULA, HTML_INJECTION, FORMULA, None]
    assert labels_path.read_bytes() == original_bytes
    assert get_labels(read_manifest("first-labels", TableOptions(image_directory="."))) == given
    gallery_images = read_gallery_images(tmp_path / "first-round2" / "report.html")
    assert set(images).intersection(gallery_images) == {unsure_image}

    # The second review resolves the unsure verdict. Its download retains the other verdicts.
    tab.goto((tmp_path / "first-round2" / "report.html").as_uri())
    tab.select_option("#state-filter", "unsure")
    tab.click("#start-review")
    press_keys(tab, "c")
    resolved_rows = [[cell.replace("unsure", "confirm") for cell in row] for row in rows]
    assert download_verdicts(tab, tmp_path / "second.csv") == resolved_rows
    run_cli("report", "first-round2", "--verdicts", tmp_path / "second.csv")
    tab.reload()
    assert get_reviewed_count(tab) == 0
    assert download_verdicts(tab, tmp_path / "third.csv") == resolved_rows


def test_viewer_multilabel_relabel_inverts_and_unusable_applies_to_all_findings(tab, tmp_path):
    open_synthetic_report(tab, tmp_path, classes=SPECIAL_NAMES, multilabel=True, given=np.tile([1, 0, 1], (60, 1)))
    tab.click("#start-review")
    expect(tab.locator("#viewer .findings")).to_have_text(f"{SCRIPT_TAG}, {HTML_INJECTION}")
    press_keys(tab, "r", "r", "c", "x")
    assert get_reviewed_count(tab) == 6
    expect(tab.locator("#viewer .image-name")).to_have_text("2.png")
    press_keys(tab, "ArrowLeft", "Backspace", "u", "Escape")  # Clear on any finding removes "unusable"
    assert sorted(download_verdicts(tab, tmp_path / "verdicts.csv")) == [
        ["0.png", "'=1+1", "0", "relabel", "1"],
        ["0.png", HTML_INJECTION, "1", "confirm", ""],
        ["0.png", SCRIPT_TAG, "1", "relabel", "0"],
        ["1.png", HTML_INJECTION, "1", "unsure", ""],
    ]


def test_viewer_ignores_unbound_keys_double_click_and_key_repeat(tab, tmp_path):
    open_synthetic_report(tab, tmp_path)
    press_keys(tab, "c")
    tab.click("#start-review")
    press_keys(tab, "Control+c", "Enter", "Space", "9")
    assert get_reviewed_count(tab) == 0
    tab.dblclick("[data-verdict=confirm]")
    for _ in range(3):
        tab.keyboard.down("u")  # auto-repeat
    tab.keyboard.up("u")
    assert get_reviewed_count(tab) == 2


def test_verdict_store_reads_and_writes_version_1_storage_entries(tab, tmp_path):
    stored = {'gmmhm:synthetic:["0.png",""]': '["0.png","","a","relabel","c"]'}
    open_synthetic_report(tab, tmp_path)
    tab.evaluate("(entries) => { Object.assign(localStorage, entries); }", stored)
    tab.reload()
    expect(tab.locator(".tile .badge").first).to_have_text("Changed to c")
    tab.click("#start-review")
    press_keys(tab, "c")
    added = {'gmmhm:synthetic:["1.png",""]': '["1.png","","b","confirm",""]'}
    entries = tab.evaluate("() => ({ ...localStorage })")
    assert {key: value for key, value in entries.items() if key.startswith("gmmhm:")} == stored | added


def test_viewer_display_controls_set_and_reset_image_filter(tab, tmp_path):
    open_synthetic_report(tab, tmp_path)
    tab.click("#start-review")
    press_keys(tab, "i")
    tab.fill("#contrast", "2")
    expect(tab.locator("#viewer-image")).to_have_css("filter", "invert(1) brightness(1) contrast(2)")
    tab.click("[type=reset]")
    expect(tab.locator("#viewer-image")).to_have_css("filter", "none")


def test_viewer_with_many_classes_relabels_from_select(tab, tmp_path):
    open_synthetic_report(tab, tmp_path, classes=[f"class {index}" for index in range(300)])
    tab.click("#next-page")
    tab.locator(".tile").first.click()
    tab.select_option("#class-select", label="class 33")
    tab.click("#apply-class")
    press_keys(tab, "Escape")
    expect(tab.locator("#page-range")).to_have_text("25 to 30 of 30")
    assert download_verdicts(tab, tmp_path / "verdicts.csv") == [["24.png", "", "class 24", "relabel", "class 33"]]

    tab.click("#start-review")
    tab.locator("#class-search").press_sequentially("class 299")  # its "c" is no shortcut here
    assert tab.locator("#class-select option").count() == 2
    tab.click("#apply-class")
    expect(tab.locator("#last-action")).to_have_text("Image 1: Changed to class 299")


def test_verdict_store_is_shared_between_tabs_and_isolated_by_dataset(isolated_tab, tmp_path):
    tab = isolated_tab
    open_synthetic_report(tab, tmp_path / "one")
    other_tab = tab.context.new_page()
    other_tab.goto(tab.url)
    other_tab.locator(".tile").nth(5).click()
    press_keys(other_tab, "c")
    tab.wait_for_function("() => localStorage.length")
    tab.evaluate("() => dispatchEvent(new Event('focus'))")  # under Playwright, every tab always has the focus
    expect(tab.locator("nav .reviewed-count")).to_have_text("1 of 30 reviewed")

    open_synthetic_report(other_tab, tmp_path / "two", id="other labels")
    assert get_reviewed_count(other_tab) == 0
    other_tab.click("#start-review")
    entry_count = tab.evaluate("() => localStorage.length")
    press_keys(other_tab, "x")
    tab.wait_for_function("count => localStorage.length > count", arg=entry_count)  # Chromium stores asynchronously
    tab.once("dialog", lambda dialog: dialog.accept())
    tab.click("#clear-all")
    other_tab.reload()
    assert (get_reviewed_count(tab), get_reviewed_count(other_tab)) == (0, 1)
    press_keys(tab, "z")
    tab.reload()
    assert get_reviewed_count(tab) == 1


@pytest.mark.parametrize(
    "init_script",
    [
        "Object.defineProperty(window, 'localStorage', { get() { throw new DOMException('', 'SecurityError'); } })",
        "Storage.prototype.setItem = (key, text) => { if (text) throw new DOMException('', 'QuotaExceededError'); }",
    ],
    ids=["security_error", "quota_exceeded"],
)
def test_verdict_store_without_storage_warns_and_downloads(tab, tmp_path, init_script):
    tab = tab.context.new_page()  # the script cannot be removed from the shared tab
    tab.add_init_script(init_script)
    open_synthetic_report(tab, tmp_path)
    tab.click("#start-review")
    press_keys(tab, "c", "c")
    expect(tab.locator("#viewer .storage-warning")).to_be_visible()
    press_keys(tab, "Escape")
    assert len(download_verdicts(tab, tmp_path / "verdicts.csv")) == 2


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_double_click_does_not_reach_control_under_opened_or_closed_viewer(tab, tmp_path):
    open_synthetic_report(tab, tmp_path, image_count=8)
    tab.click("#start-review")
    press_keys(tab, *"c" * 7)
    selectors = ["#viewer .undo", "#clear-verdict", "[data-verdict=unsure]"]
    positions = [get_center(tab.locator(selector)) for selector in selectors]
    # The first click closes the viewer, and the second one lands on the gallery's Undo button.
    tab.mouse.click(*positions[2])
    expect(tab.locator("#review-complete")).to_be_visible()
    tab.mouse.move(*get_center(tab.locator("#review .undo")))
    tab.mouse.down(click_count=2)
    tab.mouse.up(click_count=2)
    assert get_reviewed_count(tab) == 8

    for x, y in positions:
        tab.evaluate("(y) => scrollBy(0, document.querySelector('.tile').getBoundingClientRect().top + 50 - y)", y)
        tab.mouse.dblclick(x + 12, y)  # x itself may be between two tiles
        expect(tab.locator("#viewer")).to_be_visible()
        expect(tab.locator("#viewer .badge")).to_have_text("Confirmed")
        assert get_reviewed_count(tab) == 8
        press_keys(tab, "Escape")
        expect(tab.locator(".tile:focus")).to_have_count(1)
    assert [row[3] for row in download_verdicts(tab, tmp_path / "verdicts.csv")].count("confirm") == 7


def test_multilabel_image_stays_unusable_after_verdict_on_other_finding(tab, tmp_path):
    open_synthetic_report(tab, tmp_path, multilabel=True, given=np.ones((60, 3), int))
    tab.click("#start-review")
    press_keys(tab, "r", "x", "ArrowLeft", "c")
    expect(tab.locator("#last-action")).to_contain_text("stays unusable")
    press_keys(tab, "Escape")
    tab.reload()
    digest = "sha256-" + hashlib.sha256((tmp_path / "0.png").read_bytes()).hexdigest()[:16]
    assert download_verdicts(tab, tmp_path / "verdicts.csv", 7) == [
        ["0.png", "", "", "unusable", "", digest, ""],
        ["0.png", "a", "1", "relabel", "0", digest, ""],
        ["0.png", "c", "1", "confirm", "", digest, ""],
    ]


def test_full_storage_keeps_saved_verdicts_after_reload(tab, tmp_path):
    open_synthetic_report(tab, tmp_path)
    tab.click("#start-review")
    press_keys(tab, "c", "x")
    tab.evaluate("""() => {
      for (let exponent = 22; exponent >= 0; exponent--) {
        try { localStorage.setItem(exponent, "x".repeat(2 ** exponent)); } catch {}
      }
    }""")
    tab.reload()
    assert get_reviewed_count(tab) == 2
    expect(tab.locator("#review .storage-warning")).to_be_visible()
    tab.click("#start-review")
    press_keys(tab, "u", "Escape")
    assert [row[3] for row in download_verdicts(tab, tmp_path / "verdicts.csv")] == ["confirm", "unusable", "unsure"]


def test_page_asks_before_closing_until_verdicts_are_downloaded(tab, tmp_path):
    is_prevented = "() => !dispatchEvent(new Event('beforeunload', { cancelable: true }))"
    open_synthetic_report(tab, tmp_path, image_count=6)
    tab.click("#start-review")
    press_keys(tab, "c", "Escape")
    assert tab.evaluate(is_prevented)
    download_verdicts(tab, tmp_path / "verdicts.csv")
    assert not tab.evaluate(is_prevented)


def test_undo_shows_filtered_image_and_given_digit_confirms(tab, tmp_path):
    open_synthetic_report(tab, tmp_path)
    tab.click("#start-review")
    press_keys(tab, "1")
    expect(tab.locator("#last-action")).to_have_text("Image 1: Confirmed")
    press_keys(tab, "x", "Escape")
    tab.select_option("#class-filter", "2")
    tab.click("#review .undo")
    expect(tab.locator(".tile:focus .image-name")).to_have_text("1.png")
    tab.select_option("#class-filter", "2")
    tab.click("#start-review")
    press_keys(tab, "z")
    expect(tab.locator("#viewer .image-name")).to_have_text("0.png")
    assert get_reviewed_count(tab) == 0


def test_download_keeps_local_verdict_that_contradicts_import_unless_revised(tab, tmp_path):
    open_synthetic_report(tab, tmp_path)
    tab.click("#start-review")
    press_keys(tab, "c", "c", "c")
    (tmp_path / "other.csv").write_text("image,verdict,revision\n0.png,unusable\n1.png,unusable,1\n2.png,unsure,1")
    write_report(tmp_path, verdicts=tmp_path / "other.csv")
    tab.reload()
    tab.select_option("#state-filter", "unsure")
    tab.click("#start-review")
    press_keys(tab, "x")
    assert [(row[0], row[3], row[6]) for row in download_verdicts(tab, tmp_path / "verdicts.csv", 7)] == [
        ("0.png", "unusable", ""),
        ("0.png", "confirm", ""),
        ("1.png", "unusable", "1"),
        ("2.png", "unusable", "1"),
    ]
