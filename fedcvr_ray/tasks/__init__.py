"""Kinds of outcome. A task owns its loss, and its metrics and curves."""
