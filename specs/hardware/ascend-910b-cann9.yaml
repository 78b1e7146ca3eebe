# Huawei Ascend 910B, eight to a node, under CANN 9.0 or later, where a batch of sends and receives serves eight
# peers at once. Nothing here was measured by this project, and the variants of the chip differ, so calibrate first.
# [1] The blog post "GPU Performance (Data Sheets) Quick Reference (2023)": 320 TFLOPS in float16, and HCCS
#     links of 56 GB/s between each two chips and 392 GB/s in all, counting both directions.
format: seqplan hardware
version: 1
name: ascend-910b-cann9
ranks_per_node: 8  # [1]

kernel:
  bfloat16:
    forward:
      tflops: 145  # assumed: 45% of the 320 in [1]
      call_us: 150  # assumed
      diagonal_keys: 128  # assumed
    backward:
      tflops: 130  # assumed: 40% of it
      call_us: 150  # assumed
      diagonal_keys: 128  # assumed
    matmul_tflops: 208  # assumed: 65% of the peak
    peak_tflops: 320  # [1]
  float32:
    forward: {tflops: 30, call_us: 150, diagonal_keys: 128}  # assumed
    backward: {tflops: 25, call_us: 150, diagonal_keys: 128}  # assumed

step_us: 40  # assumed
launch_us: 20  # assumed
message_us: 20  # assumed
memory_gb_per_s: 1200  # assumed
memory_gib: 61  # assumed: what the driver leaves of the 64 GB part
host_memory_gib: 1536  # assumed: a usual server
host_gb_per_s: 12  # assumed: two devices share one PCIe 4 x16 link

inside_node:
  gb_per_s: 157  # assumed: 80% of 196 each way, which is the 392 in [1]
  peer_gb_per_s: 22  # assumed: 80% of 28 each way, which is the 56 in [1]. There is no switch.
  latency_us: 30  # assumed
  overlap: 0.9  # assumed
between_nodes:
  gb_per_s: 22  # assumed: a 200 Gb/s RoCE port on each chip
  latency_us: 50  # assumed
  overlap: 0.9  # assumed
