"""The ways in which an agent uses a `store`. Only a local model needs torch.

assistant   `Assistant`: answers from a memory, with any language model
serve       a memory behind OpenAI's chat API
mcp         a memory as an MCP server
"""
