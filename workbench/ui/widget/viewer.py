"""The widget's tabs. Only the selected tab is drawn, which keeps a redraw quick."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from workbench.errors import ArgumentError, Error, suggest
from workbench.ui import markup
from workbench.ui.markup import paragraph
from workbench.ui.pictures import charts, memory, occupancy, threads
from workbench.ui.pictures.warp_requests import most_blocks_and_warps
from workbench.ui.profiled_kernel import ProfiledKernel
from workbench.ui.views import listings, summaries
from workbench.ui.views.ptx_listing import ptx_listing
from workbench.ui.views.python_cell import as_cell, as_handwritten_cell
from workbench.ui.widget.background import gc_paused, result_or_error
from workbench.ui.widget.controls import button, labelled, pane, row, set_options, set_visible, toggle_buttons
from workbench.ui.widget.history import Leaderboard
from workbench.ui.widget.state import ExplorerState, RowKernel

# Each view, with its tab, its tooltip and the controls that it has.
VIEWS = {
    "loops": ("Loops", "The loop nest", ()),
    "cuda": ("CUDA", "The source, with counters beside the lines", ()),
    "ptx": ("PTX", "What NVRTC makes of the source", ()),
    "passes": ("Passes", "What each compiler pass did, and why", ("previous", "next", "pass")),
    "threads": ("Threads", "Which thread computes which element", ("result", "colour")),
    "sectors": ("Sectors", "One warp's addresses in global memory", ("tensor", "block", "warp")),
    "banks": ("Banks", "One warp's addresses in shared memory", ("tensor", "block", "warp")),
    "occupancy": ("Occupancy", "How full a multiprocessor is", ()),
    "roofline": ("Roofline", "The speed against the limits of the GPU", ()),
    "history": ("History", "Every {noun} tried", ("row",)),
    "compare": ("Compare", "This {noun} beside the pinned one", ()),
    "python": ("Python", "This {noun} as code to paste", ()),
}


def _views_of(state: ExplorerState) -> list[str]:
    lacking = {"loops", "passes" if state.code else "python"} if not state.tunable.has_schedules else set()
    return [name for name in VIEWS if name not in lacking and (name, state.language) != ("cuda", "ptx")]


def check_view(view: str, state: ExplorerState) -> str:
    if view not in (views := _views_of(state)):
        reason = "there is no such view" + " of hand-written code" * (view in list(VIEWS))
        raise ArgumentError("show", f"the view {view!r}", reason, suggest(view, views))
    return view


class Viewer:
    """The tabs, their controls, and the selected tab's view.

    `on_change` is called when a tab or one of its controls moves, and should call `draw`. `on_pick` gets the
    number of a row of History to go back to.
    """

    def __init__(
        self, state: ExplorerState, view: str, on_change: Callable[[], None], on_pick: Callable[[int], None]
    ) -> None:
        self._state, self._drawing, self._ptx_shown = state, False, ""
        views = _views_of(state)
        options = [(VIEWS[name][0], name) for name in views]
        tips = [VIEWS[name][1].format(noun=state.tunable.noun) for name in views]
        self.tabs = toggle_buttons("", options, value=view, tooltips=tips)
        self.tabs.add_class("wb-tabs")
        colourings = [("automatic", ""), *((name, name) for name in threads.COLOURINGS)]
        self.fields: dict[str, Any] = {
            "previous": button("◀ Previous", "The pass before", lambda: self._step(-1)),
            "next": button("Next ▶", "The pass after", lambda: self._step(1)),
            "pass": labelled(widgets.Dropdown, "pass"),
            "result": labelled(widgets.Dropdown, "tensor"),
            "colour": labelled(widgets.Dropdown, "colour by", options=colourings),
            "tensor": labelled(widgets.Dropdown, "tensor"),
            "block": labelled(widgets.BoundedIntText, "block", "130px", min=0),
            "warp": labelled(widgets.BoundedIntText, "warp", "110px", min=0),
            "row": labelled(widgets.BoundedIntText, "go to row", "150px", min=0),
        }
        self._bar, self.pane = row(*self.fields.values()), pane("wb-view")
        self._leaderboard = Leaderboard(state.history, on_pick)
        self.results = widgets.VBox([self.pane, self._leaderboard.widget])
        self.widget = widgets.VBox([self.tabs, self._bar, self.results])
        self.results.add_class("wb-live")

        def moved(change: Any) -> None:
            with state.lock, gc_paused():  # another thread may be drawing
                if not self._drawing:
                    on_pick(change.new) if change.owner is self.fields["row"] else on_change()

        for control in (self.tabs, *self.fields.values()):
            control.observe(moved, "value")

    @property
    def controls(self) -> list[widgets.Widget]:
        """The tab bar, and the controls of the selected tab."""
        return [self.tabs, *(self.fields[name] for name in VIEWS[self.tabs.value][2])]

    def draw(self) -> None:
        """Redraw the selected tab. The old view stays until the new one is ready."""
        view, profiled = self.tabs.value, self._state.current
        self._drawing = True
        try:
            drawn = result_or_error("draw", f"the {view} view", lambda: self._html(view, profiled))
        finally:
            self._drawing = False
        needed = VIEWS[view][2] if profiled or view == "history" else ()
        set_visible(self._leaderboard.widget, view == "history")
        for name, control in self.fields.items():
            set_visible(control, name in needed)
        set_visible(self._bar, needed)
        self.pane.value = summaries.problem(drawn) if isinstance(drawn, Error) else drawn

    def _html(self, view: str, profiled: RowKernel | None) -> str:
        if view == "history":
            return self._history()
        if profiled is None:
            return paragraph(f"No {self._state.tunable.noun} has built yet.", quiet=True)
        pinned = self._state.pinned
        pair = {"pinned": pinned, "current": profiled} if pinned else {"current": profiled}
        match view:
            case "loops":
                return _unedited(profiled) + listings.loop_listing(profiled.unedited.schedule)
            case "python":
                return _python(profiled, self._state)
            case self._state.language:
                return listings.source_listing(profiled).html
            case "ptx":
                return self._ptx(profiled)
            case "passes":
                return _unedited(profiled) + self._passes(profiled)
            case "threads":
                set_options(self.fields["result"], threads.written_tensors(profiled))
                tensor, colour = self.fields["result"].value, self.fields["colour"].value
                return threads.threads(profiled, tensor, colour or None).html
            case "sectors":
                return memory.sectors(profiled, *self._place(profiled, "global")).html
            case "banks":
                return memory.banks(profiled, *self._place(profiled, "shared")).html
            case "occupancy":
                return occupancy.occupancy(profiled).html
            case "roofline":
                return charts.roofline(pair).html
        return _comparison(pair, self._state.tunable.noun, self._state.language)

    def _history(self) -> str:
        history, number = self._state.history, self.fields["row"]
        number.max = max(len(history) - 1, 0)
        if history.current:
            number.value = history.current.number
        self._leaderboard.draw()
        return history.plot().html

    def _ptx(self, profiled: ProfiledKernel) -> str:
        """The PTX view. While NVRTC runs, it shows the previous listing in grey."""
        if isinstance(profiled.compiled, Error):
            return summaries.problem(profiled.compiled)
        if profiled.compiled is None:
            old = self._ptx_shown and f'<div class="wb-stale">{self._ptx_shown}</div>'
            return paragraph("NVRTC is compiling this kernel…") + old
        self._ptx_shown = ptx_listing(profiled.compiled, profiled.profile).html
        return self._ptx_shown

    def _passes(self, profiled: RowKernel) -> str:
        history, menu = profiled.unedited.passes, self.fields["pass"]
        if not history:
            return paragraph("No pass ran on this kernel.", quiet=True)
        set_options(menu, [(f"{n}. {name}" if n else name, n) for n, name in enumerate(history.names)])
        self.fields["previous"].disabled = menu.value == 0
        self.fields["next"].disabled = menu.value == len(history) - 1
        return listings.pass_listing(history[menu.value]).html

    def _step(self, distance: int) -> None:
        menu = self.fields["pass"]
        if (menu.index or 0) + distance in range(len(menu.options)):
            menu.index += distance

    def _place(self, profiled: ProfiledKernel, scope: str) -> tuple[str | None, int, int]:
        """The chosen tensor, block and warp, kept within what this kernel has."""
        tensor, block, warp = (self.fields[name] for name in ("tensor", "block", "warp"))
        names = dict.fromkeys(access.buffer for access in profiled.profile.accesses if access.scope == scope)
        set_options(tensor, [("all", ""), *names])
        block.max, warp.max = (count - 1 for count in most_blocks_and_warps(profiled))
        return tensor.value or None, block.value, warp.value


def _unedited(profiled: RowKernel) -> str:
    remark = "This is the kernel as it was generated. Your edit of its CUDA does not show here."
    return paragraph(remark, quiet=True) if profiled.row.edit else ""


def _python(profiled: RowKernel, state: ExplorerState) -> str:
    kernel: Any = profiled.kernel
    tunable: Any = state.tunable
    text = as_handwritten_cell(kernel, state.code) if state.code else as_cell(kernel, tunable)
    cell = markup.python_source(text) if profiled.needs_check else markup.code(text, "python")
    hint = paragraph("Click the code to select it, and paste it into a cell.", quiet=True)
    return f'<div class="wb-copy">{cell}</div>{hint}'


def _comparison(pair: dict[str, RowKernel], noun: str, language: str) -> str:
    """The Compare tab: how the pinned and the current kernel differ in knobs, figures and CUDA."""
    if "pinned" not in pair:
        return paragraph(f"Press Pin to keep this {noun}, then change it to see the two side by side.")
    before, after = (side.profile.source.text for side in pair.values())
    changes = markup.diff(before, after, language).html
    name = language.upper()
    heading = f"From the pinned {name} (-) to the current (+):" if changes else f"Their {name} is the same."
    pinned, current = pair["pinned"].row, pair["current"].row
    differences = f"row {current.number}, the same but {current.differences_from(pinned)}."
    rows = paragraph(f"row {pinned.number} of History: {pinned}.", lead="Pinned:")
    rows += paragraph("the same." if current is pinned else differences, lead="Current:")
    return rows + summaries.comparison(pair).html + paragraph(heading) + changes
