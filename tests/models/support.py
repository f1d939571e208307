"""Tiny model repositories with random weights."""

import json

import pytest
import timm
import torch
from safetensors.torch import save_file

from gmmhm_fast.artifacts.files import read_tensors, write_tensors

MEAN, STD = (0.1, 0.2, 0.3), (0.4, 0.5, 0.6)
TINY_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TINY_VIT |= {"image_size": 32, "patch_size": 8}
TINY_TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def save_transformers_model(directory, class_name="Dinov2Model", settings=TINY_VIT, **save_options):
    transformers = pytest.importorskip("transformers")
    transformers.utils.logging.disable_progress_bar()
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings)).eval()
    model.save_pretrained(directory, **save_options)
    transformers.ViTImageProcessor(image_mean=MEAN, image_std=STD, size=32).save_pretrained(directory)
    return model


def save_timm_model(directory):
    arguments = {"depth": 3, "num_heads": 4, "img_size": 32}
    model = timm.create_model("test_vit", num_classes=5, **arguments).eval()
    directory.mkdir(parents=True)
    save_file(model.state_dict(), directory / "model.safetensors")
    fields = model.pretrained_cfg | {"mean": MEAN, "std": STD}
    config = {"architecture": "test_vit", "num_classes": 5, "model_args": arguments, "pretrained_cfg": fields}
    (directory / "config.json").write_text(json.dumps(config))
    return model


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def edit_header(path, edit):
    tensors, header = read_tensors(path)
    edit(header)
    write_tensors(path, tensors, header)
