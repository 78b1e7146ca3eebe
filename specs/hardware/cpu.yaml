# One thread of a server CPU for each rank, over gloo. CPUs differ widely, so calibrate your own.
# [1] `runtime calibrate` on two ranks of a shared two-core AMD EPYC virtual machine with torch 2.13, rounded.
format: seqplan hardware
version: 1
name: cpu
ranks_per_node: 64  # assumed

kernel:
  float32:
    forward: {tflops: 0.077, call_us: 110, softmax_flops: 140, diagonal_keys: 71}  # [1]
    backward: {tflops: 0.070, call_us: 140, softmax_flops: 140, diagonal_keys: 51}  # [1]

strip: 64  # [1]
widens: true  # [1]
step_us: 460  # [1]
message_us: 68  # [1]
memory_gb_per_s: 15  # [1]
memory_gib: 8  # assumed: a rank's share
host_gb_per_s: 7  # assumed: a copy reads and writes

inside_node:
  gb_per_s: 1.8  # [1]
  latency_us: 560  # [1]
  overlap: 0.27  # [1]: gloo copies on the cores that compute
between_nodes:
  gb_per_s: 1.1  # assumed: 10 Gb/s Ethernet
  latency_us: 700  # assumed
  overlap: 0.2  # assumed
