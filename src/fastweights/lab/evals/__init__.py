"""The evaluations behind `fastweights eval`. The command line is their only public interface."""
