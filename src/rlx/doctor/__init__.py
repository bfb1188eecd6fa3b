"""Checks a site before hours are spent on it."""
