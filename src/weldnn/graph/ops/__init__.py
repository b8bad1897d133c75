"""Operators, each declared once: attributes, shape rule and NumPy meaning."""
