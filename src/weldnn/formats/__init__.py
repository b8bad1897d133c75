"""Readers: a model file to a free graph. Every quirk of a format ends here."""
