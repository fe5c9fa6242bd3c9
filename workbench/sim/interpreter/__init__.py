"""The walk over the IR: it runs many threads in lock step, and leaves the checks to `sim.sanitizer`."""
