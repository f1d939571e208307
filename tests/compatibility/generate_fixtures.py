"""Write version_1/ with release 0.1.0. Only this script uses that release's internal names.

    mkdir CHECKOUT && git archive 40323d3 | tar -x -C CHECKOUT
    (cd CHECKOUT && python setup.py build_ext --inplace)
    python -m tests.compatibility.generate_fixtures CHECKOUT

runs.tar.xz holds the synthetic datasets and verdicts, the backbone's weights in hub/, the runs and the comparison in
finished/ and interrupted/, and the outputs of `predict` and `evaluate` in expected/. The absolute paths in it are
below a deleted temporary directory, so the tests see each run as a user who moved it does.
"""

import argparse
import itertools
import os
import re
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.compatibility.support import (
    ARCHIVE,
    COMMON_OPTIONS,
    COMPARISON_ARGUMENTS,
    SNIPPET_DIRECTORY,
    STORED_RUNS,
    run_command,
    use_workspace,
)

CLASSES = ("bacterial", "normal", "viral")
IMAGE_COUNT, TEST_COUNT = 90, 12
UNIQUE_CHANNEL_COUNT = 4
VERDICTS = """image,verdict,label
bacterial/12.png,relabel,viral
normal/13.png,confirm,
viral/14.png,unusable,
bacterial/15.png,unsure,
"""


def write_image(path, channel_mask, rng):
    """Write 12 × 10 pixels of noise, brighter in the RGB channels where `channel_mask` [3] is 1."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((rng.integers(120, size=(10, 12, 3)) + 110 * channel_mask).astype(np.uint8)).save(path)


def write_datasets():
    rng = np.random.default_rng(0)
    lines, findings = [f"image,patient,split,{','.join(CLASSES)}"], rng.integers(2, size=(IMAGE_COUNT, 3))
    for index, labels in enumerate(findings):
        split = "test" if index < TEST_COUNT else "train"
        write_image(Path(f"scans/{split}/{CLASSES[index % 3]}/{index}.png"), np.eye(3)[index % 3], rng)
        write_image(Path(f"findings/{index}.png"), labels, rng)
        lines.append(
            f"{index}.png,p{index // 2},{split},{-1 if index % 17 == 0 else labels[0]},{labels[1]},{labels[2]}"
        )
    Path("findings/labels.csv").write_text("\n".join(lines))
    Path("verdicts.csv").write_text(VERDICTS)
    Path("findings-verdicts.csv").write_text(
        f"image,finding,verdict,label\n20.png,normal,relabel,{1 - findings[20, 1]}\n"
        "21.png,viral,confirm,\n22.png,,unusable,\n23.png,normal,unsure,\n"
    )


@torch.no_grad()
def write_backbone_weights():
    """Write random weights as the cached download of test_resnet. Each layer repeats UNIQUE_CHANNEL_COUNT channels.

    Equal channels get equal gradients, so the 1.5 MB model compresses well after training too.
    """
    torch.manual_seed(0)
    model, count = timm.create_model("test_resnet", num_classes=0), UNIQUE_CHANNEL_COUNT
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            outputs, inputs = (torch.arange(size) % count for size in module.weight.shape[:2])
            block = torch.nn.init.kaiming_normal_(torch.empty(count, count, *module.kernel_size))
            module.weight.copy_(block[outputs][:, inputs] * min(1, count / len(inputs)))
        elif isinstance(module, torch.nn.BatchNorm2d):
            channels = torch.arange(module.num_features) % count
            module.weight.copy_(torch.empty(count).uniform_(0.5, 1)[channels])
            module.bias.copy_(torch.empty(count).uniform_(0.5, 1)[channels])
    repository, revision = Path("hub", f"models--{model.pretrained_cfg['hf_hub_id'].replace('/', '--')}"), "0" * 40
    (repository / "snapshots" / revision).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    save_file(model.state_dict(), repository / "snapshots" / revision / "model.safetensors")


def run_until_interrupt(arguments, epoch_count):
    """Run a command, and raise KeyboardInterrupt as Ctrl-C does once it has saved `epoch_count` epochs in total."""
    from gmmhm_fast import Trainer

    run_epoch, counter = Trainer._epoch, itertools.count()

    def run_epoch_or_interrupt(trainer, epoch):
        if next(counter) == epoch_count:
            raise KeyboardInterrupt
        return run_epoch(trainer, epoch)

    with mock.patch.object(Trainer, "_epoch", run_epoch_or_interrupt):
        run_command(arguments, expected_status=130)


def write_runs():
    for name, (command, data, options) in STORED_RUNS.items():
        arguments = f"{command} {data} {COMMON_OPTIONS} {options}"
        run_command(f"{arguments} --out finished/{name}")
        run_until_interrupt(f"{arguments} --out interrupted/{name}", epoch_count=2)
        run_command(f"predict finished/{name} scans/test --out expected/{name}.csv")
        run_command(f"evaluate finished/{name} --resamples 20 --out expected/{name}.json")
    run_command(f"compare {COMPARISON_ARGUMENTS} --out finished/comparison")
    # Two finished runs, one interrupted after epoch 2, and one not started.
    run_until_interrupt(f"compare {COMPARISON_ARGUMENTS} --out interrupted/comparison", epoch_count=10)


def write_archive():
    def clear_metadata(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    # The dictionary of preset 9 spans the archive, so weights that several files share are stored once.
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=clear_metadata)


def write_snippets(checkout):
    """Write each page's Python blocks as one program. The suffix keeps formatters from changing them."""
    SNIPPET_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE):
            (SNIPPET_DIRECTORY / f"{page.stem}.txt").write_text("\n".join(blocks), "utf-8")
    for example in checkout.glob("examples/*.py"):
        (SNIPPET_DIRECTORY / f"{example.stem}.txt").write_bytes(example.read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="A checkout of release 0.1.0, with its extension built in place.")
    checkout = parser.parse_args().checkout.resolve()
    sys.path.insert(0, str(checkout))
    import gmmhm_fast

    if not Path(gmmhm_fast.__file__).is_relative_to(checkout) or gmmhm_fast.__version__ != "0.1.0":
        parser.error(f"checkout={checkout} must contain gmmhm_fast 0.1.0")
    torch.set_num_threads(1)
    write_snippets(checkout)
    with tempfile.TemporaryDirectory() as workspace, tempfile.TemporaryDirectory() as cache_directory:
        os.environ["GMMHM_CACHE"] = cache_directory
        with use_workspace(Path(workspace)):
            write_datasets()
            write_backbone_weights()
            write_runs()
            write_archive()


if __name__ == "__main__":
    main()
