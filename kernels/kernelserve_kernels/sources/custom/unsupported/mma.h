#error "wmma is not available: use inline PTX under NVRTC, or MFMA builtins under hiprtc"
