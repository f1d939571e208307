"""Jobs of several runs: the comparison of methods, and the demo."""
