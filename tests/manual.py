"""`python -m tests.manual` writes the tables and the types of options and settings, from their declarations."""

import re
import textwrap

from ovenbird.base.options import OPTIONS
from ovenbird.settings import FOR_SCORING, PER_SESSION, SETTINGS
from tests.support import ROOT

PAGE = ROOT / "docs/python.md"
KEYWORDS = ROOT / "src/ovenbird/keywords.py"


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


def typed_dict(header, purpose, declarations, names):
    lines = [f"class {header}:", f'    """{purpose}"""', ""]
    for name in names:
        declared = declarations[name]
        lines.append(f"    {name}: {declared.domain.annotation} | None")
        lines += textwrap.wrap(f'"""{declared.help}"""', 120, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(lines) + "\n"


def keywords():
    """The module's docstring and imports stay as they are."""
    opening, _, _ = KEYWORDS.read_text("utf-8").partition("\n\nclass ")
    per_call = [name for name in SETTINGS if name not in PER_SESSION]
    classes = [
        typed_dict("EngineOptions(TypedDict, total=False)", "The options of `Engine`.", OPTIONS, OPTIONS),
        typed_dict("CallSettings(TypedDict, total=False)", "The settings of one reply.", SETTINGS, per_call),
        typed_dict("SessionSettings(CallSettings, total=False)", "The settings of a session.", SETTINGS, PER_SESSION),
        typed_dict("ScoreSettings(TypedDict, total=False)", "Those of `score` and `choose`.", SETTINGS, FOR_SCORING),
    ]
    return "\n\n".join([opening, *classes])


if __name__ == "__main__":
    KEYWORDS.write_text(keywords(), "utf-8")
    PAGE.write_text(up_to_date(PAGE.read_text("utf-8")), "utf-8")
