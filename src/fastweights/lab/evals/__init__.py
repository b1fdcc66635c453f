"""The evaluations behind `fastweights eval`. The command line is their only public interface.

    perplexity  the loss on whole documents
    recall      `needle` and `babilong`: questions about facts that are hidden in a long text
    surprise    what a memory did at each token, as a coloured page
    locomo      what an `AgentMemory` recalls of long conversations

They share `model`, which loads the model to measure, and `results`, which writes their files.
"""
