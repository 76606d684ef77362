"""Every Python and shell block of the manual runs, and its links and its chart hold.

A page's blocks run in order, in one folder and one namespace. A block whose first line is `# NAME.py` or `# NAME.yaml`
is saved under that name, for a later command of the page. manual_files.py has the models and files that it may name.
"""

import re
import runpy
import shutil
import threading
from pathlib import Path

import endpoints
import manual_files
import pytest
from manual_files import ANSWER, ROOT
from manual_reader import Reader
from markdown_it import MarkdownIt
from mock_hub import Hub
from PIL import Image

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOT_RUN = {
    r"(\w+=\S+ )?make ": "it installs, downloads, or runs these tests",
    r"pip install ": "it needs a package index",
    r"hf auth login": "it needs a person and an account",
    r"vllm |python -m sglang": "these are other projects' servers, for GPUs",
    r"python benchmarks/": "it takes minutes",
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def blocks(page):
    return [token for token in tokens(page) if token.type == "fence"]


def commands(block):
    return block.content.replace("\\\n", " ").splitlines() if block.info == "sh" else []


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    manual_files.write_folder(folder := tmp_path_factory.mktemp("manual"))
    return folder


@pytest.fixture(scope="module")
def hub():
    with Hub() as server:
        server.repos |= manual_files.hub_repos()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def reader(start, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(start, tmp_path / "work", symlinks=True))
    with (
        endpoints.serving(lambda _: endpoints.completion(ANSWER)) as (url, _),
        Reader(hub.url, tmp_path / "cache", url.removesuffix("/v1")) as reader,
    ):
        yield reader


@each_page
def test_the_blocks_run(page, reader):
    for block in blocks(page):
        assert block.info in ("python", "sh", "json", "yaml", "csv", "text"), f"Nothing runs a block of {block.info!r}."
        if file := re.match(r"# (\S+\.(?:py|yaml))\n", block.content):
            assert any(file[1] in command for each in blocks(page) for command in commands(each))
            reader.save(file[1], block.content)
        elif block.info == "python":
            reader.python(block.content, page, block.map[0] + 1)
        for command in commands(block):
            if not re.match("|".join(NOT_RUN), command):
                print(f"$ {command}")
                reader.shell(command)


def test_every_exception_is_needed():
    typed = [command for page in PAGES for block in blocks(page) for command in commands(block)]
    assert [pattern for pattern in NOT_RUN if not any(re.match(pattern, command) for command in typed)] == []


def test_every_example_is_run_here_or_by_its_own_test():
    typed = "".join(command for page in PAGES for block in blocks(page) for command in commands(block))
    tested = re.findall(r'example\("(\w+)"', Path(__file__).with_name("test_examples.py").read_text())
    examples = [file.relative_to(ROOT) for file in ROOT.glob("examples/**/*.*") if file.suffix != ".pyc"]
    assert [file for file in examples if str(file) not in typed and file.stem not in tested] == []


@each_page
def test_links_lead_to_files_and_headings(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    for link in filter(None, (each.attrGet("href") or each.attrGet("src") for each in inline)):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / (name or page.name)
            assert target.exists(), link
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], link


def test_the_map_of_the_paper_names_what_the_files_define():
    found = re.findall(r"((?:`\w+`(?:, )?)+) in \[.*?\]\((.*?)\)", (ROOT / "docs/architecture.md").read_text("utf-8"))
    assert found
    for names, file in found:
        for name in re.findall(r"\w+", names):
            assert re.search(rf"(def|class) {name}\b|self\.{name} =", (ROOT / "docs" / file).read_text("utf-8")), name


def test_the_chart_shows_the_readmes_table(tmp_path):
    chart = runpy.run_path(str(ROOT / "docs/pictures/chart.py"))
    chart["draw"](chart["speed_table"](), tmp_path / "speed.png")
    with Image.open(tmp_path / "speed.png") as fresh, Image.open(chart["PICTURE"]) as shown:
        assert shown.text["Description"] == fresh.text["Description"], "Run python docs/pictures/chart.py."
