"""Every operator passes through here. Its results are placed, its inputs checked, and its work put on a stream."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.strict import collectives, quirks
from tests.support.strict.findings import require
from tests.support.strict.places import (
    DEVICE,
    PAGEABLE,
    PINNED,
    UNDECIDED,
    is_on_cpu,
    launch,
    place_of,
    put,
    tensors_in,
)
from tests.support.strict.streams import CPU, Using, now

_NO_WORK = ("set_", "resize_", "wait_tensor", "_wrap_tensor_autograd")
_TAKE_CPU_SCALARS = ("_foreach_", "fill_", "masked_fill", "index_put")  # as element-wise operators do


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # it comes back as operators on plain tensors
        name, kwargs = operator.__name__.partition(".")[0], kwargs or {}
        if operator.is_view or name in _NO_WORK:
            return operator(*args, **kwargs)
        named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        given = tensors_in(named)
        if "c10d" in operator.namespace:
            collectives.check_dtypes(name, given)
        if operator.namespace == "c10d":
            return collectives.run(name, named, lambda: quirks.compute(operator, args, kwargs))
        is_ours = any(place_of(tensor) == DEVICE for tensor in given)
        with Using("in_kernel", True):
            result = quirks.compute(operator, args, kwargs) if is_ours else operator(*args, **kwargs)
        if any(type(t).__name__ == "FakeTensor" or t.is_meta for t in given + tensors_in(result)):
            return result
        if name in ("copy_", "_foreach_copy_"):
            _copy_all(tensors_in(args[0]), tensors_in(args[1]), named.get("non_blocking"))
        else:
            _compute(operator, name, named, given, result)
        return result


def _copy_all(targets, sources, non_blocking):
    # In many releases CUDA's kernel writes every target in the dtype of the first (pytorch#173383).
    is_sound = len({t.dtype for t in targets if t.is_cuda}) < 2 or len({t.dtype for t in sources}) > 1
    require(is_sound, "dtype: _foreach_copy_ has targets of several dtypes")
    for target, source in zip(targets, sources, strict=True):
        if place_of(target) == UNDECIDED:
            put(target, place_of(source))
        if not target.numel():
            continue
        if is_on_cpu(source) and place_of(target) == DEVICE:
            _upload(target, source, non_blocking)
        elif is_on_cpu(target) and place_of(source) == DEVICE:
            _download(target, source, non_blocking)
        else:
            launch(CPU if is_on_cpu(target) or is_on_cpu(source) else now.stream, "copy_", [source], [target])


def _device_reaches(tensor):
    """Otherwise the CPU copies it through a buffer of its own."""
    return place_of(tensor) == PINNED and tensor.is_contiguous()


def _upload(target, source, non_blocking):
    launch(now.stream if _device_reaches(source) else CPU, "copy_", [source], [])
    launch(now.stream, "copy_", [], [target])
    if not non_blocking:
        now.stream.synchronize("upload")


def _download(target, source, non_blocking):
    is_direct = _device_reaches(target)
    launch(now.stream, "copy_", [source], [target] if is_direct else [])
    if not (non_blocking and is_direct):
        now.stream.synchronize("download")
    if not is_direct:
        launch(CPU, "copy_", [], [target])


def _compute(operator, name, named, given, result):
    written = (each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write)
    changed = tensors_in([named.get(argument) for argument in written])
    places, known = set(map(place_of, given)), {id(tensor.untyped_storage()) for tensor in given}
    place = now.placing or (DEVICE if DEVICE in places else PAGEABLE if places - {UNDECIDED} else UNDECIDED)
    fresh = [tensor for tensor in tensors_in(result) if id(tensor.untyped_storage()) not in known]
    for tensor in fresh + [each for each in changed if place_of(each) == UNDECIDED and place == DEVICE]:
        put(tensor, place)
    if "empty" in name and place in (DEVICE, PINNED):
        result.untyped_storage().fill_(255)  # NaN in every float type, so that memory which nothing wrote shows
    read = [] if name.startswith("new_") or name.endswith("_like") else given  # these take only a shape
    launch(now.stream if place == DEVICE else CPU, name, read, changed + fresh)
    if place == DEVICE:
        _check_on_device(operator, name, named, read, changed, fresh)


def _check_on_device(operator, name, named, read, changed, fresh):
    indices = tensors_in(named.get("indices")) if name.lstrip("_").startswith("index") else []
    takes_scalars = torch.Tag.pointwise in operator.tags or name.startswith(_TAKE_CPU_SCALARS)
    for tensor in filter(is_on_cpu, read):
        if id(tensor) in map(id, indices):
            now.stream.synchronize("upload")
        else:
            is_scalar = takes_scalars and not tensor.ndim and id(tensor) not in map(id, changed)
            require(is_scalar, f"mixed: {name} is given a CPU tensor of shape {tuple(tensor.shape)}")
    require(named.get("generator") is None, f"mixed: {name} is given a CPU generator")
    if now.device.type == "npu":
        require(all(tensor.dtype != torch.float64 for tensor in fresh), "dtype: an NPU has no fp64")
    has_mask = any(index.itemsize == 1 for index in indices)
    has_dynamic_shape = has_mask if indices else torch.Tag.dynamic_output_shape in operator.tags
    if has_dynamic_shape or torch.Tag.data_dependent_output in operator.tags:
        now.stream.synchronize(name)
