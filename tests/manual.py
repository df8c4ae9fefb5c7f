"""The manual's tables of options and settings. `python -m tests.manual` writes them from the declarations."""

import re

from ovenbird.base.options import OPTIONS
from ovenbird.settings import SETTINGS
from tests.support import ROOT

PAGE = ROOT / "docs/python.md"


def table(kind, declarations):
    rows = [f"| {kind} | Meaning | Default |", "|---|---|---|"]
    for name, declared in declarations.items():
        default = declared.unset if declared.default in (None, (), {}) else f"`{declared.default!r}`"
        rows.append(f"| `{name}` | {declared.help} | {default} |")
    return "\n".join(rows) + "\n"


def up_to_date(text):
    for kind, declarations in [("Option", OPTIONS), ("Setting", SETTINGS)]:
        old = re.search(rf"^\| {kind} \|.*\n(\|.*\n)+", text, re.MULTILINE)[0]
        text = text.replace(old, table(kind, declarations))
    return text


if __name__ == "__main__":
    PAGE.write_text(up_to_date(PAGE.read_text("utf-8")), "utf-8")
