"""Counting jobs over files and live streams, and evaluation on labeled images."""
