"""The CUDA stand-in computes what the PTX manual says, and finds each fault planted here."""

import ctypes
import itertools
import os
import random
import struct
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

import pytest

import cuda_stand_in
import mlcspec
from cuda_stand_in import Card
from hardware import apart, required, uses_stand_in
from support import VECTORS

pytestmark = pytest.mark.gpu

PTX = (Path(mlcspec.__file__).parent / "compiler" / "gpu" / "ptx.h").read_text()
WORDS = 256  # in each of a kernel's two buffers
RELAXED, PROGRAMMATIC = 2, struct.pack("BBB5x", 1, 0, 1)


class CudaError(Exception):
    pass


class Launch(ctypes.Structure):
    _fields_ = [
        *(("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_uint), ("stream", c_void_p)),
        *(("attributes", c_void_p), ("count", c_uint)),
    ]


class Driver:
    """Its attributes are the driver's functions, without their prefix."""

    def __init__(self, card=0):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.CtxSetCurrent(self.make("DevicePrimaryCtxRetain", card))
        self.x, self.y = (self.make("MemAlloc_v2", c_size_t(4 * WORDS)) for _ in "xy")

    def __getattr__(self, name):
        def call(*arguments):
            if error := self.library[f"cu{name}"](*arguments):
                self.library.cuGetErrorString(error, byref(text := c_char_p()))
                raise CudaError(f"{error}: {text.value.decode()}")

        return call

    def make(self, name, *arguments):
        getattr(self, name)(byref(made := c_void_p()), *arguments)
        return made

    def kernel(self, body, bound=64, targets="sm_90"):
        source = (
            f'stand-in {targets}\n{PTX}extern "C" __global__ void __launch_bounds__({bound}) '
            f"planted(int* __restrict__ x, int* __restrict__ y, int n) {{\n"
            f"  int t = threadIdx.x;\n  {body}\n}}\n"
        )
        module = self.make("ModuleLoadData", source.encode())
        return self.make("ModuleGetFunction", module, b"planted")

    def launch(self, kernel, n=0, grid=(1, 1, 1), block=(64, 1, 1), shared=0, stream=None):
        values = [self.x, self.y, c_int(n)]
        places = (c_void_p * 3)(*map(ctypes.addressof, values))
        self.LaunchKernelEx(byref(Launch(grid, block, shared, stream)), kernel, places, None)

    def write(self, words, stream=None):
        self.source = (c_int * len(words))(*words)
        self.MemcpyHtoDAsync_v2(self.x, self.source, c_size_t(4 * len(words)), stream)

    def read(self, count=64):
        self.MemcpyDtoHAsync_v2(words := (c_int * count)(), self.y, c_size_t(4 * count), None)
        return list(words)

    def capture(self, record, programmatic=False):
        stream, graph, count = self.make("StreamCreate", 0), c_void_p(), c_size_t(8)
        self.StreamBeginCapture_v2(stream, RELAXED)
        record(stream)
        self.StreamEndCapture(stream, byref(graph))
        if programmatic:
            ends = (c_void_p * 8)(), (c_void_p * 8)()
            self.GraphGetEdges_v2(graph, *ends, None, byref(count))
            self.GraphRemoveDependencies_v2(graph, *ends, None, count)
            self.GraphAddDependencies_v2(graph, *ends, PROGRAMMATIC * count.value, count)
        ready = self.make("GraphInstantiateWithFlags", graph, c_size_t(0))
        self.GraphDestroy(graph), self.StreamDestroy_v2(stream)
        return ready


STATIC, DYNAMIC = "__shared__ alignas(16) int s[256];", "extern __shared__ __align__(16) int s[];"
COPY = f"{STATIC} copy_async(s + 4 * t, x + 4 * t);"
PLANTED = [  # sound when n is 0, and not when it is 1
    ("y[t] = x[192 + t + n];", "700: a read .* at byte 1024 of the 1024 of x, in planted.* 63"),
    ("y[t - n] = 0;", "700: a write .* at byte -4 of the 1024 of y"),
    (f"{STATIC} s[192 + t + n] = 0;", "700: a write .* 1024 of s"),
    (f"{DYNAMIC} y[t] = s[64 * n + t];", "700: a read .* 256 of dynamic shared"),
    ("int4 v = *(int4*)(x + 2 * n); y[t] = v.x;", "716: a read of 16 bytes"),
    ("*(int2*)(y + 2 * t + n) = make_int2(t, t);", "716: a write of 8 bytes"),
    (f"{STATIC} copy_async(s + 4 * t, x + n);", "716: a read of 16 bytes"),
    (f"{STATIC} copy_async(s + 4 * t, x + 4 * (t + n));", "700: a read of 16 bytes"),
    ("prefetch(x, 1024 + 16 * n);", "700: a read of 1040 bytes"),
    ("prefetch(x + n, 16);", "716: a misaligned prefetch"),
    ("if (t >= n) __syncthreads();", "719: not all threads reach a barrier"),
    ("if (t < n) __syncthreads();\n  else __syncthreads();", "719: not all threads reach"),
    ("int d[4]; if (t >= n) mma_s8(d, 0, 0, 0, 0, 0, 0, 0);", "719: not all lanes reach"),
    (f"{STATIC} s[t] = t; if (!n) __syncthreads(); y[t] = s[t ^ 32];", "719: .* of s races"),
    (f"{STATIC} s[t] = t; if (!n) __syncwarp(); y[t] = s[t ^ 1];", "719: .* of s races"),
    (f"{STATIC} s[t] = t; __syncwarp(); y[t] = s[t ^ (1 + 31 * n)];", "719: .* of s races"),
    (f"{STATIC} y[t] = s[0]; if (!n) __syncthreads(); if (t == 63) s[0] = 1;", "719: .* races"),
    (f"{COPY} await_copies(); if (!n) __syncthreads(); y[t] = s[t];", "719: .* of s races"),
]


@pytest.mark.parametrize(("body", "error"), PLANTED, ids=range(len(PLANTED)))
@apart(Card(), Card())
def test_a_kernels_fault_is_found_and_stays_on_its_card(body, error):
    cuda = Driver()
    kernel = cuda.kernel(body)
    cuda.launch(kernel, 0, shared=256), cuda.read()
    cuda.launch(kernel, 1, shared=256)  # returns before the kernel has run, on a card
    for call in (cuda.read, lambda: cuda.launch(kernel), lambda: cuda.MemFree_v2(cuda.x)):
        with pytest.raises(CudaError, match=error):
            call()
    other = Driver(card=1)
    other.launch(other.kernel(body), 0, shared=256), other.read()


@apart()
def test_a_launch_over_a_limit_is_refused_and_the_card_lives_on():
    cuda, room = Driver(), (48 << 10) - 1024
    kernel, unbounded = (cuda.kernel(f"{STATIC} y[0] = 7;", bound) for bound in (64, 2048))
    for function, launch, error in [
        (kernel, {"grid": (0, 1, 1)}, "impossible grid"),
        (kernel, {"grid": (1, 65536, 1)}, "impossible grid"),
        (unbounded, {"block": (64, 17, 1)}, "impossible block"),
        (kernel, {"block": (65, 1, 1)}, "over its bounds"),
        (kernel, {"shared": room + 1}, f"may have {room}"),
    ]:
        with pytest.raises(CudaError, match=error):
            cuda.launch(function, **launch)
    cuda.launch(kernel, shared=room)
    with pytest.raises(CudaError, match="the card has 232448 bytes"):
        cuda.FuncSetAttribute(kernel, 8, (226 << 10) + 1)
    cuda.FuncSetAttribute(kernel, 8, 226 << 10)
    cuda.launch(kernel, shared=226 << 10)
    with pytest.raises(CudaError, match="49156 bytes of static shared"):
        cuda.kernel("__shared__ int s[12289];")
    with pytest.raises(CudaError, match="out of bounds"):
        cuda.read(WORDS + 1)
    assert cuda.read(1) == [7]


@apart()
def test_memory_holds_poison_until_it_is_written_or_a_copy_is_awaited():
    cuda = Driver()
    assert cuda.read(WORDS) == [-1] * WORDS
    cuda.write([5, 0, 0, 0, 6, 0, 0, 0])
    body = f"""{STATIC} y[0] = s[0]; s[0] = s[4] = 9;
      copy_async(s, x); y[1] = s[0]; await_copies(); y[2] = s[0];
      copy_async(s + 4, x + 4); y[3] = s[4]; await_copies(); y[4] = s[4];"""
    cuda.launch(cuda.kernel(body), grid=(2, 1, 1), block=(1, 1, 1))
    assert cuda.read(5) == [-1, -1, 5, -1, 6]


@apart()
def test_mma_multiplies_matrices_given_in_the_manuals_fragments():
    """Lane 4g + i holds bytes 4i and 4i + 16 on, of a's rows g and g + 8 and of b's column g."""
    cuda, data = Driver(), random.Random(0).randbytes(24 * 32)
    cuda.write(struct.unpack("192i", data))
    body = """int d[4], g = t / 4, i = t % 4, *a = x + 8 * g + i, *b = a + 128;
      mma_s8(d, a[0], a[64], a[4], a[68], b[0], b[4], 1000);
      for (int j = 0; j < 4; ++j) y[(g + j / 2 * 8) * 8 + 2 * i + j % 2] = d[j];"""
    cuda.launch(cuda.kernel(body), block=(32, 1, 1))
    lines = list(struct.iter_unpack("32b", data))
    pairs = itertools.product(lines[:16], lines[16:])
    assert cuda.read(128) == [1000 + sum(map(int.__mul__, a, b)) for a, b in pairs]
    assert cuda_stand_in.counters().mma_calls == 1


@apart()
def test_intrinsics():
    cuda = Driver()
    cuda.write([0x01FF8002, 0x7F030405])
    for value, expected in {
        "__shfl_xor_sync(~0u, t, 5)": lambda t: t ^ 5,
        "__shfl_sync(~0u, 2.0f * t, 3, 8)": lambda t: 2 * (t // 8 * 8 + 3),
        "t % 32 < 2 ? __shfl_xor_sync(3, t, 1) : 0": lambda t: t ^ 1 if t % 32 < 2 else 0,
        "__byte_perm(x[0], __ldg(x + 1), 0x4172)": lambda t: 0x05807FFF,
        "__dp4a(x[0], x[1], t)": lambda t: t + 2 * 5 - 128 * 4 - 3 + 127,
        "from_half(x[0]) * 16777216": lambda t: 0x1FF,
    }.items():
        cuda.launch(cuda.kernel(f"y[t] = {value};"))
        assert cuda.read() == [*map(expected, range(64))], value


@apart()
def test_a_graph_runs_only_when_launched_with_the_values_that_it_captured():
    cuda = Driver()
    kernel = cuda.kernel("if (!t) y[0] = 10 * y[0] + n;")

    def record(stream):
        cuda.MemcpyDtoDAsync_v2(cuda.y, cuda.x, c_size_t(4), stream)
        cuda.launch(kernel, 2, stream=stream), cuda.launch(kernel, 3, stream=stream)

    graph = cuda.capture(record)
    assert cuda.read(1) == [-1]
    for first in (1, 4):
        cuda.write([first]), cuda.GraphLaunch(graph, None)
        assert cuda.read(1) == [100 * first + 23]
    counters = cuda_stand_in.counters()
    assert (counters.graph_launches, counters.kernel_launches) == (2, 4)
    with pytest.raises(CudaError, match="only a programmatic edge between kernels"):
        cuda.capture(record, programmatic=True)
    cuda.MemFree_v2(cuda.x), cuda.GraphLaunch(graph, None)
    with pytest.raises(CudaError, match=r"700: .* freed memory"):
        cuda.read()


@apart()
def test_a_kernel_replayed_on_freed_memory_is_a_fault():
    cuda = Driver()
    graph = cuda.capture(lambda stream: cuda.launch(cuda.kernel("y[t] = x[t];"), stream=stream))
    cuda.MemFree_v2(cuda.x), cuda.GraphLaunch(graph, None)
    with pytest.raises(CudaError, match="700: planted uses freed memory"):
        cuda.read()


@apart()
def test_a_capture_allows_no_waiting():
    cuda = Driver()
    with pytest.raises(CudaError, match="900: the stream is awaited"):
        cuda.capture(cuda.StreamSynchronize)
    with pytest.raises(CudaError, match="906: the default stream"):
        cuda.capture(lambda stream: cuda.read())


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("int w = x[t]; await_earlier_kernels(); y[t] += w;", None),
        ("y[t] = 1; await_earlier_kernels();", "a write of y does not await"),
        ("int w = y[t]; await_earlier_kernels(); y[t] = w + 1;", "a read of y does not await"),
        ("", "planted does not await"),
    ],
    ids=["sound", "write", "read", "never"],
)
@apart()
def test_a_kernel_that_starts_early_must_await_the_earlier_ones(body, error):
    cuda = Driver()
    kernels = [cuda.kernel("await_earlier_kernels(); y[t] = 5;"), cuda.kernel(body)]

    def replay(programmatic):
        graph = cuda.capture(lambda on: [cuda.launch(k, stream=on) for k in kernels], programmatic)
        cuda.GraphLaunch(graph, None)
        return cuda.read()

    plain = replay(programmatic=False)
    if error:
        with pytest.raises(CudaError, match=error):
            replay(programmatic=True)
    else:
        assert replay(programmatic=True) == plain == [4] * 64
        assert cuda_stand_in.counters().programmatic_launches == 1


@apart()
def test_a_late_copy_reads_its_source_at_the_next_launch():
    cuda = Driver()
    kernel = cuda.kernel("y[0] = x[0];")
    for expected in (1, 2):
        cuda.write([1])
        cuda.source[0] = 2
        cuda.launch(kernel)
        assert cuda.read(1) == [expected]
        os.environ[cuda_stand_in.LATE_COPIES] = "1"


@apart(Card(75, memory=4096), Card(86, integrated=True))
def test_cards_are_as_described():
    from mlcspec.host.nvidia import cards

    assert [card.arch for card in cards()] == [75, 86]
    cuda = Driver()
    assert [cuda.make("DeviceGetAttribute", 18, card).value for card in (0, 1)] == [None, 1]
    with pytest.raises(CudaError, match="out of memory"):
        cuda.make("MemAlloc_v2", c_size_t(2049))
    with pytest.raises(CudaError, match="no code for sm_75"):
        cuda.kernel("", targets="sm_80 compute_80")
    cuda.launch(cuda.kernel("int d[4]; mma_s8(d, 0, 0, 0, 0, 0, 0, 0);", targets="sm_75"))
    with pytest.raises(CudaError, match="trapped"):
        cuda.read()


def test_serve_does_not_find_the_stand_in(mlcspec):
    """Though it is built, and lies in the same clone."""
    variables = required(cuda_stand_in.environment)
    assert "Stand-in" in mlcspec("doctor", **variables)
    assert "Stand-in" not in mlcspec("doctor")
    if uses_stand_in():
        refusal = mlcspec("serve", VECTORS / "target", "--device", "cuda", status=1)
        assert "libcuda.so.1 is missing" in refusal
