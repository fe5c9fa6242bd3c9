"""What a notebook shows: `show.py` is `wb.show`, and `widget/` is `wb.explore`.

Both draw a `ProfiledKernel` with `views/` (HTML) and `pictures/` (SVG). Only `widget/` needs ipywidgets.
"""
