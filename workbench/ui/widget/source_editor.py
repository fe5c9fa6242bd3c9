"""The text box in which the user edits a kernel's source, and the edits that it keeps."""

import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import ipywidgets as widgets

from workbench.errors import ArgumentError
from workbench.ui.markup import note_html, paragraph, title_attribute
from workbench.ui.views.line_notes import LineNotes
from workbench.ui.widget.controls import button, pane, row, set_visible
from workbench.ui.widget.history import HistoryRow
from workbench.ui.widget.state import ExplorerState

TYPING_PAUSE_S = 0.35  # after the last key, before the text is compiled
_CHARACTER_PX = 7.6  # the width of one in the box
_URGENCY = ("wrong", "costly", "", "dim")  # a line's notes come in this order, since the last may not fit


class _LastEdit(NamedTuple):
    text: str
    row: HistoryRow | None  # None if the space failed on it, or if it is from the cell's previous run


class SourceEditor:
    """An edit of hand-written code holds for all configurations. One of generated CUDA belongs to the
    configuration whose launches it was made for. Hold the state's lock to call its methods.

    `on_change` should rebuild the kernel, and `redraw` call `draw`. `on_pick` gets the number of a row of
    History to go back to.
    """

    def __init__(
        self,
        state: ExplorerState,
        on_change: Callable[[], None],
        redraw: Callable[[], None],
        on_pick: Callable[[int], None],
    ) -> None:
        self._state, self._on_change, self._redraw, self._on_pick = state, on_change, redraw, on_pick
        self.original: str | None = state.code.source if state.code else None  # None until a kernel builds
        self.is_open, self.changes = False, 0
        self._edits: dict[Hashable, str] = {}
        self._key: Hashable = None  # of the present configuration, if the CUDA is generated
        self._last: _LastEdit | None = None
        self._known = ""  # the box's text when it was last read or written; any other is newly typed
        self._timer: threading.Timer | None = None
        self._line_count = 0
        self._language = state.language.upper()
        self.text = widgets.Textarea()
        self.text.observe(lambda _: self._on_key(), "value")
        self.button = button(f"Edit {self._language}", "Change the source by hand", self._toggle)
        self._revert = button("Revert", "Go back to the text before your edit, which is kept", self.revert)
        self._restore = button("Restore edit", "Go back to your last edit", self.restore)
        self._numbers, self._notes, self._remark = pane("wb-numbers"), pane("wb-notes"), pane()
        self._remark.layout.flex = "1 1 240px"
        self._box = widgets.Box([widgets.HBox([self._numbers, self.text, self._notes])])
        self._box.add_class("wb-source")
        self._bar = row(self._revert, self._restore, self._remark)
        self.widget = widgets.VBox([self._box, self._bar])

    @property
    def edit(self) -> str | None:
        """The user's text for the present configuration, or None if there is only the original."""
        return self._edits.get(self._key)

    @property
    def source(self) -> str:
        return (self.original or "") if self.edit is None else self.edit

    @property
    def last_text(self) -> str | None:
        """The latest edit, even if it was reverted or has only just been typed."""
        if self.text.value != self._known:
            return self.text.value
        return self._last.text if self._last else None

    def turn_to(self, key: Hashable, generated: str | None) -> None:
        """Go to another configuration of a generated kernel. With no CUDA, there is nothing to edit."""
        self._key, self.original = key, generated

    def keep(self, text: str | None, key: Hashable = None) -> None:
        """Store the edit of a configuration, or with None take it out. Nothing is rebuilt."""
        key = None if self._state.code else key
        if text is None:
            self._edits.pop(key, None)
        else:
            self._edits[key] = text

    def offer(self, text: str, row: HistoryRow | None = None) -> None:
        """Make this the edit that Restore goes back to."""
        self._last = _LastEdit(text, row)

    def set_source(self, text: str) -> None:
        if not isinstance(text, str):
            raise ArgumentError("set", "the source", f"it is of type {type(text).__name__}", "pass a str")
        if self.original is None:
            reason = "this configuration does not build, so it has none"
            raise ArgumentError("edit", f"the {self._language}", reason, "choose one that does")
        self._take_typed()
        self._change_to(text)
        self._on_change()

    def leave_configuration(self) -> None:
        """A knob may move before the pause that ends some typing. History then gets that text as it is."""
        history, left = self._state.history, self._state.history.current
        if self._take_typed() and left and not self._state.code and (edit := self.edit) is not None:
            self.offer(edit, history.add(left.config, left.labels, left.steps, edit))

    def apply_typed(self) -> None:
        """Rebuild with what was typed, without waiting for a pause."""
        with self._state.lock:
            if self.text.comm is not None and self._take_typed():
                self._on_change()

    def revert(self) -> None:
        with self._state.lock:
            self.apply_typed()  # so that History has it
            if self.edit is not None:
                self.keep(None, self._key)
                self._on_change()

    def restore(self) -> None:
        with self._state.lock:
            if self._last and self._last.row and not self._state.code:
                self._on_pick(self._last.row.number)
            elif self._last:
                self.set_source(self._last.text)

    def close(self) -> None:
        if timer := self._timer:
            timer.cancel()

    def draw(self, notes: Callable[[], LineNotes]) -> None:
        """`notes` gives those of the present source. Text that is being typed is left alone."""
        if self.source != self._known:
            self._known = self.source
            self.text.value = self._known
        can_restore = self._last is not None and self.edit is None
        self.text.disabled = self.original is None
        self._restore.disabled = self.original is None and not (self._last and self._last.row)
        self.button.description = "Hide editor" if self.is_open else f"Edit {self._language}"
        self._remark.value = paragraph(self._status(), quiet=not can_restore)
        set_visible(self._revert, self.edit is not None)
        set_visible(self._restore, can_restore)
        set_visible(self._box, self.is_open)
        set_visible(self.widget, self.is_open or self._last)
        if self.is_open:
            self._draw_margins(notes() if self.text.value == self._known else {})

    def _status(self) -> str:
        if self.edit is not None:
            scope = "for all settings of the knobs" if self._state.code else "for this configuration only"
            has_cell = self._state.code or self._state.tunable.has_schedules
            return f"Edited, {scope}. To keep it, use {'the Python tab' if has_cell else '.kernel'}."
        if self._last:
            place = f", as row {self._last.row.number} of History" if self._last.row else ""
            return f"This is the unedited {self._language}. Your last edit is kept{place}."
        if self.original is None:
            return "This configuration does not build, so there is nothing to edit."
        return "The check and the counters follow as you type."

    def _take_typed(self) -> bool:
        """Make what was typed the present edit, and say whether there was any. Nothing is rebuilt."""
        if (typed := self.text.value) == self._known:
            return False
        self._known = typed
        self._change_to(typed)
        return True

    def _change_to(self, text: str) -> None:
        self.keep(None if text == self.original else text, self._key)
        self.changes += 1
        self.is_open = True
        if self.edit is not None:
            self._state.history.drop_draft()
            self.offer(text)

    def _toggle(self) -> None:
        self.is_open = not self.is_open
        self._redraw()

    def _on_key(self) -> None:
        """It takes no lock, so typing never waits for the compiler."""
        if self.text.value == self._known and self._timer is None:  # `draw` wrote it
            return
        if self.text.value.count("\n") + 1 != self._line_count:
            self._draw_margins({})  # the notes would now be beside the wrong lines
        self.close()
        self._timer = timer = threading.Timer(TYPING_PAUSE_S, self._on_pause)
        timer.daemon = True
        timer.start()

    def _on_pause(self) -> None:
        if self._timer is threading.current_thread():
            self._timer = None
        self.apply_typed()
        self._redraw()  # the notes come back, even if the typing was undone

    def _draw_margins(self, notes: LineNotes) -> None:
        """The numbers stand left of the box. The notes lie over it, in the room that each line leaves."""
        lines, numbers, remarks = self.text.value.expandtabs(4).split("\n"), [], []
        self._line_count = len(lines)
        for number, line in enumerate(lines, 1):
            here = sorted(notes.get(number, ()), key=lambda note: _URGENCY.index(note.tone))
            tone = f' class="wb-{here[0].tone}"' if here and here[0].tone in ("wrong", "costly") else ""
            hover = title_attribute("; ".join(note.text for note in here))
            numbers.append(f"<div{tone}{hover}><small>{number}</small></div>")
            taken = len(line) + len(str(len(lines))) + 4
            remark = (
                f'<em style="margin-left:{taken * _CHARACTER_PX:g}px">{"".join(map(note_html, here))}</em>'
            )
            remarks.append(f"<div{tone * ('wrong' in tone)}>{remark * bool(here)}</div>")
        self._numbers.value, self._notes.value = "".join(numbers), "".join(remarks)
