"""Stock ipywidgets in the workbench's dress. There are no others, so it runs wherever ipywidgets does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from workbench.display import STYLESHEET

_LAYOUT = """
.wb-explorer{border:1px solid #8886;border-radius:6px;padding:8px 10px;gap:4px;max-width:1000px}
.wb-explorer .widget-html,.wb-explorer .widget-html-content{min-width:0;max-width:100%;line-height:1.4}
.wb-explorer .widget-toggle-buttons{display:flex;align-items:baseline}
.wb-explorer .widget-toggle-buttons .widget-label{flex:none;margin-right:6px}
.wb-explorer .widget-toggle-button{padding:0 9px;margin:1px;border-radius:4px}
.wb-explorer .widget-toggle-button.mod-active{background:#0072B2;color:#fff;box-shadow:none}
.wb-explorer .widget-button{border-radius:4px}
.wb-explorer .widget-readout{min-width:40px;text-align:left}
.wb-explorer .wb-tabs{border-top:1px solid #8886;padding-top:6px;margin:2px 0}
.wb-explorer .wb-view{max-height:560px;overflow:auto}
.wb-explorer .wb-live{opacity:calc(1 - .6*var(--waiting,0));filter:grayscale(var(--waiting,0));
transition:opacity 0s calc(var(--waiting,0)*.4s),filter 0s calc(var(--waiting,0)*.4s)}
.wb-explorer .wb-stale{opacity:.4;filter:grayscale(1)}
.wb-explorer .wb-waiting{position:absolute;z-index:1;margin:24px 12px;padding:4px 10px;border-radius:4px;
background:#EEDD88;color:#000;pointer-events:none;visibility:var(--notice,hidden);
transition:visibility 0s calc(var(--waiting,0)*.4s)}
.wb-waiting::after{content:"Waiting for Python, which is busy. These results are out of date."}
.wb-explorer svg{width:100%;min-width:400px;max-width:560px;height:auto}
.wb-explorer .wb-row{position:relative;align-items:baseline;border-bottom:1px solid #8884;flex:none}
.wb-explorer .wb-row:hover{background:#8882}
.wb-explorer .wb-row>button{position:static;flex:none;min-width:66px;height:22px;line-height:22px;padding:0}
.wb-row>button::after{content:"";position:absolute;inset:0;z-index:1}
.wb-row .widget-html-content{display:grid;grid-template-columns:58px 38px 1fr;gap:8px;overflow-wrap:anywhere}
.wb-figures{display:flex;flex-wrap:wrap;gap:4px;font-size:11px}
.wb-figures div{flex:1 1 66px;min-width:min-content;padding:4px 8px;background:#8881;border-radius:4px}
.wb-figures b{display:block;font-size:15px;white-space:nowrap}
.wb-problem{padding:2px 10px;border-left:4px solid #D55E00;background:#E69F0026}
.wb-words{min-height:5em;container-type:inline-size}.wb-words summary{cursor:pointer}
@container (max-width:700px){.wb-words>:nth-child(2){min-height:2.8em}}
.wb.wb.wb .wb-words pre,.wb.wb.wb .wb-copy pre{white-space:pre-wrap}
.wb-copy pre{user-select:all}
.wb-steps span{display:inline-block}
.wb.wb.wb.wb-steps pre{white-space:normal}
"""


def stylesheet() -> widgets.HTML:
    return widgets.HTML(f"<style>{STYLESHEET}{_LAYOUT}</style>", layout={"display": "none"})


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(
        children, layout={"flex_flow": "row wrap", "grid_gap": "2px 12px", "align_items": "center"}
    )


def pane(*classes: str) -> widgets.HTML:
    """A place for HTML that was made by `markup`."""
    html = widgets.HTML()
    for name in ("wb", *classes):
        html.add_class(name)
    return html


def button(text: str, tooltip: str, action: Callable[[], object]) -> widgets.Button:
    made = widgets.Button(description=text, tooltip=tooltip, layout={"width": "auto"})
    made.on_click(lambda _: action())
    return made


def labelled(kind: type[widgets.ValueWidget], label: str, width: str = "", **options: Any) -> Any:
    """A control whose label is never cut short."""
    width = width or (f"calc({len(label)}ch + 190px)" if kind is widgets.SelectionSlider else "max-content")
    return kind(description=label, style={"description_width": "initial"}, layout={"width": width}, **options)


def buttons_for(label: str, options: Sequence[Any], **settings: Any) -> widgets.ToggleButtons:
    style = {"description_width": "initial", "button_width": "auto"}
    return widgets.ToggleButtons(description=label, options=options, style=style, **settings)


def offer(control: widgets.ValueWidget, options: Sequence[tuple[str, Any]], wanted: Any = None) -> None:
    """Change a menu's options. It then shows `wanted`, or else its old value, or else the first."""
    values = [value for _, value in options]
    chosen = next((each for each in (wanted, control.value) if each in values), values[0] if values else None)
    with control.hold_sync():
        if list(options) != list(control.options):
            control.options = options
        control.value = chosen
