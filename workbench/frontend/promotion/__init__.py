"""Type promotion: operators on traced values, with the result types and values that NumPy 2 gives."""
