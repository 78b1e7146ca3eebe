# NVIDIA A100 SXM 80 GB, eight to a node. Published figures and assumptions, none measured by this project.
# [1] FlashAttention-2 reaches 50 to 73% of the A100's peak:
#     https://www.zhongzhuzhou.org/blog/2026-05-24-flashattention2-technical-review-en/
# [2] The blog post "GPU Performance (Data Sheets) Quick Reference (2023)": 312 TFLOPS, 2,039 GB/s.
# [3] https://alpha-one-index.github.io/ai-infra-index/specs/networking-interconnects.html
format: seqplan hardware
version: 1
name: a100
ranks_per_node: 8  # [3]

kernel:
  bfloat16:
    forward:
      tflops: 228  # assumed: cuDNN is as fast as FlashAttention 2
      ragged_tflops: 190  # assumed
      flash_tflops: 228  # 73% [1] of 312 [2]
      call_us: 10  # assumed
      diagonal_keys: 64  # assumed: half a block of 128
    backward:
      tflops: 190  # assumed: likewise
      ragged_tflops: 135  # assumed: seven products in place of five
      flash_tflops: 190  # assumed: the middle of the range in [1]
      call_us: 10  # assumed
      diagonal_keys: 64  # assumed: half a block of 128
    matmul_tflops: 250  # assumed: 80% of the peak
    peak_tflops: 312  # [2]
  float32:
    matmul_tflops: 19  # assumed: without TF32
    peak_tflops: 19.5  # assumed: likewise
    forward: {tflops: 20, call_us: 10, diagonal_keys: 64}  # assumed
    backward: {tflops: 15, call_us: 10, diagonal_keys: 64}  # assumed

step_us: 30  # assumed, from the host time in docs/performance.md
launch_us: 40  # assumed
message_us: 40  # assumed
memory_gb_per_s: 1630  # assumed: 80% of the 2,039 in [2]
memory_gib: 79.2  # assumed: what the driver leaves of the 80 GB part
host_memory_gib: 1024  # assumed: a usual server
host_gb_per_s: 12  # assumed: two devices share one PCIe 4 x16 link

inside_node:
  gb_per_s: 240  # assumed: 80% of NVLink's 300 each way, which is the 600 in [3]
  latency_us: 15  # assumed
  overlap: 0.9  # assumed: NCCL's kernels take some of the device
between_nodes:
  gb_per_s: 24  # [3]: HDR InfiniBand, 48 both ways. One adapter for each device is assumed.
  latency_us: 30  # assumed
  overlap: 0.9  # assumed
