"""Timing alternatives on a GPU."""
