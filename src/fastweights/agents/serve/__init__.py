"""A memory behind OpenAI's chat API, for `fastweights serve`. Nothing here is public.

errors      refusals, in OpenAI's shape
access      where the server listens, whom it answers, and the tenant of each key
app         the routes, on Starlette. They lead to one of two backends.
server      running them, on Uvicorn

A store, in front of a model that another server runs. None of this imports torch.

proxy       the backend: recall, ask the upstream, remember
upstream    the calls to that server, and what a client may see of its replies
turns       what is new in a request, and storing that once

The other backend is `reader.serving`.
"""
