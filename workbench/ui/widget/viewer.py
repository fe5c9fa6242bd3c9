"""The tabs. Only the view in sight is drawn, which is what keeps a moving control quick."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from workbench.errors import ArgumentError, Error, suggest
from workbench.ui import markup
from workbench.ui.views import listings
from workbench.ui.views import summaries
from workbench.ui.widget.background import outcome
from workbench.ui.markup import paragraph
from workbench.ui.widget.controls import button, buttons_for, labelled, offer, pane, row
from workbench.ui.pictures import charts, memory, occupancy, threads
from workbench.ui.ptx import ptx_listing
from workbench.ui.ranking import Ranking
from workbench.ui.widget.state import Built, Scene
from workbench.ui.profiled_kernel import Snapshot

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
    "history": ("History", "Every schedule tried", ("row",)),
    "compare": ("Compare", "This schedule beside the pinned one", ()),
    "python": ("Python", "This schedule as code to paste", ()),
}


def check_view(view: str) -> str:
    if view not in list(VIEWS):
        raise ArgumentError("show", f"the view {view!r}", "there is no such view", suggest(view, VIEWS))
    return view


class Viewer:
    """`on_change` is told when a tab or one of its controls moves, and should then call `draw`.

    `on_pick` gets the number of a row of History to go back to.
    """

    def __init__(
        self, scene: Scene, view: str, on_change: Callable[[], None], on_pick: Callable[[int], None]
    ) -> None:
        self._scene, self._drawing, self._ptx_shown = scene, False, ""
        options = [(title, name) for name, (title, _, _) in VIEWS.items()]
        self.tabs = buttons_for("", options, value=view, tooltips=[tip for _, tip, _ in VIEWS.values()])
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
        self._ranking = Ranking(scene.attempts, on_pick)
        self.results = widgets.VBox([self.pane, self._ranking.widget])
        self.widget = widgets.VBox([self.tabs, self._bar, self.results])
        self.results.add_class("wb-live")

        def moved(change: Any) -> None:
            with scene.lock:  # another thread may be drawing
                if not self._drawing:
                    on_pick(change.new) if change.owner is self.fields["row"] else on_change()

        for control in (self.tabs, *self.fields.values()):
            control.observe(moved, "value")

    @property
    def controls(self) -> list[widgets.Widget]:
        """The tabs, and the controls of the one in sight."""
        return [self.tabs, *(self.fields[name] for name in VIEWS[self.tabs.value][2])]

    def draw(self) -> None:
        """The old view stays until the new one is ready."""
        view, snapshot = self.tabs.value, self._scene.current
        self._drawing = True
        try:
            drawn = outcome("draw", f"the {view} view", lambda: self._html(view, snapshot))
        finally:
            self._drawing = False
        needed = VIEWS[view][2] if snapshot or view == "history" else ()
        self._ranking.widget.layout.display = None if view == "history" else "none"
        for name, control in self.fields.items():
            control.layout.display = None if name in needed else "none"
        self._bar.layout.display = None if needed else "none"
        self.pane.value = summaries.problem(drawn) if isinstance(drawn, Error) else drawn

    def _html(self, view: str, snapshot: Built | None) -> str:
        if view == "history":
            return self._history()
        if snapshot is None:
            return paragraph("No schedule has built yet.", quiet=True)
        pinned = self._scene.pinned
        pair = {"pinned": pinned, "current": snapshot} if pinned else {"current": snapshot}
        match view:
            case "loops":
                return markup.code(repr(snapshot.kernel.schedule), "python")
            case "cuda":
                return listings.cuda_listing(snapshot).html
            case "ptx":
                return self._ptx(snapshot)
            case "passes":
                return self._passes(snapshot)
            case "threads":
                offer(self.fields["result"], [(name, name) for name in threads.written_tensors(snapshot)])
                return threads.threads(
                    snapshot, self.fields["result"].value, self.fields["colour"].value or None
                ).html
            case "sectors":
                return memory.sectors(snapshot, *self._place(snapshot, "global")).html
            case "banks":
                return memory.banks(snapshot, *self._place(snapshot, "shared")).html
            case "occupancy":
                return occupancy.occupancy(snapshot).html
            case "roofline":
                return charts.roofline(pair).html
            case "compare":
                return _comparison(pair)
        hint = paragraph("Click the code to select it, and paste it into a cell.", quiet=True)
        return (
            f'<div class="wb-copy">{markup.code(self._scene.as_cell(snapshot.kernel), "python")}</div>{hint}'
        )

    def _history(self) -> str:
        attempts, number = self._scene.attempts, self.fields["row"]
        number.max = max(len(attempts) - 1, 0)
        if attempts.current:
            number.value = attempts.current.number
        self._ranking.draw()
        return attempts.plot().html

    def _ptx(self, snapshot: Snapshot) -> str:
        if isinstance(snapshot.compiled, Error):
            return summaries.problem(snapshot.compiled)
        if snapshot.compiled is None:
            old = self._ptx_shown and f'<div class="wb-stale">{self._ptx_shown}</div>'
            return paragraph("NVRTC is compiling this kernel…") + old
        self._ptx_shown = ptx_listing(snapshot.compiled, snapshot.profile).html
        return self._ptx_shown

    def _passes(self, snapshot: Snapshot) -> str:
        history, menu = snapshot.kernel.passes, self.fields["pass"]
        offer(menu, [(f"{n}. {name}" if n else name, n) for n, name in enumerate(history.names)])
        self.fields["previous"].disabled = menu.value == 0
        self.fields["next"].disabled = menu.value == len(history) - 1
        return listings.pass_listing(history[menu.value]).html

    def _step(self, distance: int) -> None:
        menu = self.fields["pass"]
        if (menu.index or 0) + distance in range(len(menu.options)):
            menu.index += distance

    def _place(self, snapshot: Snapshot, scope: str) -> tuple[str | None, int, int]:
        """The chosen tensor, block and warp, kept within what this kernel has."""
        tensor, block, warp = (self.fields[name] for name in ("tensor", "block", "warp"))
        names = dict.fromkeys(each.buffer for each in snapshot.profile.accesses if each.scope == scope)
        offer(tensor, [("all", ""), *((name, name) for name in names)])
        launches = [each.sample.launch for each in snapshot.profile.launches]
        block.max = max((launch.blocks for launch in launches), default=1) - 1
        warp.max = max((launch.warps for launch in launches), default=1) - 1
        return tensor.value or None, block.value, warp.value


def _comparison(pair: dict[str, Built]) -> str:
    if "pinned" not in pair:
        return paragraph("Press Pin to keep this schedule, then change it to see the two side by side.")
    changes = markup.diff(pair["pinned"].source.text, pair["current"].source.text, "cuda").html
    heading = "From the pinned CUDA (-) to the current (+):" if changes else "Their CUDA is the same."
    pinned, current = pair["pinned"].row, pair["current"].row
    which = paragraph(f"row {pinned.number} of History: {pinned}.", lead="Pinned:")
    unlike = (
        "the same."
        if current is pinned
        else f"row {current.number}, the same but {current.differences_from(pinned)}."
    )
    return (
        which
        + paragraph(unlike, lead="Current:")
        + summaries.comparison(pair).html
        + paragraph(heading)
        + changes
    )
