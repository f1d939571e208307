"""Every import path, name, parameter, attribute, command and option that the 0.1 manual shows. Never remove one."""

import inspect
import pkgutil
import re

import pytest
import torch

import gmmhm_fast
from gmmhm_fast import NoiseTracker, TrainConfig, load_run
from gmmhm_fast import functional as GF
from gmmhm_fast.data import Preprocessing, open_dataset, read_manifest
from gmmhm_fast.labels import add_noise
from gmmhm_fast.nn import GMMHMHead, HeteroscedasticHead, LinearHead
from tests.compatibility.support import PROJECT, run_command

SAMPLING_OPTIONS = "temperature samples estimator shared_noise seed row_ids backend"
# Name: (the leading positional parameters, in order; the other keyword parameters).
OP_SIGNATURES = {
    "mc_log_softmax": ("loc diag factors", SAMPLING_OPTIONS),
    "mc_sigmoid_logits": ("loc diag factors", SAMPLING_OPTIONS),
    "mc_cross_entropy": (
        "loc diag factors target",
        f"{SAMPLING_OPTIONS} weight ignore_index label_smoothing reduction",
    ),
    "mc_binary_cross_entropy": ("loc diag factors target", f"{SAMPLING_OPTIONS} weight reduction"),
}
HEAD_NAMES = ("LinearHead", "HeteroscedasticHead", "GMMHMHead")
SIGNATURES = {
    **{f".functional:{name}": value for name, value in OP_SIGNATURES.items()},
    **{f".nn:{name}.loss": ("self features target index tracker", "reduction seed") for name in HEAD_NAMES},
    ".functional:fit_loss_gmm": ("losses", "groups n_groups max_iter tol reg_covar init backend"),
    ":NoiseTracker": ("labels", "rule threshold warm_up confirmed names backend"),
    ":NoiseTracker.update": ("self group", ""),
    ":NoiseTracker.record": ("self index losses", ""),
    ":NoiseTracker.teach": ("self features", "num_classes groups rows unreviewed weight"),
    ":audit_labels": ("labels", "features losses predictions groups images classes"),
    ":read_image": ("path", ""),
    ".labels:add_noise": ("labels", "classes seed"),
    ".data:Preprocessing": ("", "size"),
    ".data:open_dataset": ("", "device"),
    ".report:write_report": ("run", "verdicts data"),
}
HEAD_OPTIONS = {
    "rank": 1,
    "parameter_efficient": True,
    "temperature": 2.0,
    "temperature_bounds": (0.3, 3.0),
    "samples": 8,
    "eval_samples": 16,
    "estimator": "sobol",
    "shared_noise": True,
    "backend": "reference",
}

LABEL_FILE_SETTINGS = {
    "image_column": ["path"],
    "label_column": ["class"],
    "finding_columns": [("A", "B")],
    "split_column": ["fold"],
    "patient_column": ["subject"],
    "uncertain": ["positive", "negative"],
}
# Each setting, with each documented choice or an example.
SETTINGS = {
    **LABEL_FILE_SETTINGS,
    "preset": ["paper"],
    "method": ["gmm-hm", "hm", "ce"],
    "backbone": ["resnet18"],
    "weights": ["pretrained", "none"],
    "freeze_backbone": [True],
    "image_size": [64],
    "epochs": [10],
    "batch_size": [32],
    "optimizer": ["sgd", "adamw"],
    "momentum": [0.8],
    "weight_decay": [0.001],
    "learning_rate": [0.01],
    "schedule": ["cosine", "constant", "step"],
    "min_crop": [0.08],
    "flip": [False],
    "dropout": [0.7],
    "split_rule": ["guarded", "paper"],
    "threshold": [0.4],
    "warm_up": [2],
    "teacher": [True, False],
    "estimator": ["mc", "sobol", "quadrature"],
    "samples": [1024],
    "temperature": [2.0],
    "rank": [0],
    "noise_input": ["logits", "features"],
    "noise": ["none", "symmetric:0.4"],
    "verdicts": ["none"],
    "val_fraction": [0.2],
    "skip_bad_images": [True],
    "seed": [1],
    "precision": ["auto", "bf16", "fp16", "fp32"],
    "device": ["auto"],
    "backend": ["auto", "cpu", "triton", "reference"],
    "loader": ["auto", "cache", "dali"],
    "cuda_graphs": [False],
    "compile": [True],
    "tensorboard": [True],
}
COMMAND_OPTIONS = {
    "train": [*SETTINGS, "out", "config", "resume", "no_flip", "no_cuda_graphs"],
    "audit": [*(name for name in SETTINGS if name != "freeze_backbone"), "out", "config", "resume"],
    "compare": [*SETTINGS, "out", "config", "no_tsne"],
    "evaluate": [*LABEL_FILE_SETTINGS, "out", "resamples"],
    "check": [*LABEL_FILE_SETTINGS],
    "predict": ["out"],
    "export": ["out"],
    "report": ["verdicts", "data"],
    "demo": [],
    "doctor": [],
}


def assert_has_attributes(instance, names):
    assert [name for name in names.split() if not hasattr(instance, name)] == []


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_accepts_documented_parameters(name):
    positional, keywords = (names.split() for names in SIGNATURES[name])
    signature = inspect.signature(pkgutil.resolve_name(f"gmmhm_fast{name}"))
    assert list(signature.parameters)[: len(positional)] == positional
    assert not set(keywords) - signature.parameters.keys()
    signature.bind_partial(*positional, **dict.fromkeys(keywords))


@pytest.mark.parametrize("name", OP_SIGNATURES)
def test_reference_op_matches_functional_op(name):
    arguments = [torch.randn(2, 3), torch.rand(2, 3), torch.randn(2, 3, 2)]
    arguments += [torch.eye(3)[:2]] if name.endswith("cross_entropy") else []
    options = {"temperature": 2.0, "samples": 8, "estimator": "mc", "shared_noise": False, "seed": 1, "row_ids": None}
    actual, expected = (getattr(module, name)(*arguments, **options) for module in (gmmhm_fast.reference, GF))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("head_class", "options"),
    [(LinearHead, {}), (HeteroscedasticHead, HEAD_OPTIONS), (GMMHMHead, HEAD_OPTIONS | {"noise_input": "features"})],
)
def test_head_accepts_documented_options(head_class, options):
    head = head_class(in_features=4, num_classes=3, multilabel=False, **options)
    assert head(torch.randn(2, 4)).shape == (2, 3)
    if options:
        assert torch.as_tensor(head.noise.temperature).item() == pytest.approx(2.0)


@pytest.mark.parametrize("rule", ["guarded", "paper"])
def test_tracker_has_documented_members(rule):
    tracker = NoiseTracker(torch.arange(30) % 3, rule=rule)
    tracker.record(torch.arange(30), torch.linspace(0.1, 3, 30))
    assert_has_attributes(tracker.update(), "weights means variances verdicts")
    for name in ("flagged", "clean_prob", "losses", "mean_losses", "epochs_seen", "scores"):
        assert getattr(tracker, name).shape == tracker.state_dict()[name].shape == (30,)
    values, name, mixtures = tracker.mixtures()
    assert (values.shape, type(name), mixtures.means.shape[1]) == ((30,), str, 2)
    assert tracker.flagged_share().shape == (3,)


def test_fit_loss_gmm_result_has_documented_members():
    losses = torch.linspace(0, 1, 30)
    fit = GF.fit_loss_gmm(losses)
    assert isinstance(fit, GF.LossGMM)
    assert_has_attributes(fit, "weights means variances clean_prob n_iter status")
    torch.testing.assert_close(GF.fit_loss_gmm(losses, init=fit[:3], max_iter=0).means, fit.means)
    for name in ("CONVERGED", "MAX_ITER", "TOO_FEW", "CONSTANT", "NOT_FINITE"):
        assert GF.GMMStatus[name].reason
    assert_has_attributes(torch.ops.gmmhm, "fit_loss_gmm")


@pytest.mark.parametrize("noise", ["symmetric:0.4", "uniform:0.4", "asymmetric:0.4", "asymmetric:0.4:a=b,c=d"])
def test_add_noise_accepts_documented_specification(noise):
    labels = torch.arange(40) % 4
    result = add_noise(labels, noise, list("abcd"), seed=0)
    assert torch.equal(result.changed, result.labels != labels)
    assert result.share_changed > 0
    assert result.matrix.shape == (4, 4)


@pytest.mark.usefixtures("workspace")
def test_run_and_data_objects_have_documented_members():
    assert_has_attributes(load_run("finished/whole_multiclass_teacher"), "predict evaluate export")
    assert gmmhm_fast.read_image("findings/0.png").shape == (3, 10, 12)
    dataset = open_dataset(read_manifest("scans"), Preprocessing(size=8), device="cpu")
    loader = dataset.loader(dataset.manifest.rows("train"), batch_size=8, rank=1, world_size=2)
    images, indices, count, total = next(iter(loader.epoch(0)))
    assert (images.shape, indices.shape, count, total) == ((4, 3, 8, 8), (4,), 4, 8)


@pytest.mark.parametrize("name", SETTINGS)
def test_train_config_accepts_documented_values(name):
    for value in SETTINGS[name]:
        assert getattr(TrainConfig(data="scans", **{name: value}), name) == value


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_command_help_lists_documented_options(command, capsys):
    run_command(f"{command} --help")
    listed_options = set(re.findall(r"(?:^ +|/ |, )--([\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert not {name.replace("_", "-") for name in [*COMMAND_OPTIONS[command], "help"]} - listed_options


def test_project_has_documented_extras():
    assert not {"dicom", "onnx", "tensorboard", "dali-cuda12", "dali-cuda13"} - PROJECT["optional-dependencies"].keys()
