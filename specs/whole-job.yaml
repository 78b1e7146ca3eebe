# A whole training job: Llama 3.1 8B on sequences of 256k tokens, on two nodes of eight H100s.
config:  # what `model:` would read from its config.json
  model_type: llama
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 128256

topology:
  dp: 2
  cp: 8
  strategy: ulysses
  weights: sharded
  hardware: h100

sequences:
  text:
    length: 256k

memory:
  checkpoint: layers
  offload: true
