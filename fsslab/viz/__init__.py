"""Showing results: plots, tables, widgets, the HTML ``report`` and the project's ``figures``."""
