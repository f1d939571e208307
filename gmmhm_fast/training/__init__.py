"""Training: the loop, the builder of its components, the step, callbacks and checkpoints."""
