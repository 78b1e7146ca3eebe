# NVIDIA H200 SXM, eight to a node. It has the cores of an H100 and faster memory. No figure here was measured.
# [1] https://www.saulelectric.com/nvidia-h200.html
format: seqplan hardware
version: 1
name: h200
ranks_per_node: 8  # [1]

kernel:
  bfloat16:
    forward: {tflops: 370, call_us: 100, diagonal_keys: 64}  # assumed: as in the h100 preset
    backward: {tflops: 322, call_us: 100, diagonal_keys: 64}  # assumed: likewise
  float32:
    forward: {tflops: 40, call_us: 100, diagonal_keys: 64}  # assumed
    backward: {tflops: 30, call_us: 100, diagonal_keys: 64}  # assumed

step_us: 30  # assumed
message_us: 5  # assumed
memory_gb_per_s: 3840  # assumed: 80% of the 4,800 in [1]

inside_node:
  gb_per_s: 360  # assumed: 80% of NVLink's 450 each way in [1]
  latency_us: 15  # assumed
  overlap: 0.9  # assumed
between_nodes:
  gb_per_s: 48  # assumed: a 400 Gb/s adapter for each device
  latency_us: 30  # assumed
  overlap: 0.9  # assumed
