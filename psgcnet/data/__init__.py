"""Datasets: label formats, discovery, validation, splits and synthetic images."""
