"""A reader's folder, with its own model, behind the routes of `agents.serve`.

backend     the calls that the routes make, and the queue for the one thread that runs the model
protocol    the requests that it accepts, and the shapes of its answers
following   a reader that keeps up with its folder
"""
