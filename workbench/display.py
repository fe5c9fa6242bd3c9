"""The stylesheet, and the base class that makes an object show as HTML in a notebook."""

from collections.abc import Callable

# Gives the HTML of a `Displayed` object. `workbench/__init__.py` sets it, to avoid importing ui/ here.
renderer: Callable[[object], str] = repr

# No colour here is opaque. Each is mixed with the page's own, so one sheet serves light and dark themes.
# A repeated class outranks the notebook's own rules.
STYLESHEET = (
    ".wb{line-height:1.4;text-align:left}.wb p{margin:4px 0}.wb ul{margin:4px 0;padding-left:20px}"
    ".wb .wb-dim{opacity:.75}"
    ".wb.wb.wb pre{margin:4px 0;padding:6px 8px;background:#8881;color:inherit;border:0;border-radius:4px;"
    "font:12.5px/1.45 Menlo,Consolas,'DejaVu Sans Mono',monospace;"
    "white-space:pre;overflow-x:auto;word-break:normal}"
    "div.wb table{border-collapse:collapse;margin:6px 0;font-size:13px;color:inherit;table-layout:auto}"
    "div.wb td,div.wb th{padding:2px 10px;border-bottom:1px solid #8884;text-align:right;max-width:none}"
    "div.wb .wb-text{text-align:left}"
    # Where a line and its notes do not both fit, the notes go under it.
    ".wb-line{display:flex;flex-wrap:wrap;gap:0 10px}"
    ".wb-line>tt{flex:1 1 min(56ch,100% - 7ch);box-sizing:border-box;font:inherit;white-space:pre-wrap;"
    "overflow-wrap:anywhere;padding-left:var(--hang,2ch);text-indent:calc(-1*var(--hang,2ch))}"
    ".wb-line>small{font:inherit;opacity:.6;user-select:none;white-space:pre}"
    ".wb-line>em{font:11px/18px sans-serif;white-space:pre;text-align:right;user-select:none;"
    "margin-left:auto}.wb [title]{cursor:help}"
    ".wb pre b{color:color-mix(in srgb,#0080d0 70%,currentColor)}.wb pre i{opacity:.7}"
    ".wb pre samp{color:color-mix(in srgb,#D55E00 70%,currentColor);font:inherit}"
    ".wb-new{background:#56B4E933}.wb-old,.wb-costly{background:#E69F0038}"
    ".wb-wrong{background:#D55E0030}"
    ".wb-problem{padding:2px 10px;border-left:4px solid #D55E00;background:#E69F0026}"
)


def styled(html: str) -> str:
    """Wrap HTML in the stylesheet. It stays readable where a viewer strips the styles."""
    return f'<div class="wb"><style>{STYLESHEET}</style>{html}</div>'


class Displayed:
    """A mixin for objects that a notebook shows as HTML, which `renderer` makes."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        return styled(renderer(self))
