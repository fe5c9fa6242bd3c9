"""PyTorch's CPU tensors, passed off as CUDA ones beside the fake CuPy, whose memory is the host's."""

from tests.support.fake_streams import pool
from workbench.runtime.launcher.libraries import TorchLibrary

STREAM = 7  # PyTorch's current stream, on every device: as within `torch.cuda.stream(s)`


def pass_off_cpu_tensors_as_cuda_ones(monkeypatch):
    """A tensor is on GPU 0, unless it is a view of a fake CuPy array on another."""
    import torch

    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: pool.device_at(tensor.data_ptr()) or 0)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: STREAM, raising=False)
    start = TorchLibrary.__init__

    def on_the_host(library, device):
        start(library, device)
        library.place = torch.device("cpu")

    monkeypatch.setattr(TorchLibrary, "__init__", on_the_host)
