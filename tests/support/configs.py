"""The config.json files that several tests read."""

SIZES = {"hidden_size": 64, "num_attention_heads": 8, "num_hidden_layers": 4}
LLAMA = {"model_type": "llama", "num_key_value_heads": 2, **SIZES}
LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
LLAMA_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
