"""Our own CUDA kernels. `config` and `spans` can be imported without Triton."""
