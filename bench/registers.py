"""Compile the Triton kernels without a GPU, and print their registers and spills.

It runs the real launchers on meta tensors, so it compiles the signatures that they produce.
"""

import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

if not __package__:  # run as a script, possibly without installation
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from psgcnet.bench.tables import format_row, format_table
from psgcnet.kernels import BayesianLoss
from psgcnet.kernels.augmentation import CropParameters, render_crops
from psgcnet.kernels.epilogue import apply_epilogue

_ARCHITECTURES = (75, 80, 90, 120)


def launch_kernels() -> None:
    """Launch each kernel, with and without its optional arguments."""
    create = partial(torch.empty, device="meta")
    loss = BayesianLoss(backend="triton")
    density = create(2, 1, 64, 64, requires_grad=True)
    loss(density, [create(9, 2)] * 2).backward()
    mask = create(density.shape, dtype=torch.bool)
    values = [create(20_000)] * 2
    points = [create(20_000, 2)] * 2
    loss(density, points, values, priors=values, mask=mask).backward()
    BayesianLoss(background=None, backend="triton")(density, [create(9, 2)] * 2)

    for activation, pool in (("relu", False), ("relu", True), ("hardswish", False)):
        features = create(2, 16, 4, 4, dtype=torch.float16, requires_grad=True)
        apply_epilogue(features, create(16), activation, pool).sum().backward()
    parameters = create(2, len(CropParameters._fields), dtype=torch.float64)
    frames = create(2, 512, 512, 3, dtype=torch.uint8)
    render_crops(create(9, dtype=torch.uint8), parameters, frames, mask)


def compile_launch(
    kernel: JITFunction, *arguments: Any, grid: Any, warmup: bool, **options: Any
) -> None:
    values = dict(zip(kernel.arg_names, arguments, strict=False))
    values |= {name: options.pop(name) for name in kernel.arg_names[len(arguments) :]}
    constants = {
        parameter.name: values[parameter.name]
        for parameter in kernel.params
        if parameter.is_constexpr or values[parameter.name] is None
    }
    signature = {
        name: "constexpr" if name in constants else mangle_type(value)
        for name, value in values.items()
    }
    # Allocations are aligned to 16 bytes, which lets the compiler vectorize.
    alignment = {
        (index,): [["tt.divisibility", 16]]
        for index, value in enumerate(values.values())
        if isinstance(value, torch.Tensor)
    }
    source = ASTSource(kernel, signature, constants, alignment)
    for architecture in _ARCHITECTURES:
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
        spilled_bytes = int(usage["STACK"]) + int(usage["LOCAL"])
        print(
            format_row(
                [kernel.__name__, constants or "", architecture, usage["REG"], spilled_bytes]
            )
        )


def main() -> None:
    print(format_table(["kernel", "constants", "sm", "registers", "spilled bytes"]))
    with mock.patch.object(JITFunction, "run", compile_launch):
        launch_kernels()


if __name__ == "__main__":
    main()
