"""The native engine: fused C kernels, which Python arranges into programs. Only `kernels/` is C."""
