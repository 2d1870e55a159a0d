from copy import deepcopy

import pytest
import torch

from tests.runs import build_spec
from trainables.errors import InputError
from trainables.methods.registry import build_dummy_method
from trainables.runtime import device
from trainables.runtime.device import DeviceConfig, configure_device
from trainables.training import optimizer
from trainables.training.optimizer import build_optimizer
from trainables.training.trainer import build_trainer

CPU = torch.device("cpu")


def test_loss_scaling_matches_grad_scaler(monkeypatch):
    monkeypatch.setattr(optimizer, "LOSS_SCALE_GROWTH_INTERVAL", 3)
    method = build_dummy_method(build_spec("source_only"))
    reference, actual = deepcopy(method), build_optimizer(method, DeviceConfig(CPU, torch.float16))
    sgd = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9, nesterov=True, weight_decay=5e-4)
    scaler = torch.amp.GradScaler("cpu", optimizer.INITIAL_LOSS_SCALE, growth_interval=3)
    for factor in (1, 1, 1, 1e38, 1, 1e38, 1e38, 1, 1, 1, 1):  # 1e38 overflows
        features = torch.randn(4, 8)
        actual.compute_gradients(factor * method.logits(method.backbone(features)).sin().mean())
        actual.update_parameters(torch.tensor([0.1, 0.1]))
        sgd.zero_grad()
        scaler.scale(factor * reference.logits(reference.backbone(features)).sin().mean()).backward()
        scaler.step(sgd)
        scaler.update()
        assert actual.scaler_state["scale"] == scaler.get_scale()
        torch.testing.assert_close(method.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-3)
    assert scaler.get_scale() == optimizer.INITIAL_LOSS_SCALE / 2


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32"])
def test_backbone_runs_at_the_requested_precision_and_changes_the_hash(precision):
    spec, dtypes = build_spec(precision=precision), []
    trainer = build_trainer(spec, DeviceConfig(CPU, torch.bfloat16))
    trainer.method.backbone.network[0].register_forward_hook(lambda *arguments: dtypes.append(arguments[2].dtype))
    trainer.train_until(1)
    trainer.evaluate_target()
    assert dtypes == [getattr(torch, precision)] * 2
    assert spec.hash != build_spec().hash == build_spec(precision="auto").hash
    assert (
        build_spec(freeze=True, precision=precision).data.target.features_path
        != build_spec(freeze=True).data.target.features_path
    )


@pytest.mark.parametrize("dtypes", [(torch.float16, torch.float32), (torch.float32, torch.float16)])
def test_checkpoint_resumes_on_a_device_with_another_precision(dtypes):
    first, second = (build_trainer(build_spec(), DeviceConfig(CPU, dtype)) for dtype in dtypes)
    first.train_until(4)
    second.load_state(first.get_state())
    second.train_until(8)
    assert (second.step, second.losses.is_diverged) == (8, False)


@pytest.fixture
def fake_gpu(monkeypatch):
    def install_fake_gpu(capability, error=None):
        def create_tensor(*_arguments, **_options):
            if error:
                raise RuntimeError(f"CUDA error: {error}\nCompile with TORCH_USE_CUDA_DSA")
            return torch.zeros(1)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability >= (8, 0))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
        monkeypatch.setattr(device.torch, "ones", create_tensor)

    return install_fake_gpu


@pytest.mark.parametrize(
    ("capability", "expected"),
    [((6, 1), torch.float32), ((7, 0), torch.float16), ((7, 5), torch.float16), ((8, 0), torch.bfloat16)],
)
def test_auto_precision_selects_fastest_supported_dtype(capability, expected, fake_gpu):
    fake_gpu(capability)
    assert configure_device().dtype == expected


@pytest.mark.parametrize(
    ("capability", "error", "message"),
    [
        ((7, 0), "no kernel image is available", r"\(sm_70\).* only for sm_75, sm_90; install the CUDA 12.6 build"),
        ((13, 0), "no kernel image is available", "install a build for a later CUDA version"),
        ((9, 0), "device(s) is/are busy or unavailable", "no other process is using the GPU"),
    ],
)
def test_gpu_that_cannot_run_kernels_is_rejected_with_fix(capability, error, message, fake_gpu):
    fake_gpu(capability, error)
    with pytest.raises(InputError, match=message):
        configure_device()
