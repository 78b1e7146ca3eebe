"""A config.json that several tests read."""

SIZES = {"hidden_size": 64, "num_attention_heads": 8, "num_hidden_layers": 4}
LLAMA = {"model_type": "llama", "num_key_value_heads": 2, **SIZES}
