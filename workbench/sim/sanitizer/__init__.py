"""Memory checks and race detection. They know nothing of the IR, so any interpreter can drive them."""
