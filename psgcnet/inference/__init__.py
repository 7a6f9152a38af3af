"""Inference on images of any size: tiling, batching, masks, points and intervals."""
