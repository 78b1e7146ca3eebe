# NVIDIA GeForce RTX 4090, 24 GB, eight to a node on PCIe 4, without NVLink. None of it was measured by this project.
# [1] NVIDIA's data sheet: 165 dense bfloat16 TFLOPS with float32 sums, 82 in float32, 1,008 GB/s.
format: seqplan hardware
version: 1
name: rtx4090
ranks_per_node: 8  # assumed

kernel:
  bfloat16:
    forward:
      tflops: 148  # assumed: 90% of the peak
      ragged_tflops: 126  # assumed
      call_us: 10  # assumed
      diagonal_keys: 64  # assumed: half a block of 128
    backward:
      tflops: 124  # assumed: 75% of the peak
      ragged_tflops: 87  # assumed: seven products in place of five
      call_us: 10  # assumed
      diagonal_keys: 64  # assumed: half a block of 128
    matmul_tflops: 148  # assumed: 90% of the peak
    peak_tflops: 165  # [1]
  float32:
    matmul_tflops: 50  # assumed: without TF32
    peak_tflops: 82  # [1]
    forward: {tflops: 20, call_us: 10, diagonal_keys: 64}  # assumed
    backward: {tflops: 15, call_us: 10, diagonal_keys: 64}  # assumed

step_us: 30  # assumed, from the host time in docs/performance.md
launch_us: 40  # assumed
message_us: 40  # assumed
memory_gb_per_s: 806  # assumed: 80% of [1]
memory_gib: 23.5  # assumed: what the driver leaves
host_memory_gib: 512  # assumed: a usual server
host_gb_per_s: 12  # assumed: two devices share one PCIe 4 x16 link

inside_node:
  gb_per_s: 8  # assumed: over PCIe, through host memory
  latency_us: 30  # assumed
  overlap: 0.9  # assumed: NCCL's kernels take some of the device
between_nodes:
  gb_per_s: 3  # assumed: the node shares one adapter of 200 Gb/s
  latency_us: 50  # assumed
  overlap: 0.9  # assumed
