"""Hardware with round figures, on which times can be worked out by hand."""

FREE = 1e9


def machine(tflops=1e-3, gb_per_s=FREE, link=None, speed=None, **more):
    speed = {"tflops": tflops, **(speed or {})}
    return {
        "kernel": {"bfloat16": {"forward": speed, "backward": speed}},
        "memory_gb_per_s": FREE,
        "inside_node": {"gb_per_s": gb_per_s, "latency_us": 0, **(link or {})},
        **more,
    }
