"""Split a plain `nn.Module`. Its spec says which arguments hold tokens, and which layer types it has."""
