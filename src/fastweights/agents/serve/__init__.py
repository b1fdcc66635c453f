"""A memory behind OpenAI's chat API, for `fastweights serve`. Nothing here is public, or imports torch.

`server` has the routes, which lead to one of two backends: `proxy` for a store, or `reader.serving`.
"""
