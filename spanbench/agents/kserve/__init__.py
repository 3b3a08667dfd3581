"""The backend for servers with the v2 inference protocol: Triton, KServe and MLServer."""
