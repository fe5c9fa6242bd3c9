"""Text views of a kernel, as static HTML: listings, tables of figures and code to paste."""
