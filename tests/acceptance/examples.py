"""The Python examples of the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples():
    return {
        f"{page.stem.replace('-', '_')}_{number}": code
        for page in PAGES
        for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text()), start=1)
    }
