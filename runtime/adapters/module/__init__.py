"""Split a plain `nn.Module`. Its spec says which arguments hold tokens, and what kinds of attention it has."""
