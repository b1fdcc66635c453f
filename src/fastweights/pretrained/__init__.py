"""Other people's models: loading them, finding their parts, and reading a long text with them."""
