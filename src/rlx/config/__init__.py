"""Typed settings: their schema, their checks, and what makes two runs the same."""
