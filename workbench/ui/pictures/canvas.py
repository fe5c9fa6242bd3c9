"""Drawing in SVG. Text and lines take the page's colour, so a picture suits light and dark themes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from textwrap import wrap

from workbench.ui.markup import escape, paragraph

WIDTH = 440  # what a notebook leaves in a window of 900 pixels, so that no text need shrink
# Paul Tol's "light" scheme: colour-blind people can tell these apart, and black text reads on each.
TINTS = ("#77AADD", "#EE8866", "#EEDD88", "#44BB99", "#FFAABB", "#99DDFF", "#BBCC33")
BLUE, ORANGE = TINTS[:2]
EMPTY, PALE = "#88888826", "#EEDD8866"  # these let the page show through, and lie under all else
_CHARACTER, _DIGIT = 0.55, 0.6  # width over font size, with a margin for fonts wider than Helvetica
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")
_THEMES = "svg{color:#222;background:#fff}@media(prefers-color-scheme:dark){svg{color:#eee;background:#111}}"


def _px(number: float) -> str:
    """A coordinate to a tenth of a pixel, which keeps the file small."""
    return f"{round(number, 1):g}"


def width_of(text: str, size: float, bold: bool = False) -> float:
    """An estimate of a text's width in pixels."""
    return _CHARACTER * size * len(text) * (1.15 if bold else 1)


class Canvas:
    """Collects shapes by style, which keeps the file small. Boxes lie under lines, and those under text."""

    def __init__(self) -> None:
        self._boxes = defaultdict[str, list[str]](list, {f'fill="{fill}"': [] for fill in (EMPTY, PALE)})
        self._lines: dict[str, list[str]] = defaultdict(list)
        self._texts: dict[str, list[str]] = defaultdict(list)
        self.headings: list[str] = []

    def box(self, x: float, y: float, width: float, height: float, fill: str) -> None:
        self._boxes[f'fill="{fill}"'].append(f"M{_px(x)} {_px(y)}h{_px(width)}v{_px(height)}h{_px(-width)}")

    def line(self, *points: tuple[float, float], width: float = 1, faint: bool = False) -> None:
        style = f'fill="none" stroke="currentColor" stroke-width="{width}"' + ' opacity=".2"' * faint
        self._lines[style].append("M" + " ".join(f"{_px(x)} {_px(y)}" for x, y in points))

    def tick(self, x: float, y: float, length: float) -> None:
        """A short mark on a tinted box."""
        self._lines['stroke="#0006"'].append(f"M{_px(x)} {_px(y)}v{_px(length)}")

    def outline(self, x: float, y: float, width: float, height: float) -> None:
        self.line((x, y), (x + width, y), (x + width, y + height), (x, y + height), (x, y))

    def marker(self, x: float, y: float, fill: str, diamond: bool = False) -> None:
        """A point of a chart: a circle or a diamond."""
        shape = "m0-7 7 7-7 7-7-7z" if diamond else "m-4.5 0a4.5 4.5 0 109 0 4.5 4.5 0 10-9 0"
        self._lines[f'fill="{fill}" stroke="currentColor" stroke-width=".7"'].append(
            f"M{_px(x)} {_px(y)}{shape}"
        )

    def text(
        self,
        x: float,
        y: float,
        text: object,
        size: float = 12,
        anchor: str = "start",
        bold: bool = False,
        hover: str = "",
    ) -> None:
        """One line of text. `hover` shows under the mouse."""
        style = f'font-size="{size}" text-anchor="{anchor}"' + ' font-weight="bold"' * bold
        self._write(style, x, y, text, hover)

    def paragraph(
        self, top: float, text: str, size: float = 12, bold: bool = False, hover: str = ""
    ) -> float:
        """Draw text wrapped to the picture's width, and return its bottom edge."""
        for line in wrap(text, int(WIDTH / width_of(" ", size, bold))):
            self.text(0, top + size, line, size, bold=bold, hover=hover)
            top += size + 4
        return top

    def heading(self, top: float, text: str, hover: str = "") -> float:
        self.headings.append(text)
        return self.paragraph(top, text, bold=True, hover=hover)

    def label(self, x: float, y: float, text: object, room: float) -> None:
        """Draw a black number centred on a tinted box, narrowed if need be to fit `room` pixels."""
        squeeze = round(room / (_DIGIT * 10 * len(str(text))), 2)
        self._write('font-size="10" text-anchor="middle" fill="#000"', x, y + 3.6, text, squeeze=squeeze)

    def legend(self, top: float, entries: Iterable[tuple[str, str]]) -> float:
        """A box of each colour, with its words. It returns the bottom edge."""
        x = 0.0
        for fill, text in entries:
            if x + 16 + width_of(text, 11) > WIDTH:
                x, top = 0, top + 18
            self.box(x, top + 2, 12, 12, fill)
            self.text(x + 16, top + 12, text, 11)
            x += 28 + width_of(text, 11)
        return top + 18

    def _write(
        self, style: str, x: float, y: float, text: object, hover: str = "", squeeze: float = 1
    ) -> None:
        across = (
            f'transform="scale({squeeze} 1)" x="{_px(x / squeeze)}"' if squeeze < 0.95 else f'x="{_px(x)}"'
        )
        element = f'<text {across} y="{_px(y)}">{_NOT_XML.sub(" ", escape(text))}</text>'
        self._texts[style].append(f"<g><title>{escape(hover)}</title>{element}</g>" if hover else element)

    def markup(self) -> str:
        paths = [f'<path {style} d="{"".join(d)}"/>' for style, d in (self._boxes | self._lines).items() if d]
        return "".join(
            [*paths, *(f"<g {style}>{''.join(texts)}</g>" for style, texts in self._texts.items())]
        )


@dataclass(frozen=True, repr=False)
class Picture:
    """An SVG drawing with a title and a caption. It displays as one static image, which GitHub shows too."""

    title: str
    caption: str
    shapes: str = ""
    height: float = 0
    findings: tuple[str, ...] = ()  # the drawing's main facts, for the plain-text repr

    def _svg(self, shapes: str, height: float, margin: int = 0) -> str:
        width, height = WIDTH + 2 * margin, math.ceil(height) + 2 * margin
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
            f'viewBox="{-margin} {-margin} {width} {height}" font-family="Helvetica,Arial,sans-serif" '
            f'fill="currentColor">{shapes}</svg>'
        )

    @property
    def html(self) -> str:
        drawing = self.shapes and self._svg(self.shapes, self.height + 4, margin=2)
        return paragraph(self.caption, lead=f"{self.title}.") + drawing

    @property
    def svg(self) -> str:
        """The text of a standalone SVG file, which includes the title and the caption."""
        heading = Canvas()
        top = heading.paragraph(heading.paragraph(0, self.title, 14, bold=True), self.caption) + 8
        shapes = (
            f'<style>{_THEMES}</style>{heading.markup()}<g transform="translate(0 {top})">{self.shapes}</g>'
        )
        return self._svg(shapes, top + self.height, margin=10)

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return "\n".join([f"{self.title}. {self.caption}", *self.findings])
