# NVIDIA H100 SXM, eight to a node. Published figures and assumptions, none measured by this project.
# [1] Charts of FlashAttention-2 on an H100 SXM5, head dim 128, 16k tokens, as transcribed at
#     https://subtext.edge.nugit.net/image/e27582d2db385c9bac87ebc92343d2452b7c01d5d934e596c90172b346d00d42 and
#     https://subtext.edge.nugit.net/image/f60142e2221e7ea9f80b7017987fabedaaa04df4adeb1a9e7b0a3defac28a701
# [2] https://awesomeagents.ai/hardware/nvidia-h100
# [3] https://alpha-one-index.github.io/ai-infra-index/specs/networking-interconnects.html
# [4] benchmark/sdpa_benchmark_training/results in https://github.com/NVIDIA/cudnn-frontend, at commit 3929da2
# [5] https://github.com/huggingface/trl/pull/5712
format: seqplan hardware
version: 1
name: h100
ranks_per_node: 8  # [3]

kernel:
  bfloat16:
    forward:
      tflops: 605  # assumed: cuDNN, a little below its 644 on an H200 in [4]
      ragged_tflops: 490  # assumed: as Triton's own fused attention
      flash_tflops: 370  # [1]
      call_us: 10  # assumed
      diagonal_keys: 64  # assumed: half a block of 128
    backward:
      tflops: 515  # assumed: likewise, of 541
      ragged_tflops: 350  # assumed: the same rate, for seven products in place of five
      flash_tflops: 322  # [1]
      call_us: 10  # assumed
      diagonal_keys: 64  # assumed: half a block of 128
    matmul_tflops: 692  # assumed: 70% of the peak
    peak_tflops: 989  # [5]
  float32:
    matmul_tflops: 50  # assumed: without TF32
    peak_tflops: 67  # assumed: likewise
    forward: {tflops: 40, call_us: 10, diagonal_keys: 64}  # assumed
    backward: {tflops: 30, call_us: 10, diagonal_keys: 64}  # assumed

step_us: 30  # assumed, from the host time in docs/performance.md
launch_us: 40  # assumed
message_us: 40  # assumed
memory_gb_per_s: 2680  # assumed: 80% of the 3,350 in [2]
memory_gib: 79.6  # assumed: what the driver leaves of the 80 GB part
host_memory_gib: 2048  # assumed: a usual server
host_gb_per_s: 25  # assumed: two devices share one PCIe 5 x16 link

inside_node:
  gb_per_s: 360  # assumed: 80% of NVLink's 450 each way, which is the 900 in [3]
  latency_us: 15  # assumed
  overlap: 0.9  # assumed: NCCL's kernels take some of the device
between_nodes:
  gb_per_s: 48  # [3]: NDR InfiniBand, 96 both ways. One adapter for each device is assumed.
  latency_us: 30  # assumed
  overlap: 0.9  # assumed
