"""Convolutions, and dense layers, which run as 1x1 ones."""
