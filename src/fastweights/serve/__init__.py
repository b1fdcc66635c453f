"""A memory behind OpenAI's chat API, for `fastweights serve`. Nothing here is public.

protocol    the requests that are accepted, and the shapes of answers and errors
access      where the server listens, and whom it answers
following   a reader that keeps up with its folder
queueing    the queue of requests, and the one thread that runs the model
app         the routes, on Starlette
server      running them, on Uvicorn

`protocol` and `access` import neither torch nor the web framework, so a bad option is refused at once.
"""
