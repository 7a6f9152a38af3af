"""Building a TensorRT engine. The network is strongly typed, so the graph sets the precision."""

from typing import Any, NamedTuple

from psgcnet.errors import DeviceError, ParameterError
from psgcnet.extras import import_optional
from psgcnet.media.pixels import Size
from psgcnet.runtime.devices import list_gpus
from psgcnet.runtime.engine_file import RTX_LIBRARY
from psgcnet.runtime.tuning_cache import TuningCache


class OptimizationProfile(NamedTuple):
    """The input shapes that an engine accepts. It is tuned for one frame of `optimal_size`."""

    min_size: Size
    optimal_size: Size
    max_size: Size
    max_batch: int


def build_engine(graph: bytes, profile: OptimizationProfile) -> tuple[bytes, dict[str, Any]]:
    """Return a plain plan, and the metadata that says where it runs."""
    trt = import_optional("tensorrt", "building an engine")
    is_rtx = trt.__name__ == RTX_LIBRARY
    if not (is_rtx or list_gpus()):
        raise DeviceError(
            "tensorrt builds only on an NVIDIA GPU, and there is none",
            "export on the machine that will run the engine, or install tensorrt-rtx instead",
        )
    errors: list[str] = []

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)

    logger = Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(graph):
        raise DeviceError(f"TensorRT cannot parse the graph ({parser.get_error(0)})", "upgrade it")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    if -1 in tuple(network.get_input(0).shape):
        _add_profile(builder, config, profile)
    build = {"library": trt.__name__, "version": trt.__version__}
    if is_rtx:
        build |= _set_rtx_targets(trt, config)
        plan = builder.build_serialized_network(network, config)
    else:
        build["gpu"] = list_gpus()[0].name
        plan = _build_with_timing_cache(builder, network, config, TuningCache(build))
    if plan is None:
        cause = errors[-1][:300] if errors else "it logged no cause"
        raise DeviceError(f"TensorRT could not build the engine ({cause})", "lower `max_size`")
    return bytes(plan), build


def _add_profile(builder: Any, config: Any, profile: OptimizationProfile) -> None:
    def get_shape(batch_size: int, size: Size) -> tuple[int, ...]:
        return batch_size, size[1], size[0], 3

    shapes = builder.create_optimization_profile()
    shapes.set_shape(
        "frames",
        get_shape(1, profile.min_size),
        get_shape(1, profile.optimal_size),
        get_shape(profile.max_batch, profile.max_size),
    )
    if config.add_optimization_profile(shapes) < 0:
        raise ParameterError(f"TensorRT rejects {profile}", "narrow `min_size` and `max_size`")


def _set_rtx_targets(trt: Any, config: Any) -> dict[str, Any]:
    """Target every architecture that TensorRT-RTX names; its default omits Turing.

    For a local GPU that it does not name, such as an H100, target that GPU alone.
    """
    members = trt.ComputeCapability.__members__
    named = {int(name[2:]): value for name, value in members.items() if name.startswith("SM")}
    gpus = list_gpus()
    if gpus and gpus[0].compute_capability not in named:
        targets = [trt.ComputeCapability.CURRENT]
        build: dict[str, Any] = {"gpu": gpus[0].name}
    else:
        targets = list(named.values())
        build = {"gpu": None, "compute_capabilities": sorted(named)}
    config.num_compute_capabilities = len(targets)
    for index, target in enumerate(targets):
        if not config.set_compute_capability(target, index):
            raise DeviceError(f"TensorRT-RTX cannot target {target}", "pip install tensorrt")
    return build


def _build_with_timing_cache(builder: Any, network: Any, config: Any, cache: TuningCache) -> Any:
    timing_cache = config.create_timing_cache(cache.read())
    if timing_cache is None or not config.set_timing_cache(timing_cache, False):
        timing_cache = config.create_timing_cache(b"")  # the stored one is for another driver
        config.set_timing_cache(timing_cache, False)
    plan = builder.build_serialized_network(network, config)
    cache.write(bytes(timing_cache.serialize()))
    return plan
