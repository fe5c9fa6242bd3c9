"""Checking and timing candidates, in worker processes on this machine or on a cluster."""
