"""The other axes of a job, on torch's own engines: FSDP2, DTensor, and the Trainer of transformers."""
