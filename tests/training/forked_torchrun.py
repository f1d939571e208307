"""`torchrun -m gmmhm_fast` with workers that are forked after the imports, which take most of a tiny run's time.

python -m tests.training.forked_torchrun PROCESS_COUNT ARGUMENTS...
"""

import sys
from importlib import import_module

from torch.distributed.launcher import LaunchConfig, elastic_launch

from gmmhm_fast.cli import main


def run_worker(arguments):
    try:
        main(arguments)
    except SystemExit as system_exit:  # the launcher expects a successful worker to return
        if system_exit.code:
            raise


if __name__ == "__main__":
    for name in ("timm", "gmmhm_fast.training.trainer", "gmmhm_fast.report"):
        import_module(name)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=int(sys.argv[1]),
        run_id="test",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        start_method="fork",
    )
    elastic_launch(config, run_worker)(sys.argv[2:])
