"""The package's version, readable in a checkout that is not installed."""

__version__ = "0.1.0"

RESULTS_VERSION = 2
"""Raise this whenever a change to the code alters results, so that stored runs are made again."""
