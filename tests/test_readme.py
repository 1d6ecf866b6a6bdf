"""The manual's table of quantisations is the code's, and its links and paths exist."""

import re
from pathlib import Path

from moetune.kernels.backends import AUTO_ORDER, dialect
from moetune.kernels.specs import FORMATS

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_table_of_quantisations_says_what_each_backend_takes():
    page = (ROOT / "docs/sources.md").read_text()
    table = page.partition("| `--quant` |")[2].partition("\n\n")[0]
    header, _, *rows = (
        [cell.strip(" `") for cell in row.split("|")] for row in table.splitlines()
    )
    backends = header[1:-1]
    assert sorted(backends) == sorted(AUTO_ORDER)
    listed = {
        quant.strip("`"): {name for name, cell in zip(backends, row[3:-1], strict=True) if cell}
        for row in rows
        for quant in row[1].split(", ")
    }
    assert listed == {q: {name for name in backends if q in dialect(name).quants} for q in FORMATS}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in (README, *PAGES):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES]
    assert [path for path in paths if f"({path})" not in README.read_text()] == []


def test_every_source_file_and_script_that_a_page_names_exists():
    text = "\n".join(page.read_text() for page in (README, *PAGES))
    paths = re.findall(r"(?<![\w/.])(?:api|db|kernels|tuner|tests)/[\w/.-]*[\w/]", text)
    scripts = [f"tests/bench/{name}.py" for name in re.findall(r"tests\.bench\.(\w+)", text)]
    assert [path for path in paths + scripts if not (ROOT / path).exists()] == []
