"""What to do about a GPU that cannot run this build."""

OLDEST_GPU = (7, 5)
REINSTALL = "pip install --force-reinstall --no-deps ."


def _release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def advice(error: str, capability: tuple[int, int], toolkit: int, driver: int) -> str:
    """For an error that names its CUDA code. The versions are CUDA's own, 1000 major + 10 minor:
    that of the build, and the newest that the driver can run."""
    if capability < OLDEST_GPU:
        return "The kernels need compute capability {}.{} or later".format(*OLDEST_GPU)
    if "NoKernelImage" in error or "InvalidDeviceFunction" in error:
        number = "{}.{}".format(*capability)
        return f"This build has no code for it: run `TORCH_CUDA_ARCH_LIST={number} {REINSTALL}`"
    if driver < toolkit and ("Driver" in error or "Ptx" in error):
        return (
            f"This build is from CUDA {_release(toolkit)}, and the driver runs {_release(driver)}: "
            f"update the driver, or set CUDA_HOME to an older toolkit and run `{REINSTALL}`"
        )
    return "`nvidia-smi` shows whether it is full, or kept for another process"
