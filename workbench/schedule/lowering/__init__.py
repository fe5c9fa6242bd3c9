"""From a schedule's `State` to loop nests in the IR, one for each launch."""
