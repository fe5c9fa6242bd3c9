"""The widget's CSS."""

from collections.abc import Iterable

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
.wb-words{min-height:5em;container-type:inline-size}.wb-words summary{cursor:pointer}
@container (max-width:700px){.wb-words>:nth-child(2){min-height:2.8em}}
.wb.wb.wb .wb-words pre,.wb.wb.wb .wb-copy pre{white-space:pre-wrap}
.wb-explorer .wb-source{display:block;max-height:330px;overflow:auto;margin:2px 0;border:1px solid #8886;
border-radius:4px;background:#8881}
.wb-explorer .wb-source:focus-within{border-color:#0072B2}
.wb-explorer .wb-source>div{position:relative;overflow:visible}
.wb-explorer .wb-source>div>div{margin:0;height:auto;overflow:visible}
.wb-explorer .wb-source .widget-html-content{padding:6px 0 18px}
.wb-explorer .wb-source .widget-html-content>div{height:18px;line-height:18px;white-space:pre}
.wb-explorer .wb-source .widget-textarea{flex:1 1 0;width:auto;min-width:0;align-items:stretch}
.wb-explorer .wb-source textarea,.wb-explorer .wb-numbers small{
font:12.5px/18px Menlo,Consolas,'DejaVu Sans Mono',monospace}
.wb-explorer .wb-source .widget-textarea textarea{height:auto;padding:6px 8px 0;border:0;outline:0;
resize:none;background:none;color:var(--jp-widgets-color,inherit);white-space:pre;overflow:auto hidden;
tab-size:4;font-size:12.5px;box-shadow:none}
.wb-explorer .wb-numbers{flex:none;text-align:right;user-select:none}
.wb-numbers small{padding:0 4px 0 8px;opacity:.7}
.wb-explorer .wb-notes{position:absolute;inset:0;pointer-events:none;user-select:none}
.wb-notes .widget-html-content>div{display:flex;justify-content:flex-end}
.wb-notes em{font:11px/18px sans-serif;overflow:hidden;text-overflow:ellipsis;margin-right:4px}
.wb.wb.wb pre.wb-printed{max-height:110px;overflow:auto}
.wb-copy pre{user-select:all}
.wb-steps span{display:inline-block}
.wb.wb.wb.wb-steps pre{white-space:normal}
/* A long schedule scrolls, and the reversed column keeps its newest steps in sight. */
.wb-steps .widget-html-content{max-height:11em;overflow-y:auto;display:flex;flex-direction:column-reverse}
.wb-steps .widget-html-content>*{flex:none}
"""


def stylesheet() -> widgets.HTML:
    return widgets.HTML(f"<style>{STYLESHEET}{_LAYOUT}</style>", layout={"display": "none"})


def style_while_waiting(controls: Iterable[widgets.Widget]) -> str:
    """A style that greys the results as soon as one of these controls differs from its present value.

    While another cell runs, Python cannot answer a moved control, so the browser must notice the move by
    itself. The rule sets two CSS variables, which the stylesheet above acts on.
    """
    moved = []
    for control in controls:
        if selector := _moved_selector(control):
            control.add_class(name := f"wb-{control.model_id}")
            moved.append(f".{name} {selector}")
    rule = f".wb-explorer:has({','.join(moved)}){{--waiting:1;--notice:visible}}"
    return f"<style>{rule}</style>" if moved else ""


def _moved_selector(control: widgets.Widget) -> str:
    """A CSS selector that matches only while the control's value in the browser differs from Python's."""
    if isinstance(control, widgets.Checkbox):
        return "input:not(:checked)" if control.value else "input:checked"
    place = control.value if isinstance(control, widgets.IntSlider) else getattr(control, "index", None)
    if place is None or control.comm is None:
        return ""
    if isinstance(control, widgets.ToggleButtons):
        return f'.mod-active:not([value="{place}"])'
    if isinstance(control, widgets.Dropdown):
        return f"option:checked:not(:nth-child({place + 1}))"
    return f'[aria-valuenow]:not([aria-valuenow="{place}.0"])'
