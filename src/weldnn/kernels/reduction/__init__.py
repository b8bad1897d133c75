"""Reductions, normalisations and scans."""
