"""The device that a library's last variant is made for, so that it runs on any device of its API."""

from kernwright.core.device_info import DeviceInfo, Feature

SAFE_DEFAULT = "safe default"


def safe_device(api: str) -> DeviceInfo:
    """It has no optional feature, and the least that OpenGL ES 3.1 and Vulkan 1.1 allow.

    Its groups are smaller still, because a phone's limit for one kernel may be far below that of the device. Its
    buffers may have any size: where a network needs more than a device allows, the library says so when it starts.
    """
    has_shaders = api != "opencl"
    return DeviceInfo(
        api=api,
        name=SAFE_DEFAULT,
        vendor="none",
        driver="none",
        kind="gpu",
        compute_units=4,
        memory=0,
        max_buffer=0,
        cache=0,
        local_memory=16 << 10,
        max_local_size=64,
        max_vector_width=4,
        native_vector_width=1,
        features=(str(Feature.LOCKSTEP),),
        max_groups=65535 * has_shaders,
        max_buffers=4 * has_shaders,
        max_loop_steps=65535 * has_shaders,
    )
