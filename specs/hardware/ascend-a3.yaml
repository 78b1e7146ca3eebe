# Huawei Atlas A3 (Ascend 910C). A rank is one of a chip's two dies. Nothing here was measured by this project, so
# calibrate before relying on it. In a SuperPoD the switches join several servers: set topology.ranks_per_node to its size.
# [1] https://www.hiascend.com/document/detail/en/mindcluster/730/clustersched/schedulingug/dl_affinity_0040.html
# [2] https://en.ckhq.net/html/fd47359f2b8adcee8e2f85f535524976.html: for 384 chips, 300 PFLOPS, 1,229 TB/s of memory
#     bandwidth and 269 TB/s of links. For a die that is 390 TFLOPS, 1,600 GB/s and 350 GB/s.
format: seqplan hardware
version: 1
name: ascend-a3
ranks_per_node: 16  # [1]

kernel:
  bfloat16:
    forward: {tflops: 175, call_us: 150, diagonal_keys: 128}  # assumed: 45% of the 390 in [2]
    backward: {tflops: 156, call_us: 150, diagonal_keys: 128}  # assumed: 40% of it
    matmul_tflops: 254  # assumed: 65% of the peak
    peak_tflops: 390  # [2]
  float32:
    forward: {tflops: 36, call_us: 150, diagonal_keys: 128}  # assumed
    backward: {tflops: 30, call_us: 150, diagonal_keys: 128}  # assumed

step_us: 40  # assumed
launch_us: 20  # assumed
message_us: 20  # assumed
memory_gb_per_s: 1280  # assumed: 80% of the 1,600 in [2]
memory_gib: 61  # assumed: what the driver leaves of the 64 GB part
host_memory_gib: 2048  # assumed: a usual server
host_gb_per_s: 12  # assumed: two devices share one PCIe 4 x16 link

inside_node:
  gb_per_s: 140  # assumed: 80% of 175 each way, if the 350 in [2] counts both. Through the switch, one peer gets it all.
  one_peer_at_a_time: true  # assumed: CANN before 9.0. Here it costs only latency.
  latency_us: 30  # assumed
  overlap: 0.9  # assumed
between_nodes:
  gb_per_s: 22  # assumed: a 200 Gb/s RoCE port for each die
  latency_us: 50  # assumed
  overlap: 0.9  # assumed
