"""From a schedule's steps to instructions: with torch's ops on any device, or with our Triton kernels on CUDA."""
