"""A frozen ResNet in 8-bit integers: the network, its quantization, and the choice to use it."""
