"""What frameworks expect of a module: sizes, initialization, stored weights and ONNX export."""

import pytest
import torch
from torch import nn

from gmmhm_fast import NoiseTracker
from gmmhm_fast.nn import (
    BatchEnsembleHead,
    BatchEnsembleHetXLHead,
    EnsembleHead,
    ExactSigmoidHead,
    GMMHMHead,
    HeteroscedasticHead,
    HetSNGPHead,
    HetXLHead,
    LinearHead,
    SegmentationHead,
    gmm_hm,
    onnx_ops,
)


def create_heads():
    """Return heads with 6 features and 3 classes that have every kind of parameter and noise between them."""
    return nn.ModuleList(
        [
            GMMHMHead(6, 3, bottleneck=2, temperature=0.2, temperature_bounds=(0.05, 1.0)),
            HeteroscedasticHead(6, 3, distribution="gumbel", samples=50),
            HeteroscedasticHead(6, 3, multilabel=True, estimator="quadrature"),
            HetXLHead(6, 3, multilabel=True, samples=32),
            EnsembleHead([LinearHead(6, 3, multilabel=True), ExactSigmoidHead(6, 3)]),
            SegmentationHead(6, 3, samples=32),
            BatchEnsembleHead(6, 3, ensemble_size=4, samples=32),
            BatchEnsembleHetXLHead(6, 3, ensemble_size=4, samples=32),
            HetSNGPHead(6, 3, num_inducing=8, samples=32),
        ]
    )


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_parameter_counts_at_21843_classes():
    with torch.device("meta"):
        linear_count = count_parameters(nn.Linear(2048, 21_843))
        assert count_parameters(HetXLHead(2048, 21_843)) - linear_count < 10_000_000
        for options in ({}, {"noise_input": "features"}, {"parameter_efficient": True}):
            assert count_parameters(GMMHMHead(2048, 21_843, **options)) < 2 * linear_count
        assert GMMHMHead(2048, 1000).noise.linear.weight.shape == (17_000, 1000)


@pytest.mark.parametrize("parameter_efficient", [False, True])
def test_default_bottleneck_loads_a_dense_state_dict_and_keeps_the_optimizer(parameter_efficient, monkeypatch):
    monkeypatch.setattr(gmm_hm, "MAX_DENSE_WEIGHTS", 10)
    dense, head, explicit = (
        GMMHMHead(16, 3, samples=8, parameter_efficient=parameter_efficient, bottleneck=size) for size in (0, None, 2)
    )
    assert head.noise.bottleneck == 2
    optimized = torch.optim.SGD(head.parameters()).param_groups[0]["params"]
    nn.Sequential(head).load_state_dict(nn.Sequential(dense).state_dict())
    assert set(head.parameters()) < set(optimized)
    tracker = NoiseTracker([0, 1, 2])
    tracker.flagged.fill_(True)
    arguments = torch.randn(3, 16), tracker.labels, torch.arange(3), tracker
    for instance in (dense, head):
        instance.loss(*arguments, seed=1).backward()
    torch.testing.assert_close(*([parameter.grad for parameter in instance.parameters()] for instance in (dense, head)))
    with pytest.raises(RuntimeError, match="size mismatch"):
        explicit.load_state_dict(dense.state_dict())


def test_reset_parameters_after_meta_device_matches_the_constructor():
    torch.manual_seed(0)
    expected = create_heads()
    with torch.device("meta"):
        heads = create_heads()
    torch.manual_seed(0)
    for head in heads.to_empty(device="cpu"):
        assert (head.in_features, head.out_features) == (6, 3)
        head.reset_parameters()
    torch.testing.assert_close(heads.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("initializes_linear", [False, True])
def test_from_pretrained_initializes_missing_parameters_and_keeps_loaded_ones(
    initializes_linear, tmp_path, monkeypatch
):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.body, self.heads = nn.Linear(2, 6), create_heads()
            self.post_init()

        def _init_weights(self, module):
            if initializes_linear:
                super()._init_weights(module)

    def load_model(state):
        model.save_pretrained(tmp_path, state_dict=dict(state))
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty_like", lambda tensor, **options: torch.full_like(tensor, torch.nan, **options))
            loaded = Model.from_pretrained(tmp_path, config=model.config, local_files_only=True)
        torch.testing.assert_close({name: loaded.state_dict()[name] for name in state}, dict(state), rtol=0, atol=0)
        assert all(parameter.isfinite().all() for parameter in loaded.state_dict().values())
        return loaded

    model = Model(transformers.PreTrainedConfig())
    state = {name: torch.randn_like(tensor) for name, tensor in model.state_dict().items()}
    load_model(state)
    load_model({name: tensor for name, tensor in state.items() if "noise" not in name})
    load_model({name: tensor for name, tensor in state.items() if "temperature" not in name and "phase" not in name})
    noise = load_model({name: tensor for name, tensor in state.items() if "heads" not in name}).heads[0].noise
    assert noise.temperature.item() == pytest.approx(0.2)
    assert noise.linear.weight.any(dim=1).tolist() == [False] * 3 + [True] * 6  # the shift starts at 0


@pytest.mark.filterwarnings("ignore")  # about the exporter's internals
def test_every_head_exports_to_onnx_with_a_dynamic_batch(monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr(onnx_ops, "_BLOCK_ELEMENTS", 3 * 40)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = create_heads()

        def forward(self, features):
            return [head(features.mT if isinstance(head, SegmentationHead) else features) for head in self.heads]

    torch.manual_seed(0)
    model = Model().eval().requires_grad_(False)
    program = torch.onnx.export(
        model, (torch.randn(2, 4, 6),), dynamic_shapes=({0: "batch"},), optimize=False, verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])
    for features in (torch.randn(1, 4, 6), 10 * torch.randn(5, 4, 6)):
        outputs = [torch.from_numpy(values) for values in session.run(None, {"features": features.numpy()})]
        torch.testing.assert_close(outputs, model(features), rtol=1e-4, atol=1e-4)
