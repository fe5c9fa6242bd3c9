"""What ends work early: the limits of a whole search, and the timeout of each phase of a candidate."""
