"""The quantized ResNet: its layers, its exact arithmetic, its accuracy, and runs that use it."""

import copy
import json
import shutil
from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F

from gmmhm_fast import Trainer, load_run
from gmmhm_fast.data import Preprocessing
from gmmhm_fast.models.extractor import PooledStages
from gmmhm_fast.models.int8 import network as int8_network
from gmmhm_fast.models.int8 import selection
from gmmhm_fast.models.int8.quantization import MAX_WEIGHT, quantize_resnet
from gmmhm_fast.models.resnet_layers import BATCH_NORM_EPSILON, get_convolution_shapes, is_plain_resnet, list_layers
from gmmhm_fast.report.heat_maps import compute_heat_maps
from gmmhm_fast.training.embedding import write_features
from tests.support import assert_same_run, create_tiny_config, interrupt_before_epoch, run_training

PREPROCESSING = Preprocessing(45)  # odd, as are several of the stages


def create_images(count, gray=False, seed=0):
    """Normalized smooth images whose pixels are whole levels."""
    noise = torch.rand(count, 1 if gray else 3, 6, 6, generator=torch.Generator().manual_seed(seed))
    levels = (255 * F.interpolate(noise, PREPROCESSING.size, mode="bilinear")).round()
    gain, bias = torch.tensor([PREPROCESSING.gain, PREPROCESSING.bias])[..., None, None]
    return levels * gain + bias


@pytest.fixture(scope="module", params=["BasicBlock", "Bottleneck"])
def networks(request):
    torch.manual_seed(0)
    block = getattr(timm.models.resnet, request.param)
    resnet = timm.models.ResNet(block, (2, 1, 2, 1), 0, channels=(16, 16, 24, 32), zero_init_last=False)
    with torch.no_grad():
        for seed in range(20):  # batch statistics that keep the activations near unit scale
            resnet(create_images(8, seed=seed))
    network, _ = quantize_resnet(
        resnet.eval().state_dict(), PREPROCESSING, [create_images(16), create_images(16, gray=True)]
    )
    return PooledStages(resnet), PooledStages(network)


def test_layers_describe_every_model_with_a_plain_name():
    names = list(filter(is_plain_resnet, timm.list_models()))
    assert len(names) == 9
    for name in names:
        with torch.device("meta"):
            resnet = timm.create_model(name, num_classes=0)
        modules, layers = dict(resnet.named_modules()), list_layers(get_convolution_shapes(resnet.state_dict()))
        weighted = {key for key, module in modules.items() if list(module.parameters(recurse=False))}
        assert weighted == {key for layer in layers for key in (layer.name, layer.norm_name)}
        for layer in layers:
            convolution = modules[layer.name]
            assert (convolution.stride[0], convolution.groups) == (layer.stride, 1)
            assert convolution.padding[0] == convolution.kernel_size[0] // 2
            assert modules[layer.norm_name].eps == BATCH_NORM_EPSILON
        leaf_types = {type(module).__name__ for module in modules.values() if not list(module.children())}
        assert leaf_types <= {"Conv2d", "BatchNorm2d", "ReLU", "MaxPool2d", "Identity", "AdaptiveAvgPool2d", "Flatten"}


@pytest.mark.parametrize("gray", [False, True])
@torch.no_grad()
def test_features_are_close_to_float32_on_new_images(networks, gray):
    expected, actual = (network(create_images(24, gray, seed=99)) for network in networks)
    assert (actual - expected).norm() < 0.1 * expected.norm()  # a random network amplifies the rounding errors


@pytest.mark.parametrize("gray", [False, True])
@torch.no_grad()
def test_integer_kernels_equal_the_float_convolutions_bitwise(networks, gray, monkeypatch):
    images = create_images(5, gray, seed=7)
    images[0], images[1] = images.amax(dim=(0, 2, 3), keepdim=True)[0], images[1].flip(1) * (1 if gray else 3)
    actual = networks[1].compute_stages(images)
    monkeypatch.setattr(int8_network, "has_integer_kernels", lambda: False)
    torch.testing.assert_close(actual, networks[1].compute_stages(images), rtol=0, atol=0)


@pytest.mark.gpu
@torch.no_grad()
def test_gpu_computes_the_same_activations(networks):
    images = create_images(5, seed=7)
    actual = copy.deepcopy(networks[1]).cuda().compute_stages(images.cuda())
    torch.testing.assert_close(actual, networks[1].compute_stages(images), rtol=0, atol=0, check_device=False)


@torch.no_grad()
def test_features_do_not_depend_on_the_batch_or_on_copying(networks):
    gray_images, network = create_images(3, gray=True), networks[1]
    mixed = copy.deepcopy(network)(torch.cat([gray_images, create_images(2)]))
    torch.testing.assert_close(network(gray_images), mixed[:3], rtol=1e-6, atol=0)


def test_no_pair_of_products_saturates_16_bits(networks):
    weights = [convolution.weight.int() for convolution in networks[1].model.convolutions]
    assert max(int(weight.abs().max()) for weight in [*weights, weights[0].sum(dim=1)]) == MAX_WEIGHT
    assert 2 * 255 * MAX_WEIGHT < 2**15


def test_gradient_reaches_the_image(networks):
    images = create_images(4).requires_grad_()
    expected, actual = (torch.autograd.grad(network(images).sum(), images)[0].flatten() for network in networks)
    assert F.cosine_similarity(expected, actual, dim=0) > 0.7


def test_loading_weights_replaces_the_packed_ones(networks):
    network, images = copy.deepcopy(networks[1]), create_images(2)
    before = network(images)
    network.load_state_dict({k: -v if k.endswith("weight") else v for k, v in network.state_dict().items()})
    assert not network(images).equal(before)


def test_stored_shapes_allocate_nothing(networks):
    network = networks[1].model
    shapes = dict.fromkeys(network.architecture["shapes"], (2**20, 2**20, 7))
    with pytest.raises(RuntimeError, match="size mismatch"):
        int8_network.restore_int8_resnet(shapes, network.state_dict())


def create_config(data, **settings):
    return create_tiny_config(data, **{"backbone": "resnet18", "freeze_backbone": True, "precision": "auto"} | settings)


@pytest.fixture
def _quantize_small_datasets(monkeypatch):
    monkeypatch.setattr(selection, "MIN_PIXEL_COUNT", 0)
    monkeypatch.setattr(selection, "MIN_CORRELATION", 0.5)  # the weights are random
    monkeypatch.setattr(selection, "has_integer_kernels", lambda: True)


def test_run_predicts_with_the_features_that_it_trained_on(int8_trainer):
    session, directory = int8_trainer.session, int8_trainer.session.directory.path
    assert json.loads((directory / "metrics.json").read_text())["precision"] == "int8"
    rows, run = session.manifest.rows("test"), load_run(directory, "cpu")
    images = next(session.data.dataset.loader(rows, len(rows)).epoch()).images
    torch.testing.assert_close(run.network.backbone(images), session.features.values[rows], rtol=1e-6, atol=0)
    assert run.evaluate(resamples=0)["accuracy"] == int8_trainer.metrics["test"]["accuracy"] > 0.9
    heat_maps = compute_heat_maps(directory, list(session.manifest.paths[:2]), [0, 1], 2)
    assert [heat_map.max() for heat_map in heat_maps] == [255, 255]


@pytest.mark.usefixtures("_quantize_small_datasets")
@pytest.mark.parametrize("began_in_int8", [False, True])
def test_resumed_run_keeps_its_precision(class_directories, tmp_path, monkeypatch, began_in_int8):
    config = create_config(class_directories, epochs=2, image_size=8, batch_size=128, teacher=False)
    monkeypatch.setattr(selection, "has_integer_kernels", lambda: began_in_int8)
    assert run_training(config, tmp_path / "whole").metrics["precision"] == ("int8" if began_in_int8 else "fp32")
    with pytest.raises(KeyboardInterrupt):
        interrupt_before_epoch(Trainer(config, tmp_path / "resumed"), 2).fit()
    monkeypatch.setattr(selection, "has_integer_kernels", lambda: not began_in_int8)
    run_training(config, tmp_path / "resumed", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.usefixtures("_quantize_small_datasets")
def test_auto_keeps_float32_if_requested_or_more_accurate(class_directories, tmp_path, monkeypatch):
    config = create_config(class_directories, teacher=False)
    assert Trainer(replace(config, precision="fp32"), tmp_path).network.architecture is None
    monkeypatch.setattr(selection, "MIN_CORRELATION", 1.1)
    assert Trainer(config, tmp_path).network.architecture is None


@pytest.mark.usefixtures("_quantize_small_datasets")
def test_whole_network_stays_float_beside_an_int8_teacher(class_directories, tmp_path):
    session = Trainer(create_config(class_directories, freeze_backbone=False, teacher=True), tmp_path).session
    assert "int8 features" in session.fingerprint
    assert type(session.network.backbone) is timm.models.ResNet


def test_calibration_ignores_the_test_split(int8_trainer, class_directories, tmp_path):
    shutil.copytree(class_directories / "train", tmp_path / "images" / "train")
    write_features(create_config(tmp_path / "images", precision="int8"), tmp_path / "features.safetensors")
    config = create_config(tmp_path / "images", features=tmp_path / "features.safetensors", teacher=False)
    actual, expected = Trainer(config, tmp_path / "run").network.backbone, int8_trainer.network.backbone
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{"freeze_backbone": False}, {"backbone": "resnet18d"}])
def test_int8_is_refused_where_it_does_not_apply(class_directories, tmp_path, settings):
    with pytest.raises(ValueError, match="precision=int8 needs freeze_backbone and one of timm's plain ResNets"):
        Trainer(create_config(class_directories, precision="int8", **settings), tmp_path)
