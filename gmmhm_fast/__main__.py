"""`python -m gmmhm_fast`, which is how `torchrun` starts the command line."""

from gmmhm_fast.cli import main

main()
