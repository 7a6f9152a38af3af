"""Images, rasters, video and GPU decoding. Independent of labels and models."""
