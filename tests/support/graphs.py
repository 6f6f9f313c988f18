"""What CUDA does with launches, on the CPU: recording them as graphs, and specializing kernels."""

import contextlib
from functools import cache, partial
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import jit

aten = torch.ops.aten
# On a GPU these wait for it, or their result's shape depends on its data.
WAITING = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.masked_select, aten.equal}
WAITING |= {aten.unique_consecutive, aten.bincount}
READING = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu}
INDEXING = {aten.index, aten.index_put, aten.index_put_}
ALLOCATING = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view}


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def launches_kernel(function):
    return not function.is_view and function.overloadpacket not in ALLOCATING


@contextlib.contextmanager
def launching_by(launch):
    """Each `kernel[grid](...)` becomes `launch(kernel, grid, arguments, named)`."""

    def launcher(kernel, grid):
        return lambda *arguments, **named: launch(kernel, grid, arguments, named)

    with mock.patch.object(jit.KernelInterface, "__getitem__", launcher):
        yield


@contextlib.contextmanager
def stubbed_kernels(on_launch):
    """Triton's kernels do nothing, and their results are zeros. `on_launch` gets each variant."""

    def launch(kernel, grid, arguments, named):
        _, specialization, options = _binder(kernel)(*arguments, **named)
        on_launch((kernel.__name__, repr(specialization), repr(options)))

    def new_empty(tensor, *size, usual=torch.Tensor.new_empty, **options):
        made = usual(tensor, *size, **options)
        made.untyped_storage().fill_(0)
        return made

    with (
        launching_by(launch),
        mock.patch.object(torch.Tensor, "new_empty", new_empty),
        mock.patch.object(torch, "empty_like", torch.zeros_like),
    ):
        yield


@cache
def _binder(kernel):
    """Triton's own function from arguments to the key under which it compiles a kernel."""
    if not isinstance(kernel, jit.JITFunction):
        kernel = jit.JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return jit.create_function_from_signature(kernel.signature, kernel.params, backend)


class CountingRecorder:
    def __init__(self):
        self.graphs = self.replays = 0

    def around(self, recorder):
        self._recorder = recorder
        return self

    def record(self, stretches):
        replays = self._recorder.record(stretches)
        self.graphs += len(replays)
        return [partial(self._replay, replay) for replay in replays]

    def _replay(self, replay):
        self.replays += 1
        replay()


class EmulatedGraphs:
    """A `Recorder`. A replay repeats the launches on the same tensors, and runs no other Python."""

    def record(self, stretches):
        # A capture must have no effect, so what it has overwritten is put back.
        before, replays = {}, []
        for stretch in stretches:
            capture = _Capture(before)
            with capture, _NoReads(), launching_by(capture.launch):
                stretch()
            replays.append(partial(self._replay, capture.calls))
        for storage, content in before.values():
            storage.copy_(content)
        return replays

    def _replay(self, calls):
        for call in calls:
            call()


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), named=None):
        assert function not in READING, f"a graph cannot hold {function}"
        return function(*arguments, **(named or {}))


class _Capture(TorchDispatchMode):
    def __init__(self, before):
        super().__init__()
        self.calls, self._before = [], before

    def launch(self, kernel, grid, arguments, named):
        call = partial(kernel.run, *arguments, grid=grid, warmup=False, **named)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            self._save(tensors_in((arguments, named)))
            call()
        self.calls.append(call)

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        named, kind = named or {}, function.overloadpacket
        assert kind not in WAITING, f"a graph cannot hold {function}"
        assert kind != aten.lift_fresh or not arguments[0].ndim, "a graph cannot hold an upload"
        if kind in INDEXING:
            assert all(own.dtype != torch.bool for own in tensors_in(arguments[1])), "a mask waits"
        call = partial(function, *arguments, **named)
        if function._schema.is_mutable:
            self._save(tensors_in((arguments[0], named)))
            self.calls.append(call)
            return call()
        made = call()
        if launches_kernel(function):
            self.calls.append(partial(_call_into, call, tensors_in(made)))
        return made

    def _save(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.data_ptr() not in self._before:
                with _disable_current_modes():
                    self._before[storage.data_ptr()] = storage, storage.clone()


def _call_into(call, outputs):
    for output, made in zip(outputs, tensors_in(call()), strict=True):
        output.copy_(made)
