"""The exercises, each a verifier and a list of requirements.

Each file has the exercises on one topic. Its functions that return text are hints: each is called when the
requirement that names it fails, and tells the learner what to try next.
"""
