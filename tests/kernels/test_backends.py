"""Each backend against the float64 reference. Triton's kernels are interpreted without a GPU."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from psgcnet.data.formats import read_annotations
from psgcnet.kernels import BayesianLoss, PackedPoints, choose_backend, expected_counts

pytestmark = pytest.mark.accelerated

HAS_GPU = torch.cuda.is_available()
requires_triton = pytest.mark.skipif(not find_spec("triton"), reason="triton is not installed")


@pytest.fixture(params=["tiled", pytest.param("triton", marks=requires_triton)], scope="module")
def backend(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["unsorted", "sorted"])
def sort_points(request, monkeypatch):
    """Run small inputs with and without the Triton backend's Hilbert sort."""
    if request.param and find_spec("triton"):
        monkeypatch.setattr("psgcnet.kernels.triton_backend.MAX_UNSORTED_PAIRS", 0)


def get_device(backend):
    return "cuda" if HAS_GPU and backend == "triton" else "cpu"


def sample_points(count, width, height, seed=0):
    return torch.tensor(np.random.default_rng(seed).uniform(0, (width, height), (count, 2))).float()


def sample_density(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(1))


def assert_matches_reference(backend, density, points, tolerance=1e-5, **options):
    """Compare every count, and every cell's gradient under a non-uniform upstream gradient."""
    results = []
    for name, cells in (
        ("reference", density.double()),
        (backend, density.to(get_device(backend))),
    ):
        cells = cells.detach().requires_grad_()
        counts = torch.cat(expected_counts(cells, points, backend=name, **options))
        upstream = torch.linspace(0.5, 3, len(counts)).to(counts)
        results.append((counts, *torch.autograd.grad(counts, cells, upstream)))
    (expected, expected_grad), (counts, grad) = results
    assert counts.dtype == torch.float32
    # atol is 100 times the maximum that culling may drop from a cell.
    torch.testing.assert_close(counts.cpu().double(), expected, rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(grad.cpu().double(), expected_grad, rtol=tolerance, atol=0)


CASES = {
    "none": ((9, 11), torch.empty(0, 2)),
    "one": ((9, 11), torch.tensor([[30.0, 41.5]])),
    "two": ((9, 11), sample_points(2, 88, 72)),
    "three": ((9, 11), sample_points(3, 88, 72)),
    "one cell": ((1, 1), sample_points(3, 8, 8)),
    "one row": ((1, 37), sample_points(20, 296, 8)),
    "duplicates": ((12, 12), sample_points(3, 96, 96).repeat(15, 1)),
    "borders": ((10, 13), torch.tensor([[0, 0], [104, 80], [0, 80], [-9, 30], [140, -50.0]])),
    "one far away": (
        (10, 10),
        torch.cat([sample_points(20, 24, 24), torch.tensor([[4000.0, 3900]])]),
    ),
    "all far away": ((10, 10), sample_points(20, 9, 9) + 3990),
    "near 4,000": ((3, 501), sample_points(60, 200, 24) + torch.tensor([3800, 0])),
}


@pytest.mark.parametrize("background", [None, 0.15])
@pytest.mark.parametrize("case", CASES)
def test_hard_cases(backend, case, background):
    shape, points = CASES[case]
    assert_matches_reference(backend, sample_density(1, 1, *shape), [points], background=background)


def test_tiled_backend_recomputes_a_posterior_that_exceeds_its_cache(monkeypatch):
    from psgcnet.kernels import numba_kernels

    monkeypatch.setattr(numba_kernels, "apply_cached_posterior", None)
    assert_matches_reference(
        "tiled", sample_density(1, 1, 64, 64), [sample_points(4000, 512, 512)], sigma=32
    )


@pytest.mark.sanitized
@pytest.mark.parametrize("sort_points", [True], indirect=True)
def test_thousands_of_points(backend, sort_points):
    assert_matches_reference(
        backend, sample_density(1, 1, 17, 30), [sample_points(2300, 240, 136)], sigma=3
    )


@pytest.mark.parametrize(
    ("sigma", "stride"), [(0.1, 8), (1, 8), (32, 8), (8, 1), (8, 32), (4, 2.5)]
)
def test_sigmas_and_strides(backend, sigma, stride):
    points = [sample_points(40, 21 * stride, 18 * stride)]
    assert_matches_reference(
        backend, sample_density(1, 1, 18, 21), points, sigma=sigma, stride=stride
    )


def test_culling_matches_reference_with_wide_prior_range(backend, sort_points):
    priors = [torch.logspace(-9, 9, 50)]
    assert_matches_reference(
        backend, sample_density(1, 1, 10, 50), [sample_points(50, 400, 80)], priors=priors
    )


@pytest.mark.sanitized
def test_ragged_batch_with_masks(backend, sort_points):
    points = [sample_points(count, 100, 60, count) for count in (17, 0, 1, 48)]
    mask = torch.ones(4, 1, 13, 17, dtype=torch.bool)
    mask[0, :, 8:], mask[1, :, :, 5:], mask[3] = False, False, False
    assert_matches_reference(backend, sample_density(4, 1, 13, 17), points, mask=mask)


def test_non_contiguous(backend):
    density = sample_density(2, 1, 30, 11).transpose(2, 3)[..., ::2]
    points = [sample_points(20, 88, 120).T.contiguous().T[::2], sample_points(5, 88, 120)]
    assert_matches_reference(backend, density, points)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_densities_are_summed_in_fp32(backend, dtype):
    density = (3000 * sample_density(1, 1, 16, 16)).to(dtype)
    assert_matches_reference(
        backend, density, [sample_points(2, 128, 128)], torch.finfo(dtype).eps, background=None
    )


@pytest.mark.parametrize(
    "name",
    [
        "dense_points/IMG_14_1024x645.csv",
        "dense_points/IMG_268_900x600.csv",
        "ucf_qnrf/img_0001_ann.mat",
        "dronecrowd_labels/00088.mat",
        "shanghaitech/part_B/test_data/ground-truth/GT_IMG_1.mat",
    ],
)
def test_real_points(backend, shared_data_directory, name):
    (labels,) = read_annotations(shared_data_directory / name).values()
    points = torch.tensor(labels[0].points).float()
    width, height = (points.amax(0) / 8).ceil().int().tolist()
    if (
        backend == "triton" and not HAS_GPU
    ):  # the interpreter takes a window, with all of the points
        points, width, height = points - points.median(0).values + 80, 24, 16
    assert_matches_reference(backend, sample_density(1, 1, height, width), [points])


@settings(max_examples=15)
@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    counts=st.lists(st.integers(0, 40), min_size=1, max_size=2),
    sigma=st.floats(0.1, 32),
    background=st.none() | st.floats(0.01, 1.5),
    seed=st.integers(0, 999),
)
def test_random_cases_match_reference(backend, shape, counts, sigma, background, seed):
    points = [sample_points(count, 200, 200, seed + count) - 20 for count in counts]
    density = sample_density(len(counts), 1, *shape)
    assert_matches_reference(backend, density, points, sigma=sigma, background=background)


def test_batch_loss_is_the_mean_of_image_losses(backend):
    points = [sample_points(count, 80, 72, count) for count in (0, 1, 30)]
    density, loss = (
        sample_density(3, 1, 9, 10).to(get_device(backend)) / 8,
        BayesianLoss(backend=backend),
    )
    image_losses = [loss(density[i : i + 1], points[i : i + 1]) for i in range(3)]
    torch.testing.assert_close(loss(density, points), torch.stack(image_losses).mean())


def test_padding_changes_nothing(backend):
    density, points = (
        sample_density(1, 1, 9, 10).to(get_device(backend)),
        [sample_points(9, 80, 72)],
    )
    padded = torch.nn.functional.pad(density, (0, 6, 0, 7), value=float("nan"))
    loss = BayesianLoss(backend=backend)
    torch.testing.assert_close(loss(padded, points, mask=padded == padded), loss(density, points))


def compute_loss_and_gradient(backend, density, *arguments, **options):
    density = density.double() if backend == "reference" else density.to(get_device(backend))
    density = density.detach().requires_grad_()
    loss = BayesianLoss(backend=backend, count_weight=0.7)(density, *arguments, **options)
    (gradient,) = torch.autograd.grad(3 * loss, density)
    return loss.cpu().double(), gradient.cpu().double()


@pytest.mark.sanitized
@pytest.mark.parametrize("capacity", [None, 66, 300])
def test_loss_and_gradient_match_reference_with_any_capacity(backend, sort_points, capacity):
    points = [sample_points(count, 100, 60, count) for count in (17, 0, 1, 48)]
    targets = [torch.linspace(0.2, 1, len(image_points)) for image_points in points]
    density = sample_density(4, 1, 13, 17) / 5
    mask = torch.ones(density.shape, dtype=torch.bool)
    mask[0, :, 8:] = False
    mask[3, :, :, 5:] = False
    expected = compute_loss_and_gradient("reference", density, points, targets, mask=mask)

    arguments = (points, targets)
    if capacity:
        packed = PackedPoints.from_lists(points, targets).pad(capacity)
        packed.points[66:] = torch.nan
        packed.targets[66:] = torch.nan
        arguments = (packed,)
    for name in (backend, "reference"):
        actual = compute_loss_and_gradient(name, density, *arguments, mask=mask)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist])
def test_arrays_and_lists_are_accepted(backend, convert):
    points = [sample_points(5, 80, 72), torch.empty(0, 2), torch.tensor([[3, 4]])]
    targets = [torch.full((len(image_points),), 0.5) for image_points in points]
    density = sample_density(3, 1, 9, 10)
    converted = ([convert(tensor.numpy()) for tensor in tensors] for tensors in (points, targets))
    torch.testing.assert_close(
        compute_loss_and_gradient(backend, density, *converted),
        compute_loss_and_gradient(backend, density, points, targets),
    )


def test_batch_without_points(backend):
    loss, gradient = compute_loss_and_gradient(backend, torch.ones(2, 1, 3, 3), [[], []])
    assert loss.item() == pytest.approx(9 * 1.7)
    assert gradient.unique().tolist() == pytest.approx([3 * 1.7 / 2])


@requires_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_point_gives_nan_loss_in_triton():
    points = [torch.tensor([[3.0, 4.0], [torch.nan, 9.0]])]
    assert compute_loss_and_gradient("triton", sample_density(1, 1, 9, 10), points)[0].isnan()


def test_one_graph_replays_batches_of_any_point_count(accelerator):
    from psgcnet.runtime.cuda import capture_graph

    density = (sample_density(2, 1, 9, 10) / 5).to(accelerator).requires_grad_()
    static = PackedPoints.from_lists([torch.zeros(1, 2)] * 2).pad(64).to(accelerator)
    loss = BayesianLoss(backend="triton", count_weight=0.7)

    def compute_gradient():
        return torch.autograd.grad(3 * loss(density, static), density)[0]

    compute_gradient()
    replay = capture_graph(compute_gradient, torch.cuda.Stream())
    for counts in ((40, 24), (0, 3), (17, 0)):
        points = [sample_points(count, 80, 72, count) for count in counts]
        static.copy_(PackedPoints.from_lists(points))
        _, expected = compute_loss_and_gradient("reference", density.cpu(), points)
        torch.testing.assert_close(replay().cpu().double(), expected, rtol=1e-5, atol=1e-5)
    with pytest.raises(ValueError, match="65 points exceed the capacity of 64"):
        static.copy_(PackedPoints.from_lists([torch.zeros(65, 2), torch.zeros(0, 2)]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_density_gives_a_nan_loss(backend):
    density = sample_density(1, 1, 9, 10).to(get_device(backend))
    density[0, 0, 3, 3] = torch.nan
    assert BayesianLoss(backend=backend)(density, [sample_points(9, 80, 72)]).isnan()


def test_results_repeat_bit_for_bit(backend):
    side, repeats = (64, 50) if HAS_GPU or backend == "tiled" else (12, 2)
    density = sample_density(2, 1, side, side).to(get_device(backend)).requires_grad_()
    points = [sample_points(4 * side, 8 * side, 8 * side, seed) for seed in (0, 1)]
    results = set()
    torch.use_deterministic_algorithms(True)  # which also fills fresh memory with NaN
    try:
        for _ in range(repeats):
            loss = BayesianLoss(backend=backend)(density, points)
            (grad,) = torch.autograd.grad(loss, density)
            assert grad.isfinite().all()
            results.add((loss.item(), grad.cpu().numpy().tobytes()))
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(results) == 1


def test_compiles_as_one_graph_under_autocast(backend):
    device = get_device(backend)
    density = sample_density(2, 1, 9, 10).to(device).requires_grad_()
    points = [sample_points(count, 80, 72).to(device) for count in (5, 0)]
    loss = BayesianLoss(backend=backend)
    compiled = torch.compile(loss, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    with torch.autocast(device, torch.bfloat16):
        actual = compiled(density, points)
    expected = loss(density, points)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, density) for x in (actual, expected)))


@pytest.mark.gpu
def test_lists_of_points_are_capturable_and_never_synchronize():
    density = sample_density(2, 1, 40, 40).cuda().requires_grad_()
    points, loss = [sample_points(count, 320, 320).cuda() for count in (90, 3)], BayesianLoss()

    def step():
        return torch.autograd.grad(loss(density, points), density)[0]

    with torch.cuda.stream(side := torch.cuda.Stream()):
        step()
    side.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        grad = step()
    density.detach().mul_(0.05)
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        expected = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(grad, expected)


@requires_triton
def test_auto_selects_backend_by_device():
    backends = [choose_backend("auto", torch.device(name)) for name in ("cuda", "cpu")]
    assert backends == ["triton", "tiled"]


@requires_triton
def test_import_loads_no_large_library_and_triton_on_cpu_is_an_error(run_python):
    code = """
import sys, torch, psgcnet.kernels
print(sorted({"timm", "scipy", "PIL", "numba", "onnx", "typer"} & set(sys.modules)))
psgcnet.BayesianLoss(backend="triton")(torch.ones(1, 1, 2, 2), [torch.ones(1, 2)])
"""
    process = run_python("-c", code, env={"TRITON_INTERPRET": "0"})
    assert process.stdout == "[]\n"
    assert "requires a CUDA GPU" in process.stderr


@pytest.mark.parametrize(
    ("density", "points", "message"),
    [
        (torch.ones(1, 4, 4), [torch.ones(1, 2)], "shape"),
        (torch.ones(2, 1, 4, 4), [torch.ones(1, 2)], "2 tensors"),
        (torch.ones(1, 1, 4, 4), [torch.ones(1, 3)], r"\(N, 2\)"),
        (torch.ones(1, 1, 4, 4), [torch.full((1, 2), torch.nan)], "finite"),
    ],
)
def test_bad_arguments(density, points, message):
    with pytest.raises(ValueError, match=message):
        BayesianLoss()(density, points)
