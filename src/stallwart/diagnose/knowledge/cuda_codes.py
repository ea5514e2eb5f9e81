"""Translates a CUDA error's number or name into its message, so that a rule needs only the message."""

import re

ANCHORS = ("cudaerror", "cuda_error", "cuda error", "hiperror", "curesult", "cuda failure", "failed with error")

# Number, name in the runtime (and in the driver), message. From cudaGetErrorName and cudaGetErrorString of CUDA 12.9.
_ERRORS = [
    (2, "MemoryAllocation", "out of memory"),
    (3, "InitializationError", "initialization error"),
    (9, "InvalidConfiguration", "invalid configuration argument"),
    (34, "StubLibrary", "CUDA driver is a stub library"),
    (35, "InsufficientDriver", "CUDA driver version is insufficient for CUDA runtime version"),
    (36, "CallRequiresNewerDriver", "API call is not supported in the installed CUDA driver"),
    (46, "DevicesUnavailable", "CUDA-capable device(s) is/are busy or unavailable"),
    (98, "InvalidDeviceFunction", "invalid device function"),
    (100, "NoDevice", "no CUDA-capable device is detected"),
    (101, "InvalidDevice", "invalid device ordinal"),
    (200, "InvalidKernelImage", "device kernel image is invalid"),
    (201, "DeviceUninitialized", "invalid device context"),
    (205, "MapBufferObjectFailed MapFailed", "mapping of buffer object failed"),
    (209, "NoKernelImageForDevice", "no kernel image is available for execution on the device"),
    (214, "ECCUncorrectable", "uncorrectable ECC error encountered"),
    (216, "DeviceAlreadyInUse ContextAlreadyInUse", "exclusive-thread device already in use by a different thread"),
    (217, "PeerAccessUnsupported", "peer access is not supported between these two devices"),
    (218, "InvalidPtx", "a PTX JIT compilation failed"),
    (220, "NvlinkUncorrectable", "uncorrectable NVLink error detected during the execution"),
    (221, "JitCompilerNotFound", "PTX JIT compiler library not found"),
    (222, "UnsupportedPtxVersion", "the provided PTX was compiled with an unsupported toolchain"),
    (226, "Contained", "Invalid access of peer GPU memory over nvlink or a hardware error"),
    (304, "OperatingSystem", "OS call failed or operation not supported on this OS"),
    (400, "InvalidResourceHandle", "invalid resource handle"),
    (700, "IllegalAddress", "an illegal memory access was encountered"),
    (701, "LaunchOutOfResources", "too many resources requested for launch"),
    (702, "LaunchTimeout", "the launch timed out and was terminated"),
    (709, "ContextIsDestroyed", "context is destroyed"),
    (710, "Assert", "device-side assert triggered"),
    (711, "TooManyPeers", "peer mapping resources exhausted"),
    (714, "HardwareStackError", "hardware stack error"),
    (715, "IllegalInstruction", "an illegal instruction was encountered"),
    (716, "MisalignedAddress", "misaligned address"),
    (717, "InvalidAddressSpace", "operation not supported on global/shared address space"),
    (718, "InvalidPc", "invalid program counter"),
    (719, "LaunchFailure", "unspecified launch failure"),
    (720, "CooperativeLaunchTooLarge", "too many blocks in cooperative launch"),
    (802, "SystemNotReady", "system not yet initialized"),
    (803, "SystemDriverMismatch", "system has unsupported display driver / cuda driver combination"),
    (804, "CompatNotSupportedOnDevice", "forward compatibility was attempted on non supported HW"),
    (805, "MpsConnectionFailed", "MPS client failed to connect to the MPS control daemon or the MPS server"),
    (810, "MpsClientTerminated", "the MPS client has been terminated by the server"),
    (900, "StreamCaptureUnsupported", "operation not permitted when stream is capturing"),
    (901, "StreamCaptureInvalidated", "operation failed due to a previous error during capture"),
    (999, "Unknown", "unknown error"),
]
_BY_NAME = {name.lower(): message for _, names, message in _ERRORS for name in names.split()}
_BY_NUMBER = {str(number): message for number, _, message in _ERRORS}
_NAME = re.compile(r"\b(?:cuda|hip)_?error_?([a-z_]{4,40})\b")
_NUMBER = re.compile(
    r"(?:cuda[ _]?error(?:_t)?|curesult|cuda failure|\bcu(?:da)?[a-z]{4,30}(?:\(\))? failed with error)"
    r"(?: code| driver| runtime)?[ :=#('\"\[]{1,4}(\d{1,3})\b(?![.:]\d)"
)
# Source code and advice name errors that have not happened.
_MERE_MENTION = re.compile(r"[!=]= ?(?:cuda|hip)_?error|\bcase (?:cuda|hip)_?error|search for `")


def in_words(lowered: str) -> str | None:
    """Return the message of the CUDA error that a line in lower case gives by name or by number."""
    if _MERE_MENTION.search(lowered):
        return None
    if named := _NAME.search(lowered):
        return _BY_NAME.get(named[1].replace("_", ""))
    numbered = _NUMBER.search(lowered)
    # The driver and runtimes before CUDA 10.1 number the small codes otherwise, so a text beside one is believed.
    if numbered and (len(numbered[1]) == 3 or not re.match(r"\W{1,4}(?!at |in )[a-z]", lowered[numbered.end() :])):
        return _BY_NUMBER.get(numbered[1])
    return None
