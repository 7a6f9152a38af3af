"""What can be checked of the kernels without running them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from psgcnet import BayesianLoss

pytest.importorskip("triton")


def test_kernels_compile_for_four_architectures_without_spills(run_python, project_root):
    process = run_python(project_root / "bench/registers.py", env={"TRITON_INTERPRET": "0"})
    assert process.returncode == 0, process.stderr
    lines = process.stdout.splitlines()[2:]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert {row[2] for row in rows} == {"75", "80", "90", "120"}
    assert len({row[0] for row in rows}) == 8
    assert [row for row in rows if row[4] != "0"] == []


def test_loss_takes_at_most_eight_launches_for_a_batch_of_crops(monkeypatch):
    from triton.runtime.jit import KernelInterface

    launches = []

    class RecordLaunches(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if not function.is_view and "empty" not in function.name():
                launches.append(function.name())
            return function(*arguments, **(options or {}))

    def record_kernel(kernel, grid):
        return lambda *arguments, **options: launches.append(kernel.fn.__name__)

    for kernel_class in (KernelInterface, *KernelInterface.__subclasses__()):
        monkeypatch.setattr(kernel_class, "__getitem__", record_kernel)
    # Meta tensors have no data, so any synchronization with the host would raise.
    density = torch.empty(8, 1, 64, 64, device="meta", requires_grad=True)
    points = [torch.empty(250, 2, device="meta")] * 8
    targets = [torch.empty(250, device="meta")] * 8
    mask = torch.empty_like(density, dtype=torch.bool)
    with RecordLaunches():
        loss = BayesianLoss(backend="triton")(density, points, targets, mask=mask)
        torch.autograd.grad(loss, density)
    assert "compute_gradient" in launches
    assert len(launches) <= 8, launches
