"""Schedule templates: for each kind of computation, a schedule with knobs."""
