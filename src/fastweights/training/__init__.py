"""From text to a trained model. The command line is the public way in; these modules are private."""
