"""Measuring models. The command line is the public way in; these modules are private."""
