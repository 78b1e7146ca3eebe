"""What a plan is made of: token ranges, mask bands, batch shapes and steps."""
