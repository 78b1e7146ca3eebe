# NVIDIA H200 SXM, eight to a node. It has the cores of an H100 and faster memory. No figure here was measured.
# [1] https://www.saulelectric.com/nvidia-h200.html
# [2] benchmark/sdpa_benchmark_training/results in https://github.com/NVIDIA/cudnn-frontend, at commit 3929da2
format: seqplan hardware
version: 1
name: h200
ranks_per_node: 8  # [1]

kernel:
  bfloat16:
    forward:
      tflops: 644  # [2]: cuDNN, the lowest case
      ragged_tflops: 490  # assumed: as in the h100 preset
      flash_tflops: 370  # assumed: likewise
      call_us: 10  # assumed
      diagonal_keys: 64  # assumed: half a block of 128
    backward:
      tflops: 541  # [2]
      ragged_tflops: 350  # assumed: likewise
      flash_tflops: 322  # assumed: likewise
      call_us: 10  # assumed
      diagonal_keys: 64  # assumed: half a block of 128
    matmul_tflops: 692  # assumed: 70% of the peak
    peak_tflops: 989  # assumed: as in the h100 preset
  float32:
    matmul_tflops: 50  # assumed: without TF32
    peak_tflops: 67  # assumed: likewise
    forward: {tflops: 40, call_us: 10, diagonal_keys: 64}  # assumed
    backward: {tflops: 30, call_us: 10, diagonal_keys: 64}  # assumed

step_us: 30  # assumed, from the host time in docs/performance.md
launch_us: 40  # assumed
message_us: 40  # assumed
memory_gb_per_s: 3840  # assumed: 80% of the 4,800 in [1]
memory_gib: 140  # assumed: what the driver leaves of the 141 GB part
host_memory_gib: 2048  # assumed: a usual server
host_gb_per_s: 25  # assumed: two devices share one PCIe 5 x16 link

inside_node:
  gb_per_s: 360  # assumed: 80% of NVLink's 450 each way in [1]
  latency_us: 15  # assumed
  overlap: 0.9  # assumed
between_nodes:
  gb_per_s: 48  # assumed: a 400 Gb/s adapter for each device
  latency_us: 30  # assumed
  overlap: 0.9  # assumed
