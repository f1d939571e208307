"""Backbones from directories and from the hub's cache, and the stored runs that use them."""

import fractions
import shutil
import sys
from dataclasses import replace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from gmmhm_fast import TrainConfig, Trainer, load_run
from gmmhm_fast.models.backbones.repository import is_repository_name
from gmmhm_fast.models.extractor import load_extractor
from gmmhm_fast.report import write_report
from tests.models.support import (
    MEAN,
    STD,
    TINY_TEXT,
    TINY_VIT,
    edit_header,
    save_timm_model,
    save_transformers_model,
    update_json,
)
from tests.support import assert_same_run, create_tiny_config, interrupt_before_epoch, run_training

pytestmark = pytest.mark.usefixtures("short_audit_fit")

SAVE_MODEL = {"timm": save_timm_model, "transformers": save_transformers_model}
TWO_ENCODERS = {"vision_config": TINY_VIT, "text_config": TINY_TEXT}
TINY_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}


def load_directory(directory, **settings):
    return load_extractor(TrainConfig(backbone=directory, **{"image_size": 32} | settings))


def create_config(data, backbone, **settings):
    return create_tiny_config(data, backbone=backbone, weights="pretrained", epochs=2, **settings)


@pytest.mark.parametrize(
    ("class_name", "settings", "options"),
    [
        ("Dinov2ForImageClassification", TINY_VIT, {}),
        ("ViTForImageClassification", TINY_VIT, {"interpolate_pos_encoding": True}),
        ("ResNetForImageClassification", TINY_RESNET, {}),
        ("CLIPModel", TWO_ENCODERS, {"interpolate_pos_encoding": True}),
        ("SiglipModel", TWO_ENCODERS, {"interpolate_pos_encoding": True}),
    ],
)
def test_transformers_features_equal_library_output(tmp_path, class_name, settings, options):
    model = save_transformers_model(tmp_path, class_name, settings)
    for size in (32, 48):
        extractor, images = load_directory(tmp_path, image_size=size), torch.randn(2, 3, size, size)
        outputs = getattr(model, "vision_model", model.base_model)(images, **options)
        expected = outputs.last_hidden_state[:, 0] if outputs.pooler_output is None else outputs.pooler_output
        features = extractor.module(images)
        torch.testing.assert_close(features, expected.flatten(1))
    assert (extractor.preprocessing.mean, extractor.preprocessing.std) == (MEAN, STD)
    features.sum().backward()  # DDP requires a gradient for every trainable parameter
    assert all(tensor.grad is not None for tensor in extractor.module.parameters() if tensor.requires_grad)
    frozen = load_directory(tmp_path, freeze_backbone=True)
    assert frozen.feature_count == (16 + 24 + 32 if settings is TINY_RESNET else 16)


@pytest.mark.parametrize("name", ["hf-hub:owner/model", "owner/model", "hf-hub:owner/model@main"])
def test_cached_hub_model_loads_without_request(hub_cache, name):
    repository = hub_cache / "models--owner--model"
    model = save_timm_model(repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    extractor, images = load_directory(name), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(extractor.module(images), model.forward_head(model.forward_features(images), True))
    assert (extractor.preprocessing.mean, extractor.preprocessing.std) == (MEAN, STD)
    assert load_directory(name, image_size=48).feature_count == extractor.feature_count


def test_unavailable_hub_model_error_names_remedy(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: {}["offline"])
    with pytest.raises(OSError, match=r"owner/model is not a local directory.*pass a directory"):
        load_directory("owner/model")


def test_directory_does_not_shadow_timm_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("resnet18", "encoder"):
        (tmp_path / name).mkdir()
    assert [is_repository_name(name) for name in ("resnet18", "./resnet18", "encoder")] == [False, True, True]


def test_sharded_half_precision_and_pickled_weights_load(tmp_path):
    model = save_transformers_model(tmp_path, max_shard_size="10KB").bfloat16()
    assert (tmp_path / "model.safetensors.index.json").exists()
    images = torch.randn(2, 3, 32, 32)
    expected = load_directory(tmp_path).module(images)
    (tmp_path / "model.safetensors.index.json").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(load_directory(tmp_path).module(images), expected, atol=0.05, rtol=0)
    torch.save({"options": fractions.Fraction(1, 3)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="objects other than tensors"):
        load_directory(tmp_path)


def test_unscaled_pixels_are_folded_into_normalization(tmp_path):
    save_transformers_model(tmp_path)
    update_json(tmp_path / "preprocessor_config.json", do_rescale=False, image_mean=51, image_std=102)
    preprocessing = load_directory(tmp_path).preprocessing
    assert (preprocessing.mean, preprocessing.std) == ((0.2,) * 3, (0.4,) * 3)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"auto_map": {"AutoModel": "model.Custom"}}, "own code, which is never run"),
        ({"model_type": "detr"}, "model_type='detr' is not one of"),
        ({"num_hidden_layers": 3}, r"the weights lack .*\.2\."),
        ({"num_hidden_layers": 1, "out_features": None, "out_indices": None}, r"the architecture has no .*\.1\."),
        ({"mlp_ratio": 2}, "has the shape"),
        ({"num_channels": 1}, "num_channels=1"),
        ({"layer_norm_eps": float("nan")}, "has the value nan"),
        ({"patch_size": 14, "image_size": 56}, "not a multiple of its patch_size=14: pass --image-size 28"),
    ],
)
def test_unusable_transformers_config_is_rejected(tmp_path, values, message):
    save_transformers_model(tmp_path)
    update_json(tmp_path / "config.json", **values)
    with pytest.raises(ValueError, match=message):
        load_directory(tmp_path)


def test_missing_file_or_library_is_named(tmp_path, monkeypatch):
    save_transformers_model(tmp_path)
    for name in ("model.safetensors", "preprocessor_config.json"):
        (tmp_path / name).unlink()
        with pytest.raises((ValueError, FileNotFoundError), match=f"has no(ne of)? {name}"):
            load_directory(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install transformers"):
        load_directory(tmp_path)


@pytest.mark.parametrize(("library", "frozen"), [("timm", True), ("transformers", True), ("transformers", False)])
def test_run_resumes_and_opens_without_its_source(data, tmp_path, library, frozen):
    source, run = tmp_path / "private/encoder", tmp_path / "run"
    SAVE_MODEL[library](source)
    config = create_config(data, source, freeze_backbone=frozen)
    trainer = run_training(config, tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        interrupt_before_epoch(Trainer(config, run), 2).fit()
    if frozen:
        shutil.rmtree(source)
    run_training(config, run, resume=True)
    assert_same_run(run, tmp_path / "uninterrupted")

    if not frozen:
        weights = {name: tensor + 1 for name, tensor in load_file(source / "model.safetensors").items()}
        save_file(weights, source / "model.safetensors")
        with pytest.raises(ValueError, match="the backbone weights have changed"):
            Trainer(config, run, resume=True)
        shutil.rmtree(source)
    stored, images = load_run(run, "cpu"), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(stored.network(images), trainer.network.eval()(images))
    assert stored.evaluate(resamples=0)["auc"] == trainer.metrics["test"]["auc"]
    assert b"private" not in (run / "model.safetensors").read_bytes()
    if frozen and library == "timm":
        assert "private/encoder" not in write_report(run).read_text()


@pytest.mark.parametrize("library", SAVE_MODEL)
def test_stored_architecture_is_untrusted(data, tmp_path, library):
    SAVE_MODEL[library](tmp_path / "encoder")
    run_training(replace(create_config(data, tmp_path / "encoder", freeze_backbone=True), epochs=1), tmp_path / "run")
    path = tmp_path / "run/model.safetensors"
    original, expected = path.read_bytes(), load_run(path, "cpu").predict(data / "test")

    def open_with(name=None, **arguments):
        def edit(header):
            header["architecture"]["name"] = name or header["architecture"]["name"]
            header["architecture"]["arguments"] |= arguments

        path.write_bytes(original)
        edit_header(path, edit)
        return load_run(path, "cpu")

    depth, width = ("depth", "embed_dim") if library == "timm" else ("num_hidden_layers", "hidden_size")
    for arguments, message in [
        ({depth: 10**9}, "the maximum is"),
        ({depth: 10**4}, "larger than the"),
        ({width: 2**17}, "larger than the"),
        ({"name": "hf-hub:owner/model"}, "timm has no backbone|is not one of"),
        ({"name": "timm_wrapper"}, "timm has no backbone|is not one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            open_with(**arguments)
    if library == "timm":
        for arguments in {"pretrained": True}, {"checkpoint_path": str(path)}, {"embed_args": {"pretrained": True}}:
            with pytest.raises(ValueError, match="model_args must not set"):
                open_with(**arguments)
    else:
        run = open_with(attn_implementation="owner/kernel", _attn_implementation_internal="owner/kernel")
        assert run.predict(data / "test").equals(expected)
    for name in ("owner/model", str(tmp_path / "encoder")):
        edit_header(path, lambda header: header.update(architecture=None, config=header["config"] | {"backbone": name}))  # noqa: B023
        with pytest.raises(ValueError, match="timm has no backbone"):
            load_run(path, "cpu")
