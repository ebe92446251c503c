"""The C kernels. Everything else is declared in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "draftwire.runtime.backends.cpu._kernels",
    sources=sorted(glob("draftwire/runtime/backends/cpu/csrc/**/*.c", recursive=True)),
    depends=sorted(glob("draftwire/runtime/backends/cpu/csrc/**/*.h", recursive=True)),
    # Contraction would let the compiler round the same sum differently in two tile shapes.
    extra_compile_args=["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv", "-pthread"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    optional=True,  # without a compiler the torch ops serve, and start-up says so
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
