"""The classifier of a run, its backbone sources, and cached or precomputed features."""
