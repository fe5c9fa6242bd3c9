"""The steps of a schedule. Each is a function from one `State` to the next."""
