"""Pictures of a kernel, as small SVG drawings: quick enough to follow a moving control."""
