"""The simulator for PTX."""
