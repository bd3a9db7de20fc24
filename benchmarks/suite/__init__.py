"""Measures `guard` with default settings on tasks of every kind."""
