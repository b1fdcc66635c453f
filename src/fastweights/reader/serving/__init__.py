"""A reader's folder, with its own model, behind the routes of `agents.serve`.

backend     the two calls that the routes make
protocol    the requests that it accepts, and the shapes of its answers
following   a reader that keeps up with its folder
queueing    the queue of requests, and the one thread that runs the model
"""
