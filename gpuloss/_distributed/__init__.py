"""Losses whose rows or classes are divided among ranks."""
