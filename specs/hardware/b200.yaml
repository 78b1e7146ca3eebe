# NVIDIA B200 on an HGX board, eight to a node. No figure here was measured.
# [1] https://docs.vultr.com/inference-cookbook/cuda/getting-started/hardware-overview
# [2] https://glennklockwood.com/garden/processors/B200
# [3] benchmark/sdpa_benchmark_training/results in https://github.com/NVIDIA/cudnn-frontend, at commit 3929da2
format: seqplan hardware
version: 1
name: b200
ranks_per_node: 8  # [1]

kernel:
  bfloat16:
    forward:
      tflops: 1400  # assumed: 90% of the lowest case of cuDNN on a GB200 in [3]
      ragged_tflops: 700  # assumed: half of that
      flash_tflops: 450  # assumed
      call_us: 10  # assumed
      diagonal_keys: 64  # assumed: half a block of 128
    backward:
      tflops: 1100  # assumed: likewise
      ragged_tflops: 500  # assumed: seven products in place of five
      flash_tflops: 400  # assumed
      call_us: 10  # assumed
      diagonal_keys: 64  # assumed: half a block of 128
    matmul_tflops: 1462  # assumed: 65% of the peak
    peak_tflops: 2250  # [2]
  float32:
    matmul_tflops: 60  # assumed: without TF32
    peak_tflops: 80  # assumed: likewise
    forward: {tflops: 48, call_us: 10, diagonal_keys: 64}  # assumed: 60% of the 80 in [2]
    backward: {tflops: 36, call_us: 10, diagonal_keys: 64}  # assumed: 45% of it

step_us: 30  # assumed, from the host time in docs/performance.md
launch_us: 40  # assumed
message_us: 40  # assumed
memory_gb_per_s: 6400  # assumed: 80% of the 8,000 in [1]
memory_gib: 179  # assumed: what the driver leaves of the 180 GB part
host_memory_gib: 2048  # assumed: a usual server
host_gb_per_s: 25  # assumed: two devices share one PCIe 5 x16 link

inside_node:
  gb_per_s: 720  # assumed: 80% of NVLink's 900 each way, which is the 1,800 in [1]
  latency_us: 15  # assumed
  overlap: 0.9  # assumed
between_nodes:
  gb_per_s: 48  # assumed: a 400 Gb/s adapter for each device
  latency_us: 30  # assumed
  overlap: 0.9  # assumed
