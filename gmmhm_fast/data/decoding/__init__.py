"""Image decoding: one file to the pixels that a viewer displays."""
