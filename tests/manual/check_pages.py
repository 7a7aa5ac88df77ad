"""Checks that the manual is within its limit of words, and that every link in it resolves."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

MOST_WORDS = 28_000
ROOT = Path(__file__).resolve().parents[2]


def prose(page: Path) -> str:
    """The page without its blocks of code."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page: Path) -> set[str]:
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> Iterator[str]:
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            yield f"{page.relative_to(ROOT)} links to {link}, but there is no such file"
        elif anchor and anchor not in anchors(target):
            yield f"{page.relative_to(ROOT)} links to {link}, but there is no such heading"


def main() -> int:
    manual = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    notes = sorted([*ROOT.glob("kernels/**/*.md"), *ROOT.glob("server/**/*.md")])
    pages = [*manual, *notes, ROOT / "CHANGELOG.md"]
    faults = [fault for page in pages for fault in broken_links(page)]
    words = sum(len(page.read_text("utf-8").split()) for page in manual)
    if words > MOST_WORDS:
        faults.append(f"README.md and docs/ have {words} words, but may have {MOST_WORDS}")
    print(*faults, f"Checked the links of {len(pages)} pages and {words} words", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
